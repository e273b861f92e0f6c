//! `dsc count`: what each CUDA kernel reads and computes, as the simulator counts it.

use dsc_tools::count::{KernelCounts, LaunchCounts, Report, Request, StepCounts, count};
use indicatif::DecimalBytes;

use super::Outcome;
use super::flags::{ModelFlags, without_drafting};
use super::output::{counted, print, print_json, row, table};

/// A decode kernel that reads more than this should fill the chip.
const LARGE_BYTES: f64 = 4e6;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Count steps that follow N cached tokens [default: 2048, or what the context has room for]
    #[arg(long, value_name = "N")]
    depth: Option<u32>,
    /// Run every thread block, which is slow at real widths, and estimate nothing
    #[arg(long)]
    all_blocks: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    let request = Request { depth: args.depth.map(|depth| depth as usize), all_blocks: args.all_blocks };
    let report = count(&args.model.open(without_drafting())?, request)?;
    if args.json {
        return print_json(&serde_json::json!(report));
    }
    let launches = [launches("decode", &report.decode), launches("prefill", &report.prefill)].join("\n");
    print([summary(&report), decode(&report), prefill(&report), launches].join("\n"))
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn times(done: f64, needed: f64) -> String {
    format!("{:.2}x", done / needed)
}

/// The kernels that have a hero operation: a matmul, an attention or a selection.
fn with_heroes(kernels: &[KernelCounts]) -> impl Iterator<Item = &KernelCounts> {
    kernels.iter().filter(|kernel| kernel.needed_bytes > 0.0)
}

fn summary(Report { device, multiprocessors, decode, prefill }: &Report) -> String {
    let all = |bytes: fn(&KernelCounts) -> f64| {
        with_heroes(&decode.kernels).map(|it| it.calls as f64 * bytes(it)).sum::<f64>()
    };
    let worst = |figure: fn(&KernelCounts) -> f64| with_heroes(&decode.kernels).map(figure).fold(0.0, f64::max);
    let over_needed =
        |whole: f64, worst: f64| format!("{:.3}, worst kernel {worst:.2}", whole / all(|it| it.needed_bytes));
    let large = decode.kernels.iter().filter(|kernel| kernel.requested_bytes > LARGE_BYTES);
    let mut launches = decode.layer_launches.clone();
    launches.sort_unstable();
    let launches =
        launches.chunk_by(|a, b| a == b).map(|same| format!("{} in {}", same[0], counted(same.len(), "layer")));
    let ways = decode.kernels.iter().chain(&prefill.kernels).map(|kernel| kernel.main_loop_ways).max().unwrap_or(0);
    let rows = [
        row!["device", device],
        row![
            "decode: distinct / needed bytes",
            over_needed(all(|it| it.distinct_bytes), worst(|it| it.distinct_bytes / it.needed_bytes))
        ],
        row![
            "decode: requested / needed bytes",
            over_needed(all(|it| it.requested_bytes), worst(|it| it.requested_bytes / it.needed_bytes))
        ],
        row![
            "decode: other / needed bytes",
            over_needed(all(|it| it.other_bytes), worst(|it| it.other_bytes / it.needed_bytes))
        ],
        row![
            "decode: sector efficiency",
            format!(
                "{}, worst kernel {}",
                percent(all(|it| it.requested_bytes) / all(|it| it.fetched_bytes)),
                percent(1.0 / worst(|it| it.fetched_bytes / it.requested_bytes))
            )
        ],
        row![
            "decode: fewest blocks for over 4 MB",
            large.map(|kernel| kernel.blocks).min().map_or("-".to_owned(), |it| it.to_string())
        ],
        row!["decode: launches after the first layer", launches.collect::<Vec<_>>().join(", ")],
        row![format!("decode: mean share of {multiprocessors} SMs filled"), percent(decode.sm_share())],
        row![
            "prefill: executed / needed multiply-adds",
            format!("{:.3}", prefill.executed_multiply_adds / prefill.needed_multiply_adds)
        ],
        row!["prefill: requested / needed bytes", format!("{:.3}", prefill.requested_bytes / prefill.needed_bytes)],
        row![format!("prefill: mean share of {multiprocessors} SMs filled"), percent(prefill.sm_share())],
        row!["prefill: multiply-adds on tensor cores", percent(prefill.tensor_share())],
        row!["worst bank conflict in a main loop", format!("{ways}-way")],
    ];
    table(&rows, 2)
}

fn decode(Report { decode, .. }: &Report) -> String {
    let title = format!("decode after {}", counted(decode.depth, "token"));
    let heading = row![title, "calls", "blocks", "needed", "distinct", "requested", "sectors", "other", "conflict"];
    let line = |kernel: &KernelCounts| {
        let ratio = |bytes: f64| times(bytes, kernel.needed_bytes);
        row![
            kernel.kernel,
            kernel.calls,
            kernel.blocks,
            DecimalBytes(kernel.needed_bytes as u64),
            ratio(kernel.distinct_bytes),
            ratio(kernel.requested_bytes),
            percent(kernel.requested_bytes / kernel.fetched_bytes),
            DecimalBytes(kernel.other_bytes as u64),
            kernel.main_loop_ways,
        ]
    };
    table(&[heading].into_iter().chain(with_heroes(&decode.kernels).map(line)).collect::<Vec<_>>(), 1)
}

fn prefill(Report { prefill, .. }: &Report) -> String {
    let title = format!("prefill of {} after {}", counted(prefill.tokens, "token"), prefill.depth);
    let heading = row![
        title,
        "calls",
        "blocks",
        "counted",
        "GFLOP",
        "executed",
        "needed",
        "requested",
        "tensor cores",
        "conflict"
    ];
    let line = |kernel: &KernelCounts| {
        let work = format!("{:.2}", 2.0 * kernel.needed_multiply_adds / 1e9);
        row![
            kernel.kernel,
            kernel.calls,
            kernel.blocks,
            kernel.counted_blocks,
            work,
            times(kernel.executed_multiply_adds(), kernel.needed_multiply_adds),
            DecimalBytes(kernel.needed_bytes as u64),
            times(kernel.requested_bytes, kernel.needed_bytes),
            percent(kernel.tensor_share()),
            kernel.main_loop_ways
        ]
    };
    table(&[heading].into_iter().chain(with_heroes(&prefill.kernels).map(line)).collect::<Vec<_>>(), 1)
}

fn launches(name: &str, step: &StepCounts) -> String {
    let heading = row![format!("launches of {name}"), "calls", "blocks", "working", "SMs filled"];
    let line = |launch: &LaunchCounts| {
        row![launch.kernels.join(" + "), launch.calls, launch.blocks, launch.working_blocks, percent(launch.sm_share)]
    };
    table(&[heading].into_iter().chain(step.launches.iter().map(line)).collect::<Vec<_>>(), 1)
}
