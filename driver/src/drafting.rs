//! What the options ask of drafting, and what an engine is given for that.

use dsc_abi::MAX_GUESSES;
use dsc_engine::{DraftModel, Drafting, native_drafter};
use dsc_models::manifest::{Draft, DraftTokens};
use dsc_runtime::Session;

use crate::{Compiled, Options};

impl Options {
    pub(crate) fn draft(&self) -> Draft {
        self.settings.draft.unwrap_or_default()
    }

    /// The number of guesses in each round, if that is fixed.
    pub(crate) fn draft_tokens(&self) -> Option<usize> {
        self.settings.draft_tokens.filter(|_| self.draft() != Draft::None).map(DraftTokens::get)
    }

    /// The flag that insists on guesses, if one does. Otherwise `auto` is free to make none.
    pub(crate) fn drafting_flag(&self) -> Option<String> {
        match (self.draft(), self.draft_tokens(), &self.draft_model) {
            (Draft::Auto, _, Some(_)) => Some("--draft-model".to_owned()),
            (Draft::Auto, Some(count), None) => Some(format!("--draft-tokens {count}")),
            (Draft::Auto | Draft::None, ..) => None,
            (draft, ..) => Some(format!("--draft {draft}")),
        }
    }

    /// Whether steps are to have room for guesses. They change the shapes of steps by the clock, so `auto` makes them
    /// only if the model is `invariant`.
    pub(crate) fn wants_guesses(&self, invariant: bool) -> bool {
        self.drafting_flag().is_some() || self.draft() == Draft::Auto && invariant
    }

    /// Whether the checkpoint's drafter is to be used, if it has one.
    pub(crate) fn wants_native_drafter(&self) -> bool {
        matches!(self.draft(), Draft::Auto | Draft::Native) && self.draft_model.is_none()
    }

    /// The rows that a step needs for the guesses that are insisted on.
    pub(crate) fn least_rows(&self) -> usize {
        1 + if self.draft() == Draft::Native { MAX_GUESSES } else { self.draft_tokens().unwrap_or(0) }
    }
}

/// The sources of guesses for a `session` of `compiled`. `draft_model` is the session of that model, if there is one.
pub(crate) fn sources(
    options: &Options,
    compiled: &Compiled,
    session: &mut Session,
    draft_model: Option<Session>,
) -> Drafting {
    if !compiled.sizes.guesses {
        return Drafting::default();
    }
    let drafter = match draft_model {
        Some(mut own) => {
            own.share_threads_of(session);
            Some(Box::new(DraftModel::new(own)) as _)
        }
        None => native_drafter(session).filter(|_| options.wants_native_drafter()),
    };
    let tokens = options.draft_tokens();
    // A fixed number of guesses is for judging one drafter, so no other source steps in for it.
    let lookup = options.draft() != Draft::Native && !(tokens.is_some() && drafter.is_some());
    Drafting { lookup, drafter, tokens }
}
