//! Chooses which layers and experts go on which GPU and which stay on the host, where the settings leave that open.

use std::collections::BTreeSet;
use std::iter;

use dsc_abi::executable::Cache;
use dsc_abi::{Entry, Limits, MAX_SPLIT_DEVICES, PAGE_POSITIONS, Pools, Split};
use dsc_ir::{GlobalId, Source};
use dsc_models::manifest::ExpertPlacement;
use dsc_passes::layer_uses;
use dsc_runtime::Footprint;

use crate::sizes::DEFAULT_MAX_CONTEXT;
use crate::{Compiled, Definition, Model, Result, Target, Workload};

/// The prefill chunk for a GPU that has no room for a longer chunk's activations beside one layer's streamed experts.
pub(crate) const SHORT_CHUNK: usize = 128;
/// The most times that a split of the layers is tried, each time corrected by the memory that its plan turned out to
/// need.
const SPLIT_ATTEMPTS: usize = 4;

/// Finds the fastest placement of `definition` that fits GPUs with this many free bytes each (`rooms`), if any does.
/// The result has no cubins.
///
/// In turn it tries one GPU, all GPUs, experts on the host, a short prefill chunk, and layers on the host. It gives up
/// drafting before it takes the next of those steps.
pub fn place(model: &Model, definition: &Definition, rooms: &[u64]) -> Result<Option<Compiled>> {
    let (stated, placer) =
        (&model.options.settings, Placer { model, rooms: &rooms[..rooms.len().min(MAX_SPLIT_DEVICES)] });
    let may_split = stated.split.is_none() && definition.layout().ranks() == 1;
    let may_host = stated.experts != Some(ExpertPlacement::Device);
    let hosted = definition.with_experts_on_host(&model.options);
    let mut short = hosted.clone();
    short.recipe.limits.prefill_chunk = short.recipe.limits.prefill_chunk.min(SHORT_CHUNK);
    let has_experts = definition.has_experts();
    let may_shorten = may_host && has_experts && stated.prefill_chunk.is_none();

    let spread = if may_split && rooms.len() > 1 { Layers::OnAllGpus } else { Layers::AsStated };
    let steps = [
        (true, definition, Layers::AsStated),
        (spread != Layers::AsStated, definition, spread),
        (may_host && has_experts && definition.experts() != ExpertPlacement::Host, &hosted, spread),
        (may_shorten, &short, spread),
        (may_host && may_split, if may_shorten { &short } else { &hosted }, Layers::AlsoOnHost),
    ];
    for (_, whole, layers) in steps.into_iter().filter(|&(is_open, ..)| is_open) {
        let mut lighter: Vec<_> =
            iter::successors(Some(whole.clone()), |more| model.with_less_drafting(more)).collect();
        // A drafter is not worth moving a layer to the host, but guesses from prompt lookup cost next to no memory.
        let has_choice = lighter.len() > 1;
        lighter.retain(|it| layers != Layers::AlsoOnHost || it.drafter().is_none() || !has_choice);
        for candidate in lighter {
            if let Some(found) = placer.fitted(candidate, layers)? {
                return Ok(Some(found));
            }
        }
    }
    Ok(None)
}

/// The least memory that `compiled` needs on each of its GPUs. For a server it assumes a short context if none is
/// stated, as that can be lowered.
pub fn needs(model: &Model, compiled: &Compiled) -> Vec<Footprint> {
    let (limits, pools) = least_sizes(model, compiled.limits());
    let on_device =
        |device| Footprint::on_device(&compiled.executable, limits, pools, model.options.thread_count(), device);
    (0..compiled.executable.devices()).map(on_device).collect()
}

/// The bytes of `footprint` that lie on the host and that no file backs.
pub fn host_working_bytes(compiled: &Compiled, footprint: &Footprint) -> u64 {
    // The vision tower's part of the arena is never touched on a GPU's host.
    let plans = compiled.executable.plans.iter().filter(|plan| plan.entry != Entry::Vision);
    let arena_bytes = plans.flat_map(|plan| &plan.buffers).map(|buffer| buffer.bytes.end as u64).max().unwrap_or(0);
    match (compiled.target(), compiled.executable.cpu_code()) {
        (Target::Cpu, _) => footprint.working_bytes(),
        (_, Some(_)) => footprint.host_cache_bytes + arena_bytes,
        (_, None) => footprint.host_cache_bytes,
    }
}

/// The most that a process adds to [`host_working_bytes`], with its tokenizer, its tables of weights and its heap.
///
/// The sizes are rounded up from measurements, as the tokenizer need not be at hand.
pub fn process_bytes(compiled: &Compiled, footprint: &Footprint) -> u64 {
    const FIXED: u64 = 6_000_000;
    const PER_WEIGHT: u64 = 900;
    const PER_TOKEN: u64 = 160;
    const PER_TOKEN_WHILE_READING: u64 = 480;
    let [weights, tokens] = [compiled.executable.weights.len(), compiled.executable.vocabulary].map(|it| it as u64);
    // Reading a tokenizer takes more than keeping it, and ends before any cache or arena is touched.
    let reading = (PER_TOKEN_WHILE_READING * tokens).saturating_sub(host_working_bytes(compiled, footprint));
    FIXED + PER_WEIGHT * weights + PER_TOKEN * tokens + reading
}

/// The limits and the smallest KV cache pools that the model's workload can run with.
fn least_sizes(model: &Model, limits: Limits) -> (Limits, Pools) {
    let tokens = match model.options.workload {
        Workload::Server { cache_tokens: Some(tokens) } => tokens.get(),
        Workload::Server { .. } if model.options.settings.max_context.is_some() => limits.max_context,
        Workload::Server { .. } => limits.max_context.min(DEFAULT_MAX_CONTEXT),
        Workload::Interactive | Workload::Fixed { .. } => return (limits, limits.pools()),
    };
    let shared = Pools { pages: tokens.div_ceil(PAGE_POSITIONS), ..limits.pools() };
    (limits, if model.options.no_prefix_cache { limits.pools() } else { shared })
}

/// The devices that a candidate placement may spread the layers over.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layers {
    AsStated,
    OnAllGpus,
    AlsoOnHost,
}

/// Tries placements of a model against the free bytes of each GPU.
struct Placer<'a> {
    model: &'a Model,
    rooms: &'a [u64],
}

impl Placer<'_> {
    /// Plans `definition` with its layers spread as `layers` allows, and returns it if it fits.
    fn fitted(&self, definition: Definition, layers: Layers) -> Result<Option<Compiled>> {
        // Planning takes seconds, and the weights alone often settle the matter.
        let usable = if layers == Layers::AsStated { definition.devices() } else { self.rooms.len() };
        if layers != Layers::AlsoOnHost && definition.least_device_bytes() > self.rooms.iter().take(usable).sum() {
            return Ok(None);
        }
        let whole = definition.outline()?;
        if layers == Layers::AsStated {
            return Ok(self.excess(&whole).is_some_and(|excess| excess == 0).then_some(whole));
        }
        let (costs, mut overhead) = (self.costs(&whole), needs(self.model, &whole)[0].total());
        overhead = overhead.saturating_sub(costs.of(0..costs.uses.len()));
        for _ in 0..SPLIT_ATTEMPTS {
            let rooms: Vec<u64> = self.rooms.iter().map(|room| room.saturating_sub(overhead)).collect();
            let Some(split) = costs.split(&rooms, layers == Layers::AlsoOnHost) else { break };
            let candidate = whole.definition.with_split(split).outline()?;
            match self.excess(&candidate) {
                Some(0) => return Ok(Some(candidate)),
                Some(excess) => overhead += excess.max(overhead / 16),
                None => break,
            }
        }
        Ok(None)
    }

    /// The most bytes by which `compiled` exceeds the room of any GPU, or `None` if there are too few GPUs.
    fn excess(&self, compiled: &Compiled) -> Option<u64> {
        let needs = needs(self.model, compiled);
        iter::zip(&needs, self.rooms.get(..needs.len())?).map(|(need, &room)| need.total().saturating_sub(room)).max()
    }

    fn costs(&self, whole: &Compiled) -> LayerBytes {
        let (program, (limits, pools)) = (whole.definition.program(), least_sizes(self.model, whole.limits()));
        let mut caches = whole.executable.caches.iter();
        let bytes = |global: &dsc_ir::Global| match global.source {
            Source::Cache(_) => caches.next().map_or(0, |&cache: &Cache| limits.pool_bytes(pools, cache) as u64),
            _ if whole.definition.leaves_to_host(global) => 0,
            _ => global.ty.bytes() as u64,
        };
        LayerBytes { bytes: program.globals.iter().map(bytes).collect(), uses: layer_uses(&program) }
    }
}

/// The GPU memory that each range of a model's layers takes.
struct LayerBytes {
    /// The bytes of each global.
    bytes: Vec<u64>,
    uses: Vec<dsc_passes::LayerUse>,
}

impl LayerBytes {
    fn of(&self, layers: std::ops::Range<usize>) -> u64 {
        let globals: BTreeSet<&GlobalId> = self.uses[layers].iter().flat_map(|layer| &layer.globals).collect();
        globals.into_iter().map(|id| self.bytes[id.0]).sum()
    }

    /// Splits the layers by filling the GPUs from the last, each to about the same share of its room. With `uses_host`,
    /// the layers that are left go to the host.
    fn split(&self, rooms: &[u64], uses_host: bool) -> Option<Split> {
        let (layers, mut end, mut counts) = (self.uses.len() - 1, self.uses.len(), Vec::new());
        for (nth, &room) in rooms.iter().enumerate().rev() {
            let share = self.of(0..end) as f64 * room as f64 / rooms[..=nth].iter().sum::<u64>().max(1) as f64;
            let mut fitting = (0..end).filter(|&start| self.uses[start].may_start_side && self.of(start..end) <= room);
            let Some(longest) = fitting.next() else {
                // A GPU that is too small cannot be passed over, as they are taken in the driver's order.
                return rooms.split_last().and_then(|(_, fewer)| self.split(fewer, uses_host));
            };
            let start = fitting.rfind(|&start| self.of(start..end) as f64 >= share).unwrap_or(longest);
            counts.push(end.min(layers) - start);
            end = start;
        }
        counts.push(end);
        counts.reverse();
        Split::new(&counts).filter(|_| uses_host || end == 0)
    }
}

#[cfg(test)]
mod tests {
    use dsc_passes::LayerUse;

    use super::*;

    /// Splits a model of eight layers of 10 bytes and a head of 20, in which layers 5 and 6 share a cache with layer 4.
    fn split(rooms: &[u64], uses_host: bool) -> Option<String> {
        let layer = |nth| LayerUse { globals: [GlobalId(nth)].into(), may_start_side: !(5..=6).contains(&nth) };
        let costs = LayerBytes { bytes: [vec![10; 8], vec![20]].concat(), uses: (0..9).map(layer).collect() };
        costs.split(rooms, uses_host).map(String::from)
    }

    #[test]
    fn unequal_gpus_get_unequal_shares_and_the_host_only_what_is_left() {
        assert_eq!(split(&[140, 60], false).unwrap(), "0,7,1");
        assert_eq!(split(&[60, 140], false).unwrap(), "0,3,5");
        assert_eq!(split(&[200, 5], false).unwrap(), "0,8");
        assert_eq!((split(&[35, 55], false), split(&[35, 55], true).unwrap()), (None, "4,3,1".to_owned()));
        assert_eq!((split(&[20], true).unwrap(), split(&[19], true)), ("8,0".to_owned(), None));
    }
}
