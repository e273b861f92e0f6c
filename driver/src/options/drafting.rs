//! Interprets the options for speculative decoding. A guess is a draft token, which a step of the main model verifies.

use dsc_abi::MAX_GUESSES;
use dsc_models::manifest::{Draft, DraftTokens};

use super::Options;

impl Options {
    pub(crate) fn draft(&self) -> Draft {
        self.settings.draft.unwrap_or_default()
    }

    /// The number of guesses in each round, if that is fixed.
    pub(crate) fn draft_tokens(&self) -> Option<usize> {
        self.settings.draft_tokens.filter(|_| self.draft() != Draft::None).map(DraftTokens::get)
    }

    /// The flag that demands drafting, if one does. Otherwise `auto` is free not to draft.
    pub(crate) fn drafting_flag(&self) -> Option<String> {
        match (self.draft(), self.draft_tokens(), &self.draft_model) {
            (Draft::Auto, _, Some(_)) => Some("--draft-model".to_owned()),
            (Draft::Auto, Some(count), None) => Some(format!("--draft-tokens {count}")),
            (Draft::Auto | Draft::None, ..) => None,
            (draft, ..) => Some(format!("--draft {draft}")),
        }
    }

    /// Whether steps are to have rows for guesses. The number of guesses depends on measured times, and so then do the
    /// shapes of steps. `auto` therefore drafts only if the model's results are `invariant` to those shapes.
    pub(crate) fn wants_guesses(&self, invariant: bool) -> bool {
        self.drafting_flag().is_some() || self.draft() == Draft::Auto && invariant
    }

    /// Whether the checkpoint's drafter is to be used, if it has one.
    pub(crate) fn wants_native_drafter(&self) -> bool {
        matches!(self.draft(), Draft::Auto | Draft::Native) && self.draft_model.is_none()
    }

    /// The fewest rows that a step needs: one token, and the guesses that the options demand.
    pub(crate) fn least_rows(&self) -> usize {
        1 + if self.draft() == Draft::Native { MAX_GUESSES } else { self.draft_tokens().unwrap_or(0) }
    }
}
