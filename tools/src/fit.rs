//! Which layouts of a model fit a machine's GPUs, and how fast its bandwidths would let each decode.

use std::str::FromStr;
use std::{panic, thread};

use dsc_abi::executable::HostWeights;
use dsc_abi::{MAX_RANKS, ParallelConfig};
use dsc_driver::{Compiled, Definition, Model, Options, Target, parallel_config};
use dsc_ir::Class;
use dsc_models::Settings;
use dsc_models::manifest::{Count, ExpertPlacement};
use dsc_runtime::available_memory;
use serde::Serialize;

use crate::{Error, Result};

/// What the driver, its graphs and NCCL take of each GPU.
const RESERVED_BYTES: u64 = 1_000_000_000;
/// The memory size from which a GPU is assumed to have HBM. Smaller ones get about half its bandwidth.
const LARGE_GPU_BYTES: u64 = 40_000_000_000;

/// Some equal GPUs and their host. It parses from `8x80GB`, or from `1x24GB+512GB` to give the host's memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Machine {
    /// The number of GPUs.
    pub gpus: usize,
    /// The memory of each GPU.
    pub gpu_bytes: u64,
    /// The memory of the host. Unless it is stated, it is what is available on this machine.
    pub host_bytes: u64,
    /// The assumed bandwidths and latency, which follow from the size of a GPU.
    #[serde(skip)]
    pub rates: Rates,
}

/// Nominal figures, on which predictions rest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// The bandwidth of a GPU's memory.
    pub gpu_bytes_per_s: f64,
    /// The bandwidth of the host's memory.
    pub host_bytes_per_s: f64,
    /// The rate at which weights are paged in from disk.
    pub disk_bytes_per_s: f64,
    /// The bandwidth between GPUs, each way.
    pub link_bytes_per_s: f64,
    /// The latency of a collective: the least time that one takes.
    pub collective_seconds: f64,
}

/// One way to run a model on a [`Machine`].
#[derive(Clone, Debug, Serialize)]
pub struct Arrangement {
    /// The parallel configuration.
    pub layout: ParallelConfig,
    /// Where the routed experts are kept.
    pub experts: ExpertPlacement,
    /// Whether the GPUs are enough, the fullest needs no more than [`Machine::usable_bytes`], and the host can hold
    /// what ranks have to copy.
    pub fits: bool,
    /// Whether the checkpoint's drafter is part of it.
    pub has_drafter: bool,
    /// The memory needed on the fullest GPU.
    pub device_bytes: u64,
    /// The host memory of all ranks together: the weights that they copy, and those that stay mapped as far as memory
    /// holds them.
    pub host_bytes: u64,
    /// The mapped weights of all ranks that memory does not hold.
    pub disk_bytes: u64,
    /// The decode speed of one sequence, if a step did nothing but read its weights and run its collectives.
    pub predicted_decode_tokens_per_s: f64,
}

impl FromStr for Machine {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = |size: &str| {
            let binary = [("mib", 2), ("gib", 3), ("tib", 4)].map(|(name, power)| (name, 1024_f64.powi(power)));
            let mut units = [("mb", 1e6), ("gb", 1e9), ("tb", 1e12)].into_iter().chain(binary);
            let (number, unit) = units.find_map(|(name, unit)| Some((size.strip_suffix(name)?, unit)))?;
            Some(number.parse::<f64>().ok()? * unit).filter(|bytes| (1.0..1e18).contains(bytes)).map(|it| it as u64)
        };
        let parse = |text: &str| {
            let (gpus, sizes) = text.split_once('x')?;
            let (gpu_bytes, host_bytes) = match sizes.split_once('+') {
                Some((gpu, host)) => (bytes(gpu)?, bytes(host)?),
                None => (bytes(sizes)?, available_memory().unwrap_or(0)),
            };
            let is_large = gpu_bytes >= LARGE_GPU_BYTES;
            let rates = Rates {
                gpu_bytes_per_s: if is_large { 2e12 } else { 1e12 },
                host_bytes_per_s: 60e9,
                disk_bytes_per_s: 5e9,
                link_bytes_per_s: if is_large { 300e9 } else { 25e9 },
                collective_seconds: if is_large { 10e-6 } else { 25e-6 },
            };
            Some(Self {
                gpus: gpus.parse().ok().filter(|gpus| (1..=MAX_RANKS).contains(gpus))?,
                gpu_bytes,
                host_bytes,
                rates,
            })
        };
        parse(&text.to_lowercase().replace(' ', "")).ok_or_else(|| {
            format!(
                "write 1 to {MAX_RANKS} GPUs and their size, as in 8x80GB, and perhaps the host's, as in 1x24GB+512GB"
            )
        })
    }
}

impl Machine {
    /// The bytes that a model may use on each GPU.
    pub fn usable_bytes(&self) -> u64 {
        self.gpu_bytes - RESERVED_BYTES.min(self.gpu_bytes / 8)
    }

    /// The layouts that agree with what is `stated`: those for all GPUs, and for the largest power of two among them,
    /// as heads and widths seldom divide by another number. Settings that name a number of ranks get just so many.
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
        // The refusal names a whole layout, so what is left open takes the rest of the stated ranks.
        let rest = |other: Option<Count>| Count::try_from(stated_ranks? / other.map_or(1, Count::get)).ok();
        let tp = stated.tp.or(rest(stated.dp));
        let settings = Settings { tp, dp: stated.dp.or(rest(tp)), ..stated.clone() };
        let layout = parallel_config(&settings)?;
        Err(dsc_runtime::Error::WrongLayout { layout, what: "GPU", found: self.gpus }.into())
    }

    /// Assesses `compiled` or, if only that fits, the model with less drafting, as it would then run.
    fn assess_fitted(&self, model: &Model, compiled: &Compiled) -> Result<Arrangement> {
        let whole = self.assess(compiled);
        // Without a drafter, only some rows of logits are left to save.
        let is_hopeless =
            !whole.has_drafter && whole.device_bytes - compiled.footprint(1).arena_bytes > self.usable_bytes();
        match model.with_less_drafting(compiled.definition()).filter(|_| !whole.fits && !is_hopeless) {
            Some(less) => Ok(Some(self.assess_fitted(model, &less.outline()?)?).filter(|it| it.fits).unwrap_or(whole)),
            None => Ok(whole),
        }
    }

    fn assess(&self, compiled: &Compiled) -> Arrangement {
        let (executable, footprint, rates) = (compiled.executable(), compiled.footprint(1), self.rates);
        let (layout, decode) = (executable.layout, &executable.plans[0]);
        let HostWeights { mapped, tables, copied } = executable.host_weights(layout.ranks());
        let room = self.host_bytes.saturating_sub(copied);
        let resident = (mapped + tables).min(room);
        let paged = mapped.saturating_sub(room) as f64 / (mapped + copied).max(1) as f64;

        // A plan is for a token in every group, so a group's ranks together read one token's experts from their host.
        let on_host = decode.host_weight_traffic as f64 * layout.tp as f64;
        let seconds = (decode.weight_traffic - decode.host_weight_traffic) as f64 / rates.gpu_bytes_per_s
            + on_host * ((1.0 - paged) / rates.host_bytes_per_s + paged / rates.disk_bytes_per_s)
            + decode.collectives() as f64 * rates.collective_seconds
            + decode.exchanged_bytes(layout) as f64 / rates.link_bytes_per_s;
        Arrangement {
            layout,
            experts: compiled.definition().experts(),
            fits: footprint.total() <= self.usable_bytes() && layout.ranks() <= self.gpus && copied <= self.host_bytes,
            has_drafter: executable.drafter.is_some(),
            device_bytes: footprint.total(),
            host_bytes: copied + resident,
            disk_bytes: mapped + tables - resident,
            predicted_decode_tokens_per_s: seconds.recip(),
        }
    }
}

/// The ways to use `machine` that the settings of `model` leave open, the best first: those that fit, by their
/// speed, and then the others, by their size. Experts go to the host only if nothing fits otherwise. It needs no
/// weights.
pub fn fit(model: Model, machine: &Machine) -> Result<Vec<Arrangement>> {
    if model.target() == Target::Cpu {
        return Err(Error::FitNeedsCuda);
    }
    if let Some(compiled) = model.artifact() {
        return Ok(vec![machine.assess_fitted(&model, compiled)?]);
    }
    // A layout that is stated in part is not one yet.
    let stated = model.options().settings.clone();
    let model = model.without_ranks();
    let (definition, options) = (model.define()?, model.options());
    let has_experts = definition.whole_program().globals.iter().any(|it| matches!(it.ty.class, Class::Stack(_)));
    let layouts = machine.layouts(&stated, has_experts)?;
    let mut found = assess_all(&model, &definition, &layouts, stated.experts.unwrap_or_default(), machine)?;
    if has_experts && stated.experts.is_none() && found.iter().all(|it| !it.fits) {
        found.extend(assess_all(&model, &definition, &layouts, ExpertPlacement::Host, machine)?);
    }
    let rank = |it: &Arrangement| if it.fits { -it.predicted_decode_tokens_per_s } else { it.device_bytes as f64 };
    found.sort_by(|a, b| rank(a).total_cmp(&rank(b)));
    model.warn_of_replication(&arrange(&definition, options, found[0].layout, found[0].experts)?);
    Ok(found)
}

fn arrange(
    definition: &Definition,
    options: &Options,
    layout: ParallelConfig,
    experts: ExpertPlacement,
) -> Result<Definition> {
    let [tp, dp, ep] = [layout.tp, layout.dp, layout.ep].map(|ranks| Count::try_from(ranks).ok());
    let settings = Settings { tp, dp, ep, experts: Some(experts), ..options.settings.clone() };
    Ok(definition.clone().arranged(&Options { settings, ..options.clone() })?)
}

fn assess_all(
    model: &Model,
    definition: &Definition,
    layouts: &[ParallelConfig],
    experts: ExpertPlacement,
    machine: &Machine,
) -> Result<Vec<Arrangement>> {
    let assess = |&layout: &ParallelConfig| {
        machine.assess_fitted(model, &arrange(definition, model.options(), layout, experts)?.outline()?)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = layouts.iter().map(|layout| scope.spawn(|| assess(layout))).collect();
        threads.into_iter().map(|it| it.join().unwrap_or_else(|payload| panic::resume_unwind(payload))).collect()
    })
}
