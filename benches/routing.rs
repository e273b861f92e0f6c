//! Replays a model's real routing against caches of experts of several sizes.
//!
//! Usage: `cargo bench --bench routing -- MODEL TEXT...`. The texts follow each other, as a day's requests would, and
//! each token counts as a step of decode. The cache starts cold.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::ops::ControlFlow;
use std::{env, fs};

use dsc::settings::{Device, ExpertBudget};
use dsc::{Options, Settings};
use dsc_abi::executable::Transfer;
use dsc_driver::{Model, load};
use dsc_runtime::{Directory, LayerShape, Segment};

/// The most experts that a GPU's cache starts to fetch in one step. Here they always arrive by the next step.
const MOVES_PER_STEP: usize = 8;

/// A text's routing: `trace[token][layer]` lists the experts that the router chose.
type Trace = Vec<Vec<Vec<usize>>>;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [model, files @ ..] = &arguments[..] else { return Err("name a model and some text files".into()) };
    let (shapes, traces) = record(model, files)?;
    let all: usize = shapes.iter().map(|layer| layer.experts).sum();
    println!("cached  hits in each text  experts moved a token  best fixed set  best possible");
    for eighths in [1, 2, 4, 6] {
        let (slots, whole) = (all * eighths / 8, traces.concat());
        let mut directory = Directory::new(&shapes, slots as u64);
        directory.fill();
        let hits: Vec<String> =
            traces.iter().map(|trace| format!("{:.1}%", 100.0 * replay(&mut directory, trace))).collect();
        let moved = directory.statistics().moved_bytes as f64 / whole.len() as f64;
        let [fixed, best] = [best_fixed, best_possible]
            .map(|hits| 100.0 * hits(&uses(&whole), slots) as f64 / uses(&whole).len() as f64);
        println!("{eighths}/8  {}  {moved:.2}  {fixed:.1}%  {best:.1}%", hits.join(" "));
    }
    Ok(())
}

/// Runs the model on each file. Returns its layers, with experts of one byte each, and the trace of each file.
fn record(name: &str, files: &[String]) -> Result<(Vec<LayerShape>, Vec<Trace>), Box<dyn Error>> {
    // A step reports its routers' choices only if experts may be on disk.
    let resident_experts = Some(ExpertBudget::Millionths(1_000_000));
    let settings = Settings { device: Some(Device::Cpu), resident_experts, ..Settings::default() };
    let model = Model::open(name, Options { settings, all_logits: true, no_prefix_cache: true, ..Options::default() })?;
    let load::Loaded { instance: load::Instance { mut session, compiled, .. }, text, .. } = load::load(&model)?;
    let (executable, chunk) = (compiled.executable(), compiled.prefill_chunk());
    let plan = executable.plan_for(chunk);
    let loads = executable.plans[plan].transfers.iter().filter_map(|(after, transfer)| match transfer {
        Transfer::Load(routing) => Some((*after, routing)),
        _ => None,
    });
    let loads = BTreeMap::from_iter(loads);

    let mut traces = Vec::new();
    for file in files {
        let (ids, sequence) = (text.tokenizer(name)?.encode_raw(&fs::read_to_string(file)?)?, session.open()?);
        let mut trace = vec![Vec::new(); ids.len()];
        for (tokens, own) in ids.chunks(chunk).zip(trace.chunks_mut(chunk)) {
            session.step_observed(
                plan,
                &[Segment { sequence, tokens, outputs: tokens.len() }],
                &mut |launch, memory| {
                    if let Some(choices) = loads.get(&launch).map(|routing| routing.choices) {
                        for (layers, row) in
                            own.iter_mut().zip(memory.arena()[choices.buffer..].chunks(choices.row_bytes))
                        {
                            layers.push(row.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id) as usize).collect());
                        }
                    }
                    ControlFlow::Continue(())
                },
            )?;
        }
        session.close(sequence);
        println!("{file}: {} tokens", ids.len());
        traces.push(trace);
    }
    let shapes =
        loads.values().map(|routing| LayerShape { experts: executable.stacks[routing.stacks[0]].len(), bytes: 1 });
    Ok((shapes.collect(), traces))
}

/// Replays `trace`, and returns the cache's hit rate.
fn replay(directory: &mut Directory, trace: &Trace) -> f64 {
    let before = directory.statistics();
    for layers in trace {
        let arriving: Vec<_> = std::iter::from_fn(|| directory.promote()).take(MOVES_PER_STEP).collect();
        layers.iter().enumerate().for_each(|(layer, chosen)| directory.record(layer, chosen.iter().copied()));
        arriving.into_iter().for_each(|arrival| directory.arrive(arrival));
    }
    let after = directory.statistics();
    (after.hits - before.hits) as f64 / (after.choices - before.choices) as f64
}

/// Every choice in order, as its layer and its expert.
fn uses(trace: &Trace) -> Vec<(usize, usize)> {
    let layers = trace.iter().flat_map(|layers| layers.iter().enumerate());
    layers.flat_map(|(layer, chosen)| chosen.iter().map(move |&expert| (layer, expert))).collect()
}

/// The hits of the best set of experts that never changes, chosen with hindsight.
fn best_fixed(uses: &[(usize, usize)], slots: usize) -> usize {
    let mut counts = BTreeMap::<_, usize>::new();
    uses.iter().for_each(|expert| *counts.entry(expert).or_default() += 1);
    let mut counts = Vec::from_iter(counts.into_values());
    counts.sort_unstable();
    counts.iter().rev().take(slots).sum()
}

/// The hits of Belady's rule, which knows the future and may keep any expert that has just been chosen.
fn best_possible(uses: &[(usize, usize)], slots: usize) -> usize {
    let (mut later, mut next_uses) = (BTreeMap::new(), vec![None; uses.len()]);
    (0..uses.len()).rev().for_each(|now| next_uses[now] = later.insert(uses[now], now));
    // The cache holds each expert as the time of its next use.
    let (mut cache, mut hits) = (BTreeSet::new(), 0);
    for (now, next) in next_uses.into_iter().enumerate() {
        hits += usize::from(cache.remove(&now));
        cache.extend(next);
        if cache.len() > slots {
            cache.pop_last();
        }
    }
    hits
}
