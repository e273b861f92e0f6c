//! Refuses options that cannot apply to a model that has been compiled already.

use dsc_models::Settings;
use dsc_models::manifest::{Activations, Count, Draft, ExpertPlacement};

use super::Definition;
use super::written::refuse_flags;
use crate::compile::Numerics;
use crate::{Error, Options, Result, Target, TuningStore};

impl Definition {
    /// Refuses the options that ask for other code than `artifact` holds.
    pub(crate) fn refuse_conflicts(&self, options: &Options, artifact: &str) -> Result<()> {
        self.written().map_or(Ok(()), |program| refuse_flags(artifact, program, options))?;
        let conflict = |flag, compiled| Err(Error::Conflict { artifact: artifact.to_owned(), flag, compiled });
        if let Some(stated) = options.settings.device.as_ref().filter(|stated| !self.target().satisfies(stated)) {
            return conflict(format!("--target {stated}"), format!("--target {}", self.target()));
        }
        let Settings { weights, activations, cache, invariant, .. } = options.settings;
        let (asked, compiled) = (options.numerics(self.target()), self.numerics());
        if let Some(stated) = weights.filter(|&stated| stated != self.weight_format()) {
            return conflict(format!("--weights {stated}"), format!("--weights {}", self.weight_format()));
        }
        let inputs = Numerics { activations: asked.activations, int8_inputs: asked.int8_inputs, ..compiled };
        // How `auto` rounds attention depends on the machine, so whatever was compiled is accepted for it.
        let is_exact = activations == Some(Activations::F32);
        let inputs = Numerics { attention: if is_exact { asked.attention } else { compiled.attention }, ..inputs };
        if let Some(stated) = activations.filter(|_| self.program_with(inputs) != self.whole_program()) {
            return conflict(format!("--activations {stated}"), format!("{} activations", self.activation_formats()));
        }
        if let Some(stated) = invariant.filter(|&stated| stated != self.recipe.passes.invariant) {
            let flag = |is_on| if is_on { "--invariant" } else { "--no-invariant" }.to_owned();
            return conflict(flag(stated), flag(!stated));
        }
        let (Settings { tp, dp, ep, experts, .. }, layout) = (&options.settings, self.layout());
        for (flag, stated, compiled) in [("--tp", tp, layout.tp), ("--dp", dp, layout.dp), ("--ep", ep, layout.ep)] {
            if let Some(stated) = stated.map(Count::get).filter(|&stated| stated != compiled) {
                return conflict(format!("{flag} {stated}"), layout.to_string());
            }
        }
        let is_for_gpus = self.target() != Target::Cpu;
        if let Some(stated) = options.settings.split.filter(|&stated| Some(stated) != self.split() && is_for_gpus) {
            return conflict(
                format!("--split {stated}"),
                self.split().map_or("no split".to_owned(), |it| format!("--split {it}")),
            );
        }
        if let Some(stated) =
            experts.filter(|stated| ![ExpertPlacement::Auto, self.experts()].contains(stated) && is_for_gpus)
        {
            return conflict(format!("--experts {stated}"), format!("--experts {}", self.experts()));
        }
        if let TuningStore::File(path) = &options.tuning {
            return conflict(format!("--tuning {}", path.display()), "its own schedules".to_owned());
        }
        if let Some(stated) = cache.filter(|_| asked.cache != compiled.cache) {
            return conflict(format!("--cache {stated}"), format!("an {} cache", self.cache_formats()));
        }
        if options.draft() == Draft::Native && self.drafter().is_none() {
            return conflict("--draft native".to_owned(), "no drafter".to_owned());
        }
        if let Some(stated) =
            options.settings.vision.filter(|&stated| stated != self.tower().is_some() && self.written().is_none())
        {
            let flag = |is_on| if is_on { "--vision" } else { "--no-vision" }.to_owned();
            return conflict(flag(stated), flag(!stated));
        }
        if options.no_fuse && self.recipe.passes.fuse {
            return conflict("--no-fuse".to_owned(), "fusion".to_owned());
        }
        if options.no_skip && self.recipe.passes.skip {
            return conflict("--no-skip".to_owned(), "skipping".to_owned());
        }
        Ok(())
    }
}
