//! `dsc plan`: memory and kernels, from the configuration alone.

use std::collections::BTreeMap;

use dsc::{Options, Target};
use dsc_abi::executable::{Code, CudaEstimate, Executable, Plan};
use dsc_abi::{Entry, NativeDrafter};
use dsc_codegen::cuda;
use dsc_driver::compile::debug_info;
use dsc_driver::placement::{host_working_bytes, process_bytes};
use dsc_driver::{Compiled, Definition, Model};
use dsc_runtime::cuda::first_device;
use dsc_runtime::{Footprint, available_memory};
use dsc_tools::figures::{Figures, Step};
use dsc_tools::fit::Machine;
use indicatif::DecimalBytes;
use serde_json::{Value, json};

use super::Outcome;
use super::compile::target;
use super::flags::ModelFlags;
use super::output::{counted, print, print_json, row, table};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Find the layouts that fit a machine: GPUs as in 8x80GB, with the host's memory as in 1x24GB+512GB, or cpu+64GB
    #[arg(long, value_name = "MACHINE")]
    fit: Option<Machine>,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    if let Some(machine) = args.fit {
        return super::fit::main(args.model, &machine, args.json);
    }
    let model = args.model.open(Options::default())?;
    let compiled = model.outline()?;
    let footprint = compiled.footprint(model.options().thread_count());
    let optional = PartBytes::of(&model, &compiled)?;
    let executable = compiled.executable();
    let planned = debug_info(executable)?.planned;
    let of_plan = |plan| Figures::of_kernels(&planned, plan, &Step::of_plan(executable, plan), executable.layout.dp);
    let figures = Vec::from_iter(planned.plans.iter().map(of_plan));
    if args.json {
        let mut report = as_json(&compiled, &footprint, optional);
        for (nth, (plan, figures)) in planned.plans.iter().zip(&figures).enumerate() {
            (report["plans"][nth]["depth"], report["plans"][nth]["kernels"]) = (json!(plan.depth), json!(figures));
        }
        return print_json(&report);
    }
    let parts = [
        summary(&model, &compiled),
        memory(&model, &compiled, &footprint, optional),
        steps(executable),
        kernels(executable, &figures),
    ];
    print(parts.into_iter().chain(estimates(&compiled, &figures)).collect::<Vec<_>>().join("\n"))
}

/// The memory of the parts that a model can run without.
#[derive(Clone, Copy)]
struct PartBytes {
    /// The part of the model's own total that is for the checkpoint's drafter.
    drafter: u64,
    /// The part of the model's own total that is for the vision tower.
    tower: u64,
    draft_model: u64,
}

impl PartBytes {
    fn of(model: &Model, compiled: &Compiled) -> dsc::Result<Self> {
        let total = |compiled: &Compiled| compiled.footprint(model.options().thread_count()).total();
        let (definition, whole) = (compiled.definition(), total(compiled));
        let saved = |less: Option<Definition>| {
            less.map_or(Ok(0), |less| {
                less.outline().map(|less| whole.saturating_sub(total(&less.with_limits_of(compiled))))
            })
        };
        let draft_model = model.draft_model()?.map(|draft| draft.outline()).transpose()?;
        Ok(Self {
            drafter: saved(definition.drafter().map(|_| definition.without_drafter()))?,
            tower: saved(definition.tower().map(|_| definition.without_tower()))?,
            draft_model: draft_model.as_ref().map_or(0, total),
        })
    }
}

fn as_json(compiled: &Compiled, footprint: &Footprint, optional: PartBytes) -> Value {
    let executable = compiled.executable();
    let decode = &executable.plans[0];
    let step = |plan: &Plan| {
        json!({
            "entry": plan.entry.name(),
            "max_rows": plan.max_rows,
            "launches": plan.launches.len(),
            "kernel_calls": calls(plan).count(),
            "weight_bytes_read": plan.weight_traffic,
            "operations": plan.operations,
        })
    };
    json!({
        "target": compiled.target(),
        "weight_bytes": footprint.weight_bytes,
        "cache_bytes": footprint.cache_bytes,
        "arena_bytes": footprint.arena_bytes,
        "thread_bytes": footprint.thread_bytes,
        "total_bytes": footprint.total(),
        "process_bytes": process_bytes(compiled, footprint),
        "private_bytes": (compiled.target() == Target::Cpu).then(|| private_bytes(compiled, footprint)),
        "drafter": executable.drafter.map(NativeDrafter::name),
        "drafter_bytes": optional.drafter,
        "vision": executable.vision.is_some(),
        "vision_bytes": optional.tower,
        "draft_model_bytes": optional.draft_model,
        "host_weight_bytes": footprint.host_weight_bytes,
        "replicated_bytes": compiled.definition().undivided().iter().map(|(_, bytes)| bytes).sum::<u64>(),
        "layout": executable.layout,
        "experts": compiled.definition().experts(),
        "split": compiled.definition().split(),
        "decode_collectives": decode.collectives(),
        "exchanged_bytes_per_token": decode.exchanged_bytes(executable.layout),
        "kernels": executable.kernels.len(),
        "decode_launches": decode.launches.len(),
        "decode_kernel_calls": calls(decode).count(),
        "decode_bytes_per_token": decode.weight_traffic,
        "max_context": compiled.limits().max_context,
        "max_batch": compiled.limits().max_batch,
        "prefill_chunk": compiled.prefill_chunk(),
        "plans": executable.plans.iter().map(step).collect::<Vec<_>>(),
    })
}

fn summary(model: &Model, compiled: &Compiled) -> String {
    let definition = compiled.definition();
    let (limits, weights, activations) =
        (compiled.limits(), definition.weight_format(), definition.activation_formats());
    let invariant = if definition.compile_options().passes.invariant { "" } else { ", not invariant" };
    let layers = counted(definition.layer_count(), "layer");
    let layers = if definition.is_block() { "a block".to_owned() } else { layers };
    let sequences = format!("{} of {}", counted(limits.max_batch, "sequence"), counted(limits.max_context, "token"));
    let mut rows = vec![
        row!["model", format!("{}, {layers}", model.name())],
        row!["target", target(compiled)],
        row![
            "numerics",
            format!("{weights} weights, {activations} activations, {} cache{invariant}", definition.cache_formats())
        ],
        row!["limits", format!("{sequences}, prefilled in chunks of {}", compiled.prefill_chunk())],
    ];
    rows.extend(definition.drafter().map(|drafter| row!["drafter", drafter.name()]));
    rows.extend(definition.split().map(|split| row!["split", format!("{split}; memory below is the first GPU's")]));
    let (layout, decode) = (definition.layout(), &compiled.executable().plans[0]);
    if layout.ranks() > 1 {
        let (bytes, collectives) = (decode.exchanged_bytes(layout) as u64, counted(decode.collectives(), "collective"));
        rows.push(row!["ranks", format!("{layout}; limits are for each group, and all below for the fullest rank")]);
        rows.push(row!["exchanges", format!("{} a token from each rank, in {collectives}", DecimalBytes(bytes))]);
    }
    for (name, bytes) in by_kind(definition.undivided()) {
        rows.push(row!["replicated", format!("{name}, {}", DecimalBytes(bytes))]);
    }
    table(&rows, 2)
}

/// Sums the bytes of weights whose names differ only in their numbers.
fn by_kind(weights: Vec<(String, u64)>) -> BTreeMap<String, u64> {
    let mut kinds = BTreeMap::new();
    for (name, bytes) in weights {
        let parts = name.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part });
        *kinds.entry(parts.collect::<Vec<_>>().join(".")).or_default() += bytes;
    }
    kinds
}

fn memory(model: &Model, compiled: &Compiled, footprint: &Footprint, optional: PartBytes) -> String {
    let together =
        Footprint { weight_bytes: footprint.weight_bytes.saturating_add(optional.draft_model), ..*footprint };
    let (rest, verdict) = match compiled.target() {
        Target::Cpu => ("threads", fit_in_memory(together.weight_bytes, private_bytes(compiled, footprint))),
        _ => ("scratch", fit_on_gpu(&together)),
    };
    let parts = [
        ("weights", footprint.weight_bytes),
        ("caches", footprint.cache_bytes),
        ("arena", footprint.arena_bytes),
        (rest, footprint.thread_bytes),
        ("total", footprint.total()),
    ];
    let others = [
        ("of which the drafter", optional.drafter),
        ("of which the vision tower", optional.tower),
        ("on the host", footprint.host_weight_bytes + footprint.host_cache_bytes),
        ("the draft model", optional.draft_model),
        ("the process itself", process_bytes(compiled, footprint)),
        (
            "at most beyond mapped files",
            if compiled.target() == Target::Cpu { private_bytes(compiled, footprint) } else { 0 },
        ),
    ];
    let all = parts.into_iter().chain(others.into_iter().filter(|&(_, bytes)| bytes > 0));
    let rows: Vec<_> = all.map(|(part, bytes)| row![part, DecimalBytes(bytes)]).collect();
    let is_optional = compiled.definition().drafter().is_some() && model.may_drop_drafter();
    let remark = if is_optional { "Where memory is short, the drafter is left out.\n" } else { "" };
    table(&rows, 1) + &verdict.unwrap_or_default() + remark
}

/// The most memory that a run on the CPU takes besides its mapped files.
fn private_bytes(compiled: &Compiled, footprint: &Footprint) -> u64 {
    host_working_bytes(compiled, footprint).saturating_add(process_bytes(compiled, footprint))
}

fn fit_in_memory(weight_bytes: u64, private_bytes: u64) -> Option<String> {
    available_memory().map(|available| {
        let verdict = if weight_bytes.saturating_add(private_bytes) <= available {
            "It fits"
        } else if private_bytes <= available {
            "It will be slow, as its weights do not fit"
        } else {
            "It cannot run, as its caches and arena do not fit"
        };
        format!("{verdict} in the {} available here.\n", DecimalBytes(available))
    })
}

fn fit_on_gpu(footprint: &Footprint) -> Option<String> {
    let gpu = first_device().ok()?;
    let verdict = if footprint.total() <= gpu.free_bytes { "It fits" } else { "It does not fit" };
    Some(format!("{verdict} in the {} that are free on {}.\n", DecimalBytes(gpu.free_bytes), gpu.name))
}

fn steps(executable: &Executable) -> String {
    let mut rows = vec![row!["step of up to", "launches", "kernel calls", "weights read", "GFLOP"]];
    rows.extend(executable.plans.iter().map(|plan| {
        // A tower's attention does not depend on a context, and is most of its work.
        let (unit, operations) = match plan.entry {
            Entry::Vision => (format!("{} patches", plan.max_rows), plan.operations_on(plan.max_rows)),
            _ => (counted(plan.max_rows, "token"), plan.operations as f64),
        };
        let (traffic, work) = (DecimalBytes(plan.weight_traffic), format!("{:.2}", operations / 1e9));
        row![unit + plan.entry.qualifier(), plan.launches.len(), calls(plan).count(), traffic, work]
    }));
    table(&rows, 1)
}

/// The figures of each kernel in a step, for each plan.
type PlanFigures<'a> = [BTreeMap<&'a str, Figures>];

fn kernels(executable: &Executable, figures: &PlanFigures) -> String {
    let mut names = Vec::new();
    executable.kernels.iter().for_each(|name| names.extend((!names.contains(&name)).then_some(name)));
    let mut heading = row![counted(names.len(), "kernel")];
    heading.extend(executable.plans.iter().map(|plan| match plan.entry {
        Entry::Main => format!("calls at {}", plan.max_rows),
        entry => format!("{entry} at {}", plan.max_rows),
    }));
    let mut rows = vec![heading];
    for name in names {
        let calls = figures.iter().map(|plan| plan.get(&**name).map_or("-".to_owned(), |it| it.calls.to_string()));
        rows.push([name.clone()].into_iter().chain(calls).collect());
    }
    table(&rows, 1)
}

/// A table of each CUDA kernel's estimated cost in decode and in a whole prefill chunk, on the target's oldest chip.
fn estimates(compiled: &Compiled, figures: &PlanFigures) -> Option<String> {
    let executable = compiled.executable();
    let (Target::Cuda(chips), Code::Cuda(code)) = (compiled.target(), &executable.code) else {
        return None;
    };
    let (chip, nominal) = (chips.numbers()[0], cuda::target(&chips.numbers()));
    let line = |&CudaEstimate { plan, kernel, blocks, registers, shared_bytes }: &CudaEstimate| {
        let all = figures.get(plan)?.get(&**executable.kernels.get(kernel)?)?;
        let Figures { bytes, operations, .. } = all.over(all.calls);
        let (reading, computing) =
            (bytes / nominal.bytes_per_second, operations / 2.0 / nominal.multiply_adds_per_second);
        let bound = match 1e6 * reading.max(computing) {
            0.0 => "-".to_owned(),
            time => format!("{time:.1} us {}", if reading >= computing { "reading" } else { "computing" }),
        };
        let (tokens, resident) =
            (executable.plans.get(plan)?.max_rows, cuda::resident_blocks(chip, registers, shared_bytes));
        Some(row![
            executable.kernels.get(kernel)?,
            tokens,
            blocks,
            registers,
            DecimalBytes(shared_bytes.into()),
            resident,
            bound
        ])
    };
    let shown = code
        .estimates
        .iter()
        .filter(|estimate| [0, executable.plan_for(executable.limits.max_rows)].contains(&estimate.plan));
    let heading = row!["estimates, not measured", "tokens", "blocks", "registers", "shared", "occupancy", "roofline"];
    Some(format!(
        "{}Occupancy is blocks on a multiprocessor of sm_{chip}. The roofline is for {} TB/s and {} TFLOP/s.\n",
        table(&[heading].into_iter().chain(shown.filter_map(line)).collect::<Vec<_>>(), 1),
        nominal.bytes_per_second / 1e12,
        2.0 * nominal.multiply_adds_per_second / 1e12
    ))
}

/// The kernel of each call in `plan`.
fn calls(plan: &Plan) -> impl Iterator<Item = usize> {
    plan.launches.iter().flatten().map(|call| call.kernel)
}
