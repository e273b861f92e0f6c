//! Finds the ways to run a model on a described machine: which of them fit, and how fast its bandwidths would let each
//! decode.

mod assess;
mod machine;

use std::iter;

use dsc_abi::ParallelConfig;
use dsc_driver::{Compiled, Definition, Model, Options, Target, parallel_config, placement};
use dsc_models::Settings;
use dsc_models::manifest::{Count, ExpertPlacement, WeightFormat};
use dsc_runtime::with_thread_pool;
use rayon::iter::{IntoParallelRefIterator, ParallelIterator};

pub use self::assess::Arrangement;
use self::assess::assess;
pub use self::machine::{Machine, Rates};
use crate::{Error, Result};

/// Lists the ways to use `machine` that the settings of `model` leave open, the best first. Those that fit come first
/// and then those that run from disk, each by speed, and then the others by size. It needs no weights.
///
/// Experts go to the host only if nothing fits otherwise, and weights are quantised only if nothing fits even so.
pub fn fit(model: Model, machine: &Machine) -> Result<Vec<Arrangement>> {
    match (model.target(), machine.gpus) {
        (Target::Cpu, 1..) => return Err(Error::FitNeedsCuda),
        (Target::Cpu, 0) | (_, 1..) => {}
        (_, 0) => return Err(Error::FitNeedsCpu),
    }
    let draft_model = model.draft_model()?.map(|draft| draft.outline()).transpose()?;
    let beside = draft_model.map_or(0, |draft| draft.footprint(1).total());
    // The settings may state only some of `tp`, `dp` and `ep`, so the model is defined for one rank and arranged later.
    let stated = model.options().settings.clone();
    let model = model.without_ranks();
    let search = Search { model: &model, machine, stated: &stated, beside };
    if let Some(compiled) = model.artifact() {
        return Ok(vec![search.with_drafting_that_fits(compiled)?]);
    }
    let (definition, mut found) = (model.define()?, Vec::<Arrangement>::new());
    let quantized =
        [WeightFormat::Q8, WeightFormat::Q4].into_iter().filter(|_| stated.weights.is_none()).filter_map(|format| {
            let settings = Settings { weights: Some(format), ..stated.clone() };
            definition.quantized(&Options { settings, ..model.options().clone() })
        });
    let (mut least_bytes, memory) = (u64::MAX, machine.gpu_rooms.iter().sum::<u64>() + machine.host_room);
    for candidate in iter::once(definition.clone()).chain(quantized) {
        let bytes = candidate.weight_bytes();
        let is_hopeless = candidate.weight_format() == WeightFormat::Q8 && stated.weights.is_none() && bytes > memory;
        if bytes < least_bytes && !is_hopeless && found.iter().all(|it| !it.fits) {
            least_bytes = bytes;
            found.extend(search.arrangements(&candidate)?);
        }
    }
    let rank = |it: &Arrangement| if it.runs { -it.predicted_decode_tokens_per_s } else { it.device_bytes as f64 };
    found.sort_by(|a, b| b.fits.cmp(&a.fits).then(rank(a).total_cmp(&rank(b))));
    model.warn_of_replication(&search.arranged(&definition, found[0].layout, found[0].experts)?);
    Ok(found)
}

/// A search for the arrangements of one model on one machine.
struct Search<'a> {
    model: &'a Model,
    machine: &'a Machine,
    stated: &'a Settings,
    /// The memory that a draft model takes.
    beside: u64,
}

impl Search<'_> {
    fn arrangements(&self, definition: &Definition) -> Result<Vec<Arrangement>> {
        let (stated, has_experts) = (self.stated, definition.has_experts());
        if self.machine.gpus == 0 {
            let arranged = self.arranged(definition, parallel_config(stated)?, ExpertPlacement::Device)?;
            return Ok(vec![self.with_drafting_that_fits(&arranged.with_experts_on_disk().outline()?)?]);
        }
        let is_single = [stated.tp, stated.dp, stated.ep].into_iter().flatten().all(|ranks| ranks.get() == 1);
        let layouts = match stated.split {
            Some(_) => vec![parallel_config(stated)?],
            None => self.machine.layouts(stated, has_experts)?,
        };
        let experts = stated.experts.unwrap_or_default();
        let mut found = self.assess_all(definition, &layouts, experts)?;
        if has_experts
            && experts == ExpertPlacement::Auto
            && found.iter().all(|it| !it.runs && it.experts != ExpertPlacement::Host)
        {
            found.extend(self.assess_all(definition, &layouts, ExpertPlacement::Host)?);
        }
        // This is what `dsc run` would choose there with no flags.
        let mut rooms = self.machine.gpu_rooms.clone();
        rooms[0] = rooms[0].saturating_sub(self.beside);
        if is_single && let Some(placed) = placement::place(self.model, definition, &rooms)? {
            let own = self.with_drafting_that_fits(&placed)?;
            let key = |it: &Arrangement| (it.layout, it.experts, it.split);
            found.retain(|other| key(other) != key(&own));
            found.push(own);
        }
        Ok(found)
    }

    fn assess_all(
        &self,
        definition: &Definition,
        layouts: &[ParallelConfig],
        experts: ExpertPlacement,
    ) -> Result<Vec<Arrangement>> {
        let assess = |&layout: &ParallelConfig| {
            self.with_drafting_that_fits(&self.arranged(definition, layout, experts)?.outline()?)
        };
        // All results are gathered first, so that the error which is reported does not depend on timing.
        let assessed: Vec<_> = with_thread_pool(usize::MAX, || layouts.par_iter().map(assess).collect())?;
        assessed.into_iter().collect()
    }

    /// Assesses `compiled` or, if only that fits, the model with less drafting, as it would then run.
    fn with_drafting_that_fits(&self, compiled: &Compiled) -> Result<Arrangement> {
        let whole = assess(self.model, compiled, self.machine, self.beside);
        // Without a drafter, less drafting saves only some rows of logits in the arena.
        let (saving, room) = (compiled.footprint(1).arena_bytes, self.machine.gpu_rooms.first().copied().unwrap_or(0));
        let is_hopeless = !whole.has_drafter && (whole.disk_bytes > saving || whole.device_bytes > room + saving);
        match self.model.with_less_drafting(compiled.definition()).filter(|_| !whole.fits && !is_hopeless) {
            Some(less) => {
                let less = self.with_drafting_that_fits(&less.outline()?)?;
                Ok(if less.fits || less.runs && (whole.has_drafter || !whole.runs) { less } else { whole })
            }
            None => Ok(whole),
        }
    }

    fn arranged(
        &self,
        definition: &Definition,
        layout: ParallelConfig,
        experts: ExpertPlacement,
    ) -> Result<Definition> {
        let [tp, dp, ep] = [layout.tp, layout.dp, layout.ep].map(|ranks| Count::try_from(ranks).ok());
        let settings = Settings { tp, dp, ep, experts: Some(experts), ..self.stated.clone() };
        Ok(definition.clone().arranged(&Options { settings, ..self.model.options().clone() })?)
    }
}

impl Machine {
    /// The parallel configurations that agree with what is `stated`. They use all GPUs, or the largest power of two
    /// among them, as heads and widths seldom divide by another number. Settings that name a number of ranks get just
    /// that many.
    fn layouts(&self, stated: &Settings, has_experts: bool) -> Result<Vec<ParallelConfig>> {
        let [tp, dp, ep] = [stated.tp, stated.dp, stated.ep].map(|count| count.map(Count::get));
        let stated_ranks = tp.zip(dp).map(|(tp, dp)| tp.saturating_mul(dp)).or(ep.filter(|&ep| ep > 1));
        let mut counts = stated_ranks.map_or(vec![self.gpus, 1 << self.gpus.ilog2()], |ranks| vec![ranks]);
        counts.dedup();
        let is_open = |it: &ParallelConfig| {
            let usual_ep = if has_experts { it.ranks() } else { 1 };
            (tp.unwrap_or(it.tp), dp.unwrap_or(it.dp), ep.unwrap_or(usual_ep)) == (it.tp, it.dp, it.ep)
        };
        let counts = counts.into_iter().filter(|&ranks| ranks <= self.gpus);
        let layouts: Vec<ParallelConfig> = counts.flat_map(ParallelConfig::all).filter(is_open).collect();
        if !layouts.is_empty() {
            return Ok(layouts);
        }
        // The error names a whole parallel configuration, so the sizes that are not stated are filled in to give the
        // stated number of ranks.
        let rest = |other: Option<Count>| Count::try_from(stated_ranks? / other.map_or(1, Count::get)).ok();
        let tp = stated.tp.or(rest(stated.dp));
        let settings = Settings { tp, dp: stated.dp.or(rest(tp)), ..stated.clone() };
        let layout = parallel_config(&settings)?;
        Err(dsc_runtime::Error::WrongLayout { layout, what: "GPU", found: self.gpus }.into())
    }
}
