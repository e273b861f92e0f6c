//! `dsc tune`: times other schedules and forms of a model's kernels, and stores those that win.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use dsc::{Options, Target};
use dsc_driver::is_simulator;
use dsc_driver::load::ensure_device;
use dsc_models::manifest::Count;
use dsc_runtime::cuda::device_name;
use dsc_tools::ensure_single_rank;
use dsc_tools::sweep_file::SweepFile;
use dsc_tools::tune::{CandidateResult, Gain, Ranking, Sweep, Verdict, rank, tune};
use dsc_tools::workbench::Shape;
use serde_json::json;

use super::bench::NO_SPEED;
use super::flags::{ModelFlags, sharing_the_gpu};
use super::output::{counted, print, print_json, row, status, table};
use super::{Outcome, tune_grid};

/// How many candidates of an untimed sweep are listed.
const SHOWN: usize = 20;

#[derive(clap::Args)]
pub(super) struct Args {
    /// How long to go on for; another run takes up where this one stops
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    budget: u32,
    /// Tune only this kernel, as `dsc plan` names it, and the blocks and steps that it is in
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// Cached tokens that each timed step starts from [default: 256, if the context has room]
    #[arg(long, value_name = "N")]
    depth: Option<u32>,
    /// Sequences that decode together
    #[arg(long, value_name = "N", default_value = "1")]
    batch: Count,
    /// Time every point of this grid of shapes and choices, in place of a search
    #[arg(long, value_name = "FILE.toml", conflicts_with_all = ["budget", "kernel"])]
    grid: Option<PathBuf>,
    /// Add each candidate and its times to this file [with --grid: the grid's name with .csv]
    #[arg(long, value_name = "FILE.csv")]
    sweep_out: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    if let Some(grid) = args.grid {
        let usual = Shape { tokens: 1, depth: args.depth.unwrap_or(0) as usize, batch: args.batch.get() };
        let csv = args.sweep_out.unwrap_or_else(|| grid.with_extension("csv"));
        return tune_grid::main(args.model, &grid, &csv, usual, args.json);
    }
    let (budget, start) = (Duration::from_secs(args.budget.into()), Instant::now());
    let sweep =
        Sweep { budget, kernel: args.kernel, depth: args.depth.map(|depth| depth as usize), batch: args.batch.get() };
    let model = args.model.open(sharing_the_gpu(Options { workload: sweep.workload(), ..Options::default() }))?;
    ensure_single_rank(&model, "tuning")?;
    let mut csv = args.sweep_out.as_deref().map(|path| SweepFile::open(path, &CandidateResult::COLUMNS)).transpose()?;

    let mut candidates = 0;
    let mut progress = |entries: &[CandidateResult]| {
        let Some(first) = entries.first() else { return Ok(()) };
        let (elapsed, winners) =
            (start.elapsed().as_secs(), entries.iter().filter(|entry| entry.verdict == Verdict::Faster));
        status(format_args!(
            "{elapsed:4} s of {}: {}, {}",
            args.budget,
            first.phase,
            counted(entries.len(), "candidate")
        ));
        for entry @ CandidateResult { name, seconds: [before, after], .. } in winners {
            status(format_args!("      {name}: {} takes {:.0}% less", entry.choice(), 100.0 * (1.0 - after / before)));
        }
        candidates += entries.len();
        csv.as_mut().map_or(Ok(()), |csv| csv.add(&Vec::from_iter(entries.iter().map(CandidateResult::row))))
    };
    if let Err(problem) = ensure_device(&model) {
        status(format_args!("nothing will be timed: {problem}"));
        return print_ranking(&rank(&model, &sweep, &mut progress)?, args.json);
    }
    let gains = tune(&model, &sweep, &mut progress)?;
    let is_simulated = model.define()?.target() != Target::Cpu && device_name().is_ok_and(|name| is_simulator(&name));
    let note = is_simulated.then_some(NO_SPEED);

    let store = model.options().tuning.path().map(|path| path.display().to_string());
    if args.json {
        return print_json(&json!({
            "phases": note.is_none().then_some(&gains),
            "candidates": candidates,
            "store": store,
            "timed": true,
            "note": note,
        }));
    }
    let mut rows = vec![row!["tokens/s", "untuned", "tuned", "change", "choices"]];
    rows.extend(gains.iter().map(
        |&Gain { phase, untuned_tokens_per_s: before, tuned_tokens_per_s: after, choices, .. }| {
            row![
                phase,
                format!("{before:.1}"),
                format!("{after:.1}"),
                format!("{:+.1}%", 100.0 * (after / before - 1.0)),
                choices
            ]
        },
    ));
    let stored = store.map_or("nothing is stored".to_owned(), |store| format!("the results are in {store}"));
    let left = match gains.iter().filter(|gain| !gain.is_complete).map(|gain| gain.least_budget).min() {
        None => "none is left".to_owned(),
        Some(least) if candidates == 0 => format!("a trial needs a --budget of over {}", least.as_secs() + 1),
        Some(_) => "run it again to go on".to_owned(),
    };
    let speeds = note.map_or_else(|| table(&rows, 1), |note| format!("{note}\n"));
    print(format_args!("{speeds}{} tried; {left}; {stored}\n", counted(candidates, "candidate")))
}

fn print_ranking(Ranking { entries, is_complete }: &Ranking, as_json: bool) -> Outcome {
    let kept = &entries[..entries.partition_point(|entry| entry.verdict == Verdict::NotTimed)];
    let (candidates, dropped) = (entries.len(), entries.len() - kept.len());
    if as_json {
        let one = |CandidateResult { phase, key, name, candidate, seconds: [before, after], .. }: &CandidateResult| {
            let (key, candidate) = (key.to_string(), candidate.to_string());
            json!({"phase": phase, "key": key, "kernel": name, "candidate": candidate, "predicted_ratio": after / before})
        };
        let ranking: Vec<_> = kept.iter().map(one).collect();
        return print_json(&json!({"timed": false, "candidates": candidates, "dropped": dropped, "ranking": ranking}));
    }
    let mut rows = vec![row!["phase", "block or kernel", "candidate", "predicted time"]];
    rows.extend(kept.iter().take(SHOWN).map(
        |entry @ CandidateResult { phase, name, seconds: [before, after], .. }| {
            row![phase, name, entry.choice(), format!("{:+.1}%", 100.0 * (after / before - 1.0))]
        },
    ));
    let left = if *is_complete { "none is left" } else { "a larger --budget would reach more" };
    let candidates = counted(candidates, "candidate");
    print(format_args!(
        "{}{candidates} compiled and {dropped} dropped; {left}\n\
         Nothing was timed, as there is no GPU, and nothing is stored.\n",
        table(&rows, 3)
    ))
}
