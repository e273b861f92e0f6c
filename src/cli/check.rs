//! `dsc check`: every kernel beside the interpreter, or how the error grows from layer to layer.

use std::ops::Range;

use dsc::{Options, Target, Workload};
use dsc_driver::load::{self, Instance};
use dsc_models::manifest::Count;
use dsc_tools::check::{self, CheckError, Conclusion, Coverage, KernelReport, LayerReport, Repeated, Stage, Trial};
use dsc_tools::ensure_single_rank;
use dsc_tools::simulator::start_sampled;
use serde_json::{Value, json};

use super::Outcome;
use super::flags::ModelFlags;
use super::output::{counted, print, print_json, row, status, table};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Cached tokens that the checked steps start from [default: enough to wrap every window and cross a page]
    #[arg(long, value_name = "N", conflicts_with = "accumulated")]
    depth: Option<u32>,
    /// On the CUDA simulator: run only three thread blocks of each kernel, on inputs that the CPU computes
    #[arg(long, conflicts_with = "accumulated")]
    sample: bool,
    /// Look for races instead: repeat each plan's steps so many times, and compare their logits bit for bit
    #[arg(long, value_name = "N", conflicts_with_all = ["accumulated", "sample"])]
    repeat: Option<Count>,
    /// Show how the error grows from layer to layer against an f64 interpreter, and whether a kernel is to blame
    #[arg(long)]
    accumulated: bool,
    /// With --accumulated: the layers from A up to but not including B; either may be left out [default: all]
    #[arg(long, value_name = "A..B", requires = "accumulated", allow_hyphen_values = true, value_parser = parse_layers)]
    layers: Option<Layers>,
    /// With --accumulated: the length of the random prompt
    #[arg(long, value_name = "N", requires = "accumulated", default_value = "128")]
    tokens: Count,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Clone, Copy, Default)]
struct Layers {
    start: Option<usize>,
    end: Option<usize>,
}

pub(super) fn main(args: Args) -> Outcome {
    match args.repeat {
        Some(repeats) => repeated(repeats.get(), args),
        None if args.accumulated => accumulated(args),
        None => each_kernel(args),
    }
}

fn repeated(repeats: usize, args: Args) -> Outcome {
    let depth = args.depth.map(|depth| depth as usize);
    let model = args.model.open_to_run(options(depth.map(check::context_for)))?;
    model.ensure_whole()?;
    let mut instance = load::start(&model)?;
    let mut show = |Repeated { plan_rows, depth, .. }: &Repeated| {
        status(format_args!("{plan_rows:>5} rows  the same bits at depth {depth}"));
    };
    let reports = check::repeat(repeats, depth, &mut instance.session, &mut show)?;
    if args.json {
        return print_report(&instance, json!({"passed": true, "steps": reports}));
    }
    print(format_args!("passed: {} gave the same bits\n", counted(repeats * reports.len(), "repeated step")))
}

fn each_kernel(args: Args) -> Outcome {
    let depth = args.depth.map(|depth| depth as usize);
    let model = args.model.open_to_run(options(depth.map(check::context_for)))?;
    let (mut instance, mut spot_checker) = match args.sample {
        true => start_sampled(&model).map(|(instance, spot_checker)| (instance, Some(spot_checker)))?,
        false => (load::start(&model)?, None),
    };
    let reports = check::check_with(spot_checker.as_mut(), depth, &mut instance.session, &mut show_kernel)?;
    if args.json {
        let device = spot_checker.map(|spot_checker| spot_checker.device_name().to_owned());
        return print_report(&instance, json!({"passed": true, "kernels": reports, "device": device}));
    }
    let what = if args.sample { "sampled blocks of kernels" } else { "kernels" };
    print(format_args!("passed: {} of {what} with the interpreter\n", counted(reports.len(), "comparison")))
}

fn accumulated(args: Args) -> Outcome {
    let (tokens, Layers { start, end }) = (args.tokens.get(), args.layers.unwrap_or_default());
    let model = args.model.open_to_run(Options { all_logits: true, ..options(Some(tokens)) })?;
    ensure_single_rank(&model, "--accumulated")?;
    model.ensure_whole()?;
    let count = model.layer_count()?;
    let layers = start.unwrap_or(0)..end.unwrap_or(count);
    check::ensure_layers(&layers, count)?;

    let mut instance = load::start(&model)?;
    let trial = Trial { layers, tokens, chunk: instance.compiled.prefill_chunk() };
    let growth = check::accumulated(&trial, &mut instance.session, &mut show_stage)?;
    let wrong = if let Conclusion::WrongKernel { kernel, .. } = &growth.conclusion { Some(kernel) } else { None };
    if args.json {
        let report = json!({
            "passed": wrong.is_none(),
            "tokens": tokens,
            "prefill_chunk": growth.chunk,
            "layers": growth.layers,
            "conclusion": growth.conclusion,
            "explanation": growth.explanation(),
        });
        print_report(&instance, report)?;
    } else {
        let heading = row!["error in", "kernels", "median token", "worst token", "its position"];
        let rows: Vec<_> = [heading].into_iter().chain(growth.layers.iter().map(layer_row)).collect();
        print(format_args!(
            "{} in steps of {}, against f64 with no rounding\n",
            counted(tokens, "token"),
            growth.chunk
        ))?;
        print(format_args!("{}conclusion: {}\n", table(&rows, 2), growth.explanation()))?;
    }
    wrong.map_or(Ok(()), |kernel| Err(CheckError::Differs(kernel.clone()).into()))
}

/// The model options for checking one sequence of so many tokens, if that is known.
fn options(tokens: Option<usize>) -> Options {
    let workload = tokens.map_or(Workload::Interactive, |tokens| Workload::Fixed { sequences: 1, tokens });
    Options { overlap_random_weights: true, workload, ..Options::default() }
}

fn print_report(Instance { compiled, session, .. }: &Instance, mut report: Value) -> Outcome {
    report["isa"] = (compiled.target() == Target::Cpu).then(|| session.options().isa.to_string()).into();
    if report["device"].is_null() {
        report["device"] = session.device_name().into();
    }
    print_json(&report)
}

fn layer_row(LayerReport { layer, median_error, largest_error, worst_token, kernels }: &LayerReport) -> Vec<String> {
    let wrong: Vec<&str> = kernels.iter().filter(|report| report.is_wrong()).map(|report| &*report.kernel).collect();
    let verdict =
        if wrong.is_empty() { format!("{} right", kernels.len()) } else { format!("wrong: {}", wrong.join(", ")) };
    row![layer, verdict, format!("{median_error:.1e}"), format!("{largest_error:.1e}"), worst_token]
}

fn show_kernel(KernelReport { kernel, plan_rows, error, tolerance, sample, .. }: &KernelReport) {
    let part = sample.map(|Coverage { compared, numbers }| format!(" ({compared} of {numbers} numbers)"));
    let part = part.unwrap_or_default();
    status(format_args!("{plan_rows:>5} rows  error {error:<22} tolerance {tolerance:<22} {kernel}{part}"));
}

fn show_stage(stage: Stage, tokens: Range<usize>) {
    status(format_args!("compared {stage} for tokens {tokens:?}"));
}

fn parse_layers(text: &str) -> Result<Layers, String> {
    let (start, end) = text.split_once("..").ok_or("write A..B, as in 4..8, or 4..5 for layer 4 alone")?;
    let bound = |text: &str| {
        (!text.is_empty())
            .then(|| text.parse().map_err(|_| format!("`{text}` is not the number of a layer")))
            .transpose()
    };
    Ok(Layers { start: bound(start)?, end: bound(end)? })
}
