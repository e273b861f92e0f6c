//! `dsc bench --kernel` and `--block`: the time of each kernel alone, beside its roofline.

use dsc::{Options, Target, Workload};
use dsc_driver::{Model, is_simulator};
use dsc_tools::machine::Roofline;
use dsc_tools::tune::describe;
use dsc_tools::workbench::{Choice, Rig, Shape, Subject, Timing};
use indicatif::DecimalBytes;
use serde_json::json;

use super::Outcome;
use super::bench::NO_SPEED;
use super::output::{counted, print, print_json, row, table};

/// The options of a model that is to take steps of these `shapes`. Its kernels are otherwise those that `dsc plan`
/// lists.
pub(super) fn options_for(shapes: &[Shape]) -> Options {
    let most = |size: fn(&Shape) -> usize| shapes.iter().map(size).max().unwrap_or(1);
    let (sequences, tokens) = (most(|shape| shape.batch), most(|shape| shape.depth + shape.tokens));
    Options { workload: Workload::Fixed { sequences, tokens }, ..Options::default() }
}

pub(super) fn duration(seconds: f64) -> String {
    if seconds < 1e-3 { format!("{:.1} us", 1e6 * seconds) } else { format!("{:.2} ms", 1e3 * seconds) }
}

pub(super) fn main(model: &Model, choice: &Choice, shapes: &[Shape], as_json: bool) -> Outcome {
    let (subject, threads) = (Subject::find(model, choice)?.remove(0), model.options().thread_count());
    let rig = Rig::new(model, &subject)?;
    let (timings, device) = (rig.time_each(shapes)?, rig.device_name().unwrap_or_else(|| model.target().to_string()));
    // The rig's threads have to be gone before the machine is measured.
    drop(rig);
    let (limits, note) = (Roofline::of(model.target(), threads), is_simulator(&device).then_some(NO_SPEED));
    let roof = |timing: &Timing| limits.map(|it| it.bound(&timing.figures));
    let share = |timing: &Timing| roof(timing).zip(timing.samples).map(|((least, _), samples)| least / samples.median);
    if as_json {
        let kernel = |shape: &Shape, timing: &Timing| {
            json!({
                "kernel": timing.kernel,
                "tokens": shape.tokens,
                "depth": shape.depth,
                "batch": shape.batch,
                "calls": timing.figures.calls,
                "bytes": timing.figures.bytes,
                "activation_bytes": timing.figures.activation_bytes,
                "operations": timing.figures.operations,
                "seconds": timing.samples.map(|it| it.median),
                "spread": timing.samples.map(|it| it.spread),
                "least_seconds": roof(timing).map(|it| it.0),
                "limit": roof(timing).map(|it| it.1),
                "share_of_limit": share(timing),
                "schedule": describe(timing.schedule),
            })
        };
        let kernels = Vec::from_iter(
            shapes.iter().zip(&timings).flat_map(|(shape, all)| all.iter().map(move |it| kernel(shape, it))),
        );
        return print_json(
            &json!({"block": subject.label, "device": device, "threads": threads, "kernels": kernels, "note": note}),
        );
    }
    let mut rows = vec![row![
        "kernel", "tokens", "depth", "calls", "time", "spread", "bytes", "GB/s", "Gop/s", "roofline", "of limit"
    ]];
    for (shape, timings) in shapes.iter().zip(&timings) {
        rows.extend(timings.is_empty().then(|| row!["(not in this step)", shape.tokens, shape.depth]));
        for timing @ Timing { kernel, figures, samples, .. } in timings {
            let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".to_owned());
            let percent = |share: Option<f64>| or_dash(share.map(|share| format!("{:.0}%", 100.0 * share)));
            let rate = |work: f64| or_dash(samples.map(|it| format!("{:.1}", work / it.median / 1e9)));
            let (time, spread) = (or_dash(samples.map(|it| duration(it.median))), percent(samples.map(|it| it.spread)));
            let roofline = or_dash(roof(timing).map(|(least, bound)| format!("{} {bound}", duration(least))));
            let bytes = if figures.bytes > 0.0 { figures.bytes } else { figures.activation_bytes };
            let mut row =
                row![kernel, shape.tokens, shape.depth, figures.calls, time, spread, DecimalBytes(bytes as u64)];
            row.extend([rate(bytes), rate(figures.operations), roofline, percent(share(timing))]);
            rows.push(row);
        }
    }
    let machine = match model.target() {
        Target::Cpu => format!("{}, against its measured limits", counted(threads, "thread")),
        _ => note.unwrap_or("against nominal limits").to_owned(),
    };
    print(format_args!("{} of {} on {device}, {machine}\n{}", subject.label, model.name(), table(&rows, 1)))
}
