//! Finds the drafter that comes with a checkpoint, and reads its sizes.
//!
//! A model runs without its drafter, and conversions often drop the tensors and keep the keys. So those keys are no
//! part of the canonical configuration, and a fault in them matters only once the drafter is wanted.

use std::fmt;

use dsc_ir::NativeDrafter;
use serde::{Deserialize, Serialize};

use crate::Architecture;
use crate::keys::Map;
use crate::keys::kinds::{EXPERTS, HIDDEN, Kind, LAYERS, List, Size};

/// The number of draft layers.
const STAGES: &str = "num_nextn_predict_layers";
const BLOCK: &str = "dspark_block_size";
const NOISE: &str = "dspark_noise_token_id";
const TARGETS: &str = "dspark_target_layer_ids";
const MARKOV_RANK: &str = "dspark_markov_rank";
const ROUTED_EXPERTS: &str = "dspark_n_routed_experts";
const CHOSEN_EXPERTS: &str = "dspark_num_experts_per_tok";

/// The keys of [`Dspark`].
pub(crate) const DSPARK_KEYS: &str = "
    dspark_block_size dspark_noise_token_id dspark_target_layer_ids dspark_markov_rank dspark_n_routed_experts
    dspark_num_experts_per_tok";

/// The allowed number of DSpark's stages. Releases have three.
const STAGE_COUNT: Size = Size(1..=16);
/// The allowed length of a drafted block, which has to fit the rows of logits that a sequence has for its guesses.
const BLOCK_SIZE: Size = Size(1..=dsc_ir::MAX_GUESSES + 1);

/// A checkpoint's drafter. Artifacts store it under these names.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum Drafter {
    /// One layer for multi-token prediction (MTP).
    Mtp,
    Dspark(Dspark),
}

/// The sizes of DSpark, which drafts a block of tokens in one pass.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Dspark {
    pub stages: usize,
    pub block: usize,
    /// The token that fills the slots after the first.
    pub noise: usize,
    /// The layers of the main model whose streams make the context, in rising order.
    pub targets: Vec<usize>,
    pub markov_rank: usize,
    /// The number of routed experts in a stage, and how many of them a token goes to.
    pub experts: [usize; 2],
}

/// A kind of drafter that a family's checkpoints may have.
pub(crate) enum Offer {
    /// Multi-token prediction. `marker` is a tensor that only a checkpoint with this drafter has.
    Mtp { marker: String },
    /// DSpark, whose stage `s` has its tensors under `mtp.s`. `experts` are the main model's counts, which serve as
    /// defaults.
    Dspark { experts: [usize; 2] },
}

/// Why a model has no drafter.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
pub enum NoDrafter {
    #[error("models of its family come with none")]
    NotInFamily,
    #[error("its checkpoint lacks {}", .0.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(" and "))]
    Absent(Vec<String>),
    #[error("`{key}` must be {expected}")]
    BadKey { key: &'static str, expected: String },
}

impl Drafter {
    /// How the drafter's entry points are run.
    pub fn kind(&self) -> NativeDrafter {
        match *self {
            Self::Mtp => NativeDrafter::Mtp,
            Self::Dspark(Dspark { block, noise, .. }) => NativeDrafter::Dspark { block, noise: noise as u32 },
        }
    }
}

impl Offer {
    fn marker(&self) -> &str {
        match self {
            Self::Mtp { marker } => marker,
            Self::Dspark { .. } => "mtp.0.main_proj.weight",
        }
    }
}

/// The keys that describe a drafter, not checked yet. They are no part of the model's maths, so they are not printed.
#[derive(Clone)]
pub(crate) struct DraftKeys(Map);

impl DraftKeys {
    pub(crate) fn within(map: &Map) -> Self {
        let entry = |key: &str| Some((key.to_owned(), map.get(key).filter(|value| !value.is_null())?.clone()));
        Self(DSPARK_KEYS.split_whitespace().chain([STAGES]).filter_map(entry).collect())
    }
}

impl fmt::Debug for DraftKeys {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("DraftKeys").finish_non_exhaustive()
    }
}

impl Architecture {
    /// The drafter of a checkpoint that has the tensors `names`.
    pub fn drafter_among(&self, names: &[&str]) -> Result<Drafter, NoDrafter> {
        let offers = self.offers()?;
        let marker = |offer: &Offer| self.stored_name(offer.marker().to_owned());
        let has_stage = |stage: &usize| names.contains(&format!("mtp.{stage}.attn_norm.weight").as_str());
        match offers.iter().find(|offer| names.contains(&marker(offer).as_str())) {
            Some(Offer::Mtp { .. }) => Ok(Drafter::Mtp),
            // Some releases keep the `num_nextn_predict_layers` of an earlier one, so the stages are counted from the
            // tensors.
            Some(&Offer::Dspark { experts }) => self.read_dspark(1 + (1..).take_while(has_stage).count(), experts),
            None => Err(NoDrafter::Absent(offers.iter().map(marker).collect())),
        }
    }

    /// The drafter that the configuration suggests, for when there are no tensors to look at.
    pub fn configured_drafter(&self) -> Result<Drafter, NoDrafter> {
        let (offers, stages) = (self.offers()?, self.draft_key(STAGES, STAGE_COUNT)?);
        match offers[..] {
            [Offer::Dspark { experts }] => self.read_dspark(stages, experts),
            [Offer::Dspark { experts }, ..] if self.draft_keys.0.contains_key(BLOCK) => {
                self.read_dspark(stages, experts)
            }
            _ => Ok(Drafter::Mtp),
        }
    }

    /// A copy of the architecture with this `drafter`. It fails if the family has no such drafter or its sizes are
    /// invalid.
    pub fn with_drafter(&self, drafter: Option<Drafter>) -> Result<Self, NoDrafter> {
        if let Some(drafter) = &drafter {
            let is_offered = |offer: &Offer| matches!(offer, Offer::Mtp { .. }) == (*drafter == Drafter::Mtp);
            self.offers()?.iter().any(is_offered).then_some(()).ok_or(NoDrafter::NotInFamily)?;
        }
        if let Some(Drafter::Dspark(dspark)) = &drafter {
            self.check_dspark(dspark)?;
        }
        Ok(Self { drafter, ..self.clone() })
    }

    fn offers(&self) -> Result<Vec<Offer>, NoDrafter> {
        Some(self.network.drafters(self.layers)).filter(|offers| !offers.is_empty()).ok_or(NoDrafter::NotInFamily)
    }

    fn draft_key<K: Kind>(&self, key: &'static str, kind: K) -> Result<K::Value, NoDrafter> {
        let value = self.draft_keys.0.get(key).and_then(|value| kind.parse(value));
        value.ok_or_else(|| NoDrafter::BadKey { key, expected: kind.expected() })
    }

    fn read_dspark(&self, stages: usize, [experts, chosen]: [usize; 2]) -> Result<Drafter, NoDrafter> {
        let or =
            |key, usual| if self.draft_keys.0.contains_key(key) { self.draft_key(key, EXPERTS) } else { Ok(usual) };
        let mut dspark = Dspark {
            stages,
            block: self.draft_key(BLOCK, BLOCK_SIZE)?,
            noise: self.draft_key(NOISE, Size(0..=self.vocab - 1))?,
            targets: self.draft_key(TARGETS, List(LAYERS.or_zero()))?,
            markov_rank: self.draft_key(MARKOV_RANK, HIDDEN)?,
            experts: [or(ROUTED_EXPERTS, experts)?, or(CHOSEN_EXPERTS, chosen)?],
        };
        dspark.targets.sort_unstable();
        self.check_dspark(&dspark).map(|()| Drafter::Dspark(dspark))
    }

    /// Checks all that building relies on, as the sizes may also come from an artifact.
    fn check_dspark(&self, dspark: &Dspark) -> Result<(), NoDrafter> {
        let &Dspark { stages, block, noise, ref targets, markov_rank, experts: [experts, chosen] } = dspark;
        let sizes = [
            (STAGES, stages, STAGE_COUNT),
            (BLOCK, block, BLOCK_SIZE),
            (NOISE, noise, Size(0..=self.vocab - 1)),
            (MARKOV_RANK, markov_rank, HIDDEN),
            (ROUTED_EXPERTS, experts, EXPERTS),
            (CHOSEN_EXPERTS, chosen, Size(1..=experts)),
        ];
        if let Some((key, _, kind)) = sizes.into_iter().find(|(_, size, kind)| !kind.0.contains(size)) {
            return Err(NoDrafter::BadKey { key, expected: kind.expected() });
        }
        let are_layers = targets.is_sorted_by(|a, b| a < b) && targets.last().is_some_and(|&last| last < self.layers);
        let expected = || format!("a list of different layers among the model's {}", self.layers);
        are_layers.then_some(()).ok_or_else(|| NoDrafter::BadKey { key: TARGETS, expected: expected() })
    }
}
