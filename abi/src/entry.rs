//! The entry points of a model, and the protocols by which a drafter's entry points are run for speculative decoding.
//!
//! Entry points share weights and named caches. They pass tensors to each other through those caches too, so a tensor
//! stays on its device, and each rank has its own copy.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The most draft tokens (guesses) that one sequence may bring to a step.
pub const MAX_GUESSES: usize = 8;

/// One of a model's programs. All but the vision tower take tokens at positions of a sequence, and give logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Entry {
    /// The model itself. Only its steps make a sequence longer.
    Main,
    /// The layers of the model's [`NativeDrafter`].
    Draft,
    /// The part of a drafter that turns one slot of a drafted block into a guess.
    DraftHead,
    /// The [vision tower](crate::vision), which turns the patches of one image into embeddings.
    Vision,
}

/// A drafter for speculative decoding that comes with a checkpoint, and reads the main model's hidden states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NativeDrafter {
    /// Multi-token prediction (MTP). At position `u`, [`Entry::Draft`] takes the token of position `u + 1` and the
    /// entry of [`Self::STATE`], and guesses the token of `u + 2`. It has to run at every position, in order.
    ///
    /// A sequence may have one output in a step, which leaves the state for a further guess in [`Self::NEXT_STATE`].
    Mtp,
    /// DSpark, which drafts a block of tokens in one pass. [`Entry::Draft`] takes the sequence's next token followed by
    /// copies of the token `noise`, `block` tokens in all, and each is an output. [`Entry::DraftHead`] then goes over
    /// the same positions one at a time. At each it takes the previous guess, gives the logits of the next, and writes
    /// the logit of that guess's [`Self::CONFIDENCE`].
    ///
    /// The main model keeps the drafter's KV cache up to date, so nothing has to run while no guesses are wanted.
    Dspark { block: usize, noise: u32 },
}

impl Entry {
    pub fn name(self) -> &'static str {
        match self {
            Self::Main => "main",
            Self::Draft => "draft",
            Self::DraftHead => "draft_head",
            Self::Vision => "vision",
        }
    }

    /// The words that follow a noun such as "plan" in a report. The main model needs none.
    pub fn qualifier(self) -> &'static str {
        match self {
            Self::Main => "",
            Self::Draft => " of the drafter",
            Self::DraftHead => " of the drafter's head",
            Self::Vision => " of the vision tower",
        }
    }
}

impl NativeDrafter {
    /// The name of the cache in which MTP finds the state of each position.
    pub const STATE: &str = "state";
    /// The name of the cache in which MTP leaves its own state.
    pub const NEXT_STATE: &str = "next_state";
    /// The name of the cache in which DSpark says how likely each guess is to be accepted, if all before it are.
    pub const CONFIDENCE: &str = "confidence";

    /// The entry points of a model with this `drafter`, in their order.
    pub fn entries(drafter: Option<Self>) -> &'static [Entry] {
        match drafter {
            None => &[Entry::Main],
            Some(Self::Mtp) => &[Entry::Main, Entry::Draft],
            Some(Self::Dspark { .. }) => &[Entry::Main, Entry::Draft, Entry::DraftHead],
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mtp => "MTP",
            Self::Dspark { .. } => "DSpark",
        }
    }

    /// How many tokens each sequence brings to a step of `entry`, if that is fixed.
    pub fn tokens_in(self, entry: Entry) -> Option<usize> {
        match (self, entry) {
            (Self::Mtp, _) | (_, Entry::Main | Entry::Vision) => None,
            (Self::Dspark { block, .. }, Entry::Draft) => Some(block),
            (Self::Dspark { .. }, Entry::DraftHead) => Some(1),
        }
    }

    /// How many tokens after a position the drafter's cache entry for that position depends on.
    pub fn lookahead(self) -> usize {
        match self {
            Self::Mtp => 1,
            Self::Dspark { .. } => 0,
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
