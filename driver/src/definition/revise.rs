//! Revises an artifact's definition, so that it can be compiled again when options ask for other code than it holds.

use std::path::Path;

use dsc_abi::Entry;
use dsc_models::manifest::{Activations, Draft, ExpertPlacement};

use super::written::refuse_flags;
use super::{Definition, place_experts, trained_context};
use crate::compile::Numerics;
use crate::options::parallel_config_over;
use crate::{Error, Options, Result, Target, TuningStore, choose_target, tuning};

impl Definition {
    /// Returns this definition with whatever `options` state. Everything else is kept, except that a new target makes
    /// its own choices of rounding and tuning.
    ///
    /// A drafter or a vision tower cannot be added to `artifact`, as its definition has none of the keys for one.
    pub(crate) fn revised(mut self, options: &Options, artifact: &Path) -> Result<Self> {
        self.written().map_or(Ok(()), |program| refuse_flags(&artifact.display().to_string(), program, options))?;
        let (stated, old) = (&options.settings, self.recipe.numerics);
        let target = match &stated.device {
            Some(device) if !self.target().satisfies(device) => choose_target(Some(device), &options.notify)?,
            _ => self.target(),
        };
        let has_moved = target != self.target();

        // A recipe records what `auto` resolved to, and not the setting. On no target is that plain f32, so f32 must
        // have been asked for.
        let was_exact = old.activations == Numerics::EXACT.activations && !old.int8_inputs;
        let mut filled = options.clone();
        filled.settings.activations = stated.activations.or(was_exact.then_some(Activations::F32));
        filled.settings.experts = stated
            .experts
            .or(Some(self.experts()).filter(|_| stated.split.is_none() || self.experts() == ExpertPlacement::Host));
        let (asked, renews_inputs) = (filled.numerics(target), has_moved || stated.activations.is_some());

        let (trained, recipe) = (trained_context(self.config(), options), &mut self.recipe);
        recipe.target = target;
        recipe.numerics = Numerics {
            cache: stated.cache.map_or(old.cache, |_| asked.cache),
            weights: stated.weights.map_or(old.weights, |_| asked.weights),
            ..if renews_inputs { asked } else { old }
        };
        recipe.layout = parallel_config_over(stated, recipe.layout)?;
        recipe.limits = recipe.limits.revised(options, recipe.layout.dp, trained)?;

        let passes = &mut recipe.passes;
        passes.fuse &= !options.no_fuse;
        passes.skip &= !options.no_skip;
        passes.invariant = stated.invariant.unwrap_or(passes.invariant);
        passes.split = stated.split.or(passes.split).filter(|_| target != Target::Cpu);
        if renews_inputs || stated.experts.is_some() || stated.split.is_some() {
            passes.experts = place_experts(target, &filled);
        }
        if has_moved || options.tuning != TuningStore::Usual {
            let device = tuning::device_name(target, options);
            passes.tuning = tuning::read(&options.tuning, &device, &options.notify).winners;
        }

        if recipe.program.is_some() {
            return Ok(self.suited_to_host(options));
        }
        if stated.draft.is_some()
            || options.drafting_flag().is_some()
            || !passes.invariant && stated.invariant.is_some()
        {
            recipe.limits.guesses = options.wants_guesses(passes.invariant);
        }
        let block = recipe.drafter.as_ref().and_then(|drafter| drafter.kind().tokens_in(Entry::Draft));
        let has_room = recipe.limits.guesses && block.unwrap_or(0) <= recipe.limits.limits().max_outputs;
        recipe.drafter.take_if(|_| !has_room || !options.wants_native_drafter());
        if options.draft() == Draft::Native && recipe.drafter.is_none() {
            let reason = "it was compiled with none, or these limits leave no room for it".to_owned();
            return Err(Error::NoDrafter { model: artifact.display().to_string(), reason });
        }
        recipe.tower.take_if(|_| stated.vision == Some(false));
        if stated.vision == Some(true) && recipe.tower.is_none() {
            let reason = "it was compiled without one".to_owned();
            return Err(Error::NoTower { model: artifact.display().to_string(), reason });
        }
        Ok(self.suited_to_host(options))
    }
}
