//! Speculative decoding: guesses (draft tokens) at the next tokens of a reply, which one step of the model then
//! verifies together.
//!
//! A round is one such step, with the drafting before it. A [`Speculator`] decides in each round which replies get
//! guesses, how many, and from where: from a [`lookup`] in their own tokens, or from a [`Drafter`]. Nothing here can
//! change a reply, so it may depend on the clock.

mod acceptance;
mod chooser;
mod costs;
mod dspark;
mod lookup;
mod model;
mod mtp;
mod speculator;
mod steps;

use dsc_abi::NativeDrafter;
use dsc_runtime::Session;

pub use self::model::DraftModel;
pub(crate) use self::speculator::Speculator;
use crate::drafter::Drafter;

/// The sources of an engine's guesses. The default has none.
#[derive(Default)]
pub struct Drafting {
    /// Whether guesses are looked up in the prompt and the reply so far.
    pub lookup: bool,
    pub drafter: Option<Box<dyn Drafter>>,
    /// The number of guesses to verify in each round, which come from `drafter` if there is one. By default, the number
    /// and the source are chosen anew in each round.
    pub tokens: Option<usize>,
}

/// The drafter that is compiled into the model of `session`, if there is one.
pub fn native_drafter(session: &Session) -> Option<Box<dyn Drafter>> {
    Some(match session.executable().drafter? {
        NativeDrafter::Mtp => Box::new(mtp::Mtp),
        NativeDrafter::Dspark { block, noise } => Box::new(dspark::Dspark { block, noise }),
    })
}
