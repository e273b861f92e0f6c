//! Finds what a model drafts with: the drafter in its checkpoint, or a draft model.

use std::num::NonZeroUsize;

use dsc_models::Settings;
use dsc_models::drafter::{Drafter, NoDrafter};
use dsc_models::manifest::{Count, Draft, ExpertPlacement};

use super::pools::CPU_TOKENS_PER_SEQUENCE;
use super::{Model, Origin};
use crate::sizes::SERVER_BATCH;
use crate::{Definition, Error, Notice, Options, Result, Workload};

impl Model {
    /// The model that [`Options::draft_model`] names, to be run on one rank of this model's device.
    pub fn draft_model(&self) -> Result<Option<Self>> {
        let Some(name) = &self.options.draft_model else { return Ok(None) };
        let own = &self.options.settings;
        let settings = Settings {
            device: Some(self.target.to_string().parse().expect("a target is spelled as a device")),
            draft: Some(Draft::None),
            tp: None,
            dp: None,
            ep: None,
            experts: Some(ExpertPlacement::Device),
            resident_experts: None,
            split: None,
            vision: None,
            ..own.clone()
        };
        let workload = match self.options.workload {
            // A server's default KV cache would take the memory that the main model needs.
            Workload::Server { .. } => {
                let usual = own.max_batch.map_or(SERVER_BATCH, Count::get).saturating_mul(CPU_TOKENS_PER_SEQUENCE);
                Workload::Server { cache_tokens: NonZeroUsize::new(own.max_context.map_or(0, Count::get).max(usual)) }
            }
            other => other,
        };
        let threads = NonZeroUsize::new(self.options.thread_count());
        let alone = Options {
            checkpoint: None,
            draft_model: None,
            set: Vec::new(),
            world: None,
            all_logits: false,
            ..self.options.clone()
        };
        let draft = Self::open(name, Options { settings, workload, threads, ..alone })?;
        match [&draft, self].map(Self::vocabulary) {
            [Ok(found), Ok(needed)] if found != needed => {
                Err(self.other_vocabulary(&draft, format!("it has {found} tokens, not {needed}")))
            }
            [found, needed] => needed.and(found).map(|_| Some(draft)),
        }
    }

    pub(crate) fn other_vocabulary(&self, draft: &Self, difference: String) -> Error {
        Error::OtherVocabulary { draft_model: draft.name.clone(), model: self.name.clone(), difference }
    }

    /// Whether the checkpoint's drafter may be left out of a model that has no room for it.
    pub fn may_drop_drafter(&self) -> bool {
        self.options.draft() != Draft::Native && self.written().is_none()
    }

    /// Returns `definition` with one step less of drafting, to save memory: first without its drafter, and then without
    /// rows for guesses. It is `None` if the options demand what it has, or nothing is left to save.
    pub fn with_less_drafting(&self, definition: &Definition) -> Option<Definition> {
        if definition.drafter().is_some() {
            return self.may_drop_drafter().then(|| definition.without_drafter());
        }
        let mut plain = definition.clone();
        plain.recipe.limits.guesses = false;
        let is_smaller = plain.recipe.limits.limits() != definition.recipe.limits.limits();
        (is_smaller && self.options.drafting_flag().is_none()).then_some(plain)
    }

    /// Gives `definition` the drafter that its configuration suggests, if the options demand one. The checkpoint's
    /// tensors may yet show otherwise, so this refuses only a family that never has a drafter.
    pub(super) fn assume_drafter(&self, definition: &mut Definition) -> Result<()> {
        match definition.family().configured_drafter() {
            _ if self.may_drop_drafter() => Ok(()),
            Ok(drafter) => self.give_drafter(definition, drafter),
            Err(reason @ NoDrafter::NotInFamily) => Err(self.no_drafter(reason)),
            Err(_) => Ok(()),
        }
    }

    /// Refuses a finished `definition` that lacks a drafter although the options demand one.
    pub(super) fn require_drafter(&self, definition: &Definition) -> Result<()> {
        match &self.origin {
            Origin::Described(_) if !self.may_drop_drafter() && definition.drafter().is_none() => {
                definition.family().configured_drafter().map(drop).map_err(|it| self.no_drafter(it))
            }
            _ => Ok(()),
        }
    }

    /// Gives `definition` the drafter of a checkpoint with the tensors `names`, if that is wanted.
    pub(super) fn adopt_drafter(&self, names: &[&str], definition: &mut Definition) -> Result<()> {
        let is_useless = self.options.random_weights && self.may_drop_drafter();
        if is_useless || !self.options.wants_native_drafter() || !definition.recipe.limits.guesses {
            return Ok(());
        }
        match definition.architecture().drafter_among(names) {
            Ok(drafter) => return self.give_drafter(definition, drafter),
            Err(_) if self.options.random_weights => {}
            Err(reason) if !self.may_drop_drafter() => return Err(self.no_drafter(reason)),
            Err(reason @ NoDrafter::BadKey { .. }) => self.notify(Notice::UnusableDrafter(reason.to_string())),
            Err(NoDrafter::NotInFamily | NoDrafter::Absent(_)) => {}
        }
        Ok(())
    }

    /// Gives `definition` a `drafter`, unless its steps are too short for that.
    fn give_drafter(&self, definition: &mut Definition, drafter: Drafter) -> Result<()> {
        let needed = drafter.kind().tokens_in(dsc_abi::Entry::Draft).unwrap_or(0).max(2);
        let limits = definition.recipe.limits.limits();
        if needed <= limits.max_outputs {
            definition.recipe.drafter = Some(drafter);
        } else if !self.may_drop_drafter() {
            // The prefill chunk has been raised to suit, so only the context can be too short.
            return Err(Error::LimitTooLow { flag: "--max-context", needed, limit: limits.max_context });
        }
        Ok(())
    }

    fn no_drafter(&self, reason: NoDrafter) -> Error {
        Error::NoDrafter { model: self.name.clone(), reason: reason.to_string() }
    }
}
