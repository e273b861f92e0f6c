//! `dsc plan`: memory and kernels, from the configuration alone.

use dsc::{Compiled, Model, Options, Target};
use dsc_codegen::cuda;
use dsc_runtime::cuda::first_device;
use dsc_runtime::executable::{Code, CudaEstimate, Executable, Plan};
use dsc_runtime::{Footprint, available_memory};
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
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    let model = args.model.open(Options::default())?;
    let compiled = model.outline()?;
    let footprint = compiled.footprint(model.options().thread_count());
    if args.json {
        return print_json(&as_json(&compiled, &footprint));
    }
    let executable = compiled.executable();
    let parts = [summary(&model, &compiled), memory(&compiled, &footprint), steps(executable), kernels(executable)];
    print(parts.into_iter().chain(estimates(&compiled)).collect::<Vec<_>>().join("\n"))
}

fn as_json(compiled: &Compiled, footprint: &Footprint) -> Value {
    let executable = compiled.executable();
    let decode = &executable.plans[0];
    let step = |plan: &Plan| {
        json!({
            "max_rows": plan.max_rows,
            "launches": plan.launches.len(),
            "kernel_calls": calls(plan).count(),
            "weight_bytes_read": plan.weight_traffic,
            "operations": plan.operations,
        })
    };
    json!({
        "target": compiled.definition().target(),
        "weight_bytes": footprint.weight_bytes,
        "cache_bytes": footprint.cache_bytes,
        "arena_bytes": footprint.arena_bytes,
        "thread_bytes": footprint.thread_bytes,
        "total_bytes": footprint.total(),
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
    let invariant = if definition.compile_options().passes.invariant { ", invariant" } else { "" };
    let layers = counted(definition.config().architecture().layers, "layer");
    let sequences = format!("{} of {}", counted(limits.max_batch, "sequence"), counted(limits.max_context, "token"));
    let rows = [
        row!["model", format!("{}, {layers}", model.name())],
        row!["target", target(compiled)],
        row![
            "numerics",
            format!("{weights} weights, {activations} activations, {} cache{invariant}", definition.cache_formats())
        ],
        row!["limits", format!("{sequences}, prefilled in chunks of {}", compiled.prefill_chunk())],
    ];
    table(&rows, 2)
}

fn memory(compiled: &Compiled, footprint: &Footprint) -> String {
    let (rest, verdict) = match compiled.definition().target() {
        Target::Cpu => ("threads", fit_in_memory(footprint)),
        Target::Cuda(_) => ("scratch", fit_on_gpu(footprint)),
    };
    let parts = [
        ("weights", footprint.weight_bytes),
        ("caches", footprint.cache_bytes),
        ("arena", footprint.arena_bytes),
        (rest, footprint.thread_bytes),
        ("total", footprint.total()),
    ];
    table(&parts.map(|(part, bytes)| row![part, DecimalBytes(bytes)]), 1) + &verdict.unwrap_or_default()
}

fn fit_in_memory(footprint: &Footprint) -> Option<String> {
    available_memory().map(|available| {
        let verdict = if footprint.total() <= available {
            "It fits"
        } else if footprint.total() - footprint.weight_bytes <= available {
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
        let (traffic, work) = (DecimalBytes(plan.weight_traffic), format!("{:.2}", plan.operations as f64 / 1e9));
        row![counted(plan.max_rows, "token"), plan.launches.len(), calls(plan).count(), traffic, work]
    }));
    table(&rows, 1)
}

fn kernels(executable: &Executable) -> String {
    // On a GPU, kernels that share a launch share their code too.
    let code = if let Code::Cpu(code) = &executable.code { Some(&code.kernels) } else { None };
    let mut heading = row![counted(executable.kernels.len(), "kernel")];
    heading.extend(code.map(|_| "code".to_owned()));
    heading.extend(executable.plans.iter().map(|plan| format!("calls at {}", plan.max_rows)));
    let mut rows = vec![heading];
    for (index, name) in executable.kernels.iter().enumerate() {
        let mut row = row![name];
        row.extend(code.map(|kernels| DecimalBytes(kernels[index].code.len() as u64).to_string()));
        row.extend(executable.plans.iter().map(|plan| match calls(plan).filter(|&called| called == index).count() {
            0 => "-".to_owned(),
            count => count.to_string(),
        }));
        rows.push(row);
    }
    table(&rows, 1)
}

/// For decode and for a whole chunk, on the target's oldest chip.
fn estimates(compiled: &Compiled) -> Option<String> {
    let executable = compiled.executable();
    let (Target::Cuda(chips), Code::Cuda(code)) = (compiled.definition().target(), &executable.code) else {
        return None;
    };
    let (chip, nominal) = (chips.numbers()[0], cuda::target());
    let line =
        |&CudaEstimate { plan, kernel, blocks, registers, shared_bytes, bytes, multiply_adds }: &CudaEstimate| {
            let (reading, computing) =
                (bytes as f64 / nominal.bytes_per_second, multiply_adds as f64 / nominal.multiply_adds_per_second);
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
    let shown = code.estimates.iter().filter(|estimate| [0, executable.plans.len() - 1].contains(&estimate.plan));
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
