//! `dsc bench`: the speed of prefill and of decode, each against the limit of this machine that bounds it.

use clap::ArgAction;
use dsc::{Options, Result, Target, Workload};
use dsc_driver::is_simulator;
use dsc_driver::load::{Instance, start};
use dsc_models::manifest::Count;
use dsc_runtime::{ExpertStatistics, PoolStatistics};
use dsc_tools::figures::Figures;
use dsc_tools::machine::Roofline;
use dsc_tools::measure::{Phase, RoundCosts, Runner, bytes_per_token, median};
use dsc_tools::profile::{KernelProfile, Profile};
use dsc_tools::workbench::{Choice, Shape};
use indicatif::DecimalBytes;
use serde_json::{Value, json};

use super::flags::{ModelFlags, PartFlags, without_drafting};
use super::output::{counted, print, print_json, row, status, table};
use super::{Failure, Outcome, bench_image, bench_kernel};

const WARM_UP_STEPS: usize = 4;

/// The token counts of the steps that a kernel or a block is timed in, unless `--tokens` gives others.
const USUAL_TOKENS: [usize; 3] = [1, 16, 128];

pub(super) const NO_SPEED: &str = "no speed is given: the device is a simulator, whose times say nothing about a GPU";

#[derive(clap::Args)]
pub(super) struct Args {
    /// Tokens to prefill in each sequence; 0 skips prefill
    #[arg(long, value_name = "N", default_value_t = 512)]
    prompt_tokens: u32,
    /// Tokens to decode in each sequence; 0 skips decode
    #[arg(long, value_name = "N", default_value_t = 128)]
    gen_tokens: u32,
    /// Cached tokens that prefill and decode each start from; for a kernel or a block, a list
    #[arg(long, value_name = "N", default_value = "0", value_delimiter = ',', action = ArgAction::Set)]
    depth: Vec<u32>,
    #[command(flatten)]
    part: PartFlags,
    /// For a kernel or a block: the tokens of each sequence in a step [default: 1,16,128]
    #[arg(long, value_name = "N", value_delimiter = ',', action = ArgAction::Set)]
    tokens: Vec<Count>,
    /// Sequences to run together
    #[arg(long, value_name = "N", default_value = "1")]
    batch: Count,
    /// Time the vision tower on an image of this size, as in 1920x1080, and not the text model
    #[arg(long, value_name = "WxH", value_parser = bench_image::parse_size, conflicts_with_all = ["prompt_tokens", "gen_tokens", "depth", "batch", "kernel", "block"])]
    image: Option<[u32; 2]>,
    #[command(flatten)]
    timing: Timing,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Timing {
    /// Timed rounds, of which the median counts
    #[arg(long, value_name = "N", default_value = "3")]
    pub(super) repeat: Count,
    /// Also show each kernel's time, bytes and share of the limit, from one more round; on a GPU, each launch's
    #[arg(long)]
    pub(super) profile: bool,
    /// Print one JSON object
    #[arg(long)]
    pub(super) json: bool,
}

pub(super) fn main(args: Args) -> Outcome {
    let (batch, choice, timing) = (args.batch.get(), args.part.choice(), args.timing);
    if choice != Choice::All || args.model.names_a_block() {
        let tokens = if args.tokens.is_empty() {
            USUAL_TOKENS.to_vec()
        } else {
            args.tokens.iter().map(|it| it.get()).collect()
        };
        let at = |&depth: &u32| tokens.iter().map(move |&tokens| Shape { tokens, depth: depth as usize, batch });
        let mut shapes = Vec::from_iter(args.depth.iter().flat_map(at));
        let model = args.model.open(bench_kernel::options_for(&shapes))?;
        if args.tokens.is_empty() {
            let most = model.define()?.compile_options().limits.max_rows;
            shapes.retain(|shape| shape.tokens == 1 || shape.tokens * batch <= most);
        }
        return bench_kernel::main(&model, &choice, &shapes, timing.json);
    }
    let (&[depth], []) = (&args.depth[..], &args.tokens[..]) else {
        return Err(Failure::Usage("--tokens and a list of depths need --kernel or --block"));
    };
    let [prompt_tokens, gen_tokens, depth] = [args.prompt_tokens, args.gen_tokens, depth].map(|n| n as usize);
    if prompt_tokens == 0 && gen_tokens == 0 {
        return Err(Failure::Usage("there is nothing to time when --prompt-tokens and --gen-tokens are both 0"));
    }
    let tokens = if args.image.is_some() { 1 } else { Runner::context(depth, prompt_tokens, gen_tokens) };
    let workload = Workload::Fixed { sequences: batch, tokens };
    let model = args.model.open_with_prefix_cache(Options { workload, ..without_drafting() })?;
    model.ensure_whole()?;
    let model = model.with_overlap_for_gpus();
    if let Some(size) = args.image {
        return bench_image::main(&model, size, timing);
    }
    let Instance { compiled, mut session, drafting } = start(&model)?;
    let drafts = drafting.lookup || drafting.drafter.is_some();
    if drafts && timing.profile {
        return Err(Failure::Usage("--profile cannot be used with drafting"));
    }
    status("warming up");
    // This reads every weight into memory. Running the model would miss the experts that no token happened to choose.
    session.warm_up()?;
    let (threads, isa, device) = (session.options().threads, session.options().isa, session.device_name());
    let (is_cpu, is_simulated) = (compiled.target() == Target::Cpu, is_simulator(&device));

    let (executable, chunk) = (compiled.executable(), compiled.prefill_chunk());
    let phases = [(Phase::Prefill, prompt_tokens), (Phase::Decode, gen_tokens)];
    let mut runner = Runner::new(session, drafting, batch, depth)?;
    let [prefill, decode] = if is_simulated {
        // Each phase runs once, to show that it can.
        phases
            .into_iter()
            .filter(|&(_, tokens)| tokens > 0)
            .try_for_each(|(phase, tokens)| runner.time(phase, tokens).map(drop))?;
        [None, None]
    } else {
        measure(&mut runner, phases, chunk, timing.repeat.get())?
    };
    let profiled = phases.into_iter().filter(|&(_, tokens)| timing.profile && tokens > 0);
    let profiles = profiled.map(|(phase, tokens)| Ok((phase, runner.profile(phase, tokens)?)));
    let profiles = profiles.collect::<Result<Vec<_>>>()?;
    let rounds = runner.round_costs().filter(|_| !is_simulated);
    let experts = runner.expert_statistics();
    // The runner's threads have to be gone before the machine is measured.
    drop(runner);

    // Rates of one rank would say little about a machine that several share.
    let ranks = executable.layout.ranks();
    let roofline = (ranks == 1).then(|| Roofline::measure(executable, threads)).flatten();
    let (bandwidth, peak) =
        (roofline.as_ref().map(|roofline| roofline.bandwidth), roofline.as_ref().map(Roofline::peak));
    let prefill_plan = &executable.plans[executable.plan_for(prompt_tokens.min(chunk))];
    let operations = prefill.map(|speed| speed * prefill_plan.operations as f64 / prefill_plan.max_rows as f64);
    // A round of drafting reads the weights once for several tokens.
    let traffic = decode.filter(|_| !drafts).map(|speed| speed * bytes_per_token(executable, batch));

    if timing.json {
        return print_json(&json!({
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
            "threads": threads,
            "ranks": ranks,
            "device": device,
            "isa": is_cpu.then(|| isa.to_string()),
            "prefill_operations_per_s": operations,
            "decode_bytes_per_s": traffic,
            "prefill_share_of_peak": operations.zip(peak).map(|(used, peak)| used / peak),
            "decode_share_of_bandwidth": traffic.zip(bandwidth).map(|(used, bandwidth)| used / bandwidth),
            "peak_operations_per_s": peak,
            "read_bytes_per_s": bandwidth,
            "profile": timing.profile.then(|| profile_json(&profiles, roofline.as_ref(), is_simulated)),
            "profile_steps": timing.profile.then(|| steps_json(&profiles)),
            "draft": rounds,
            "experts": experts,
            "note": is_simulated.then_some(NO_SPEED),
        }));
    }
    if is_simulated {
        return print(format_args!("{} ran on {device}\n{NO_SPEED}\n", model.name()));
    }
    let line = |phase: &str, speed: Option<f64>, used: Option<f64>, limit: Option<f64>, unit, what| {
        let speed = format!("{:.1} tokens/s", speed?);
        let Some(used) = used else { return Some(row![phase, speed]) };
        let share = |limit| format!("{:.0}% of the measured {what}, {:.1} {unit}", 100.0 * used / limit, limit / 1e9);
        let share = limit.map(share).unwrap_or_default();
        Some(row![phase, speed, format!("{:.1} {unit}", used / 1e9), share])
    };
    let rows = [
        line("prefill", prefill, operations, peak, "Gop/s", "arithmetic peak"),
        line("decode", decode, traffic, bandwidth, "GB/s", "read bandwidth"),
    ];
    let rows = table(&rows.into_iter().flatten().collect::<Vec<_>>(), 4);
    let details = if is_cpu { format!(", {}, {isa}", counted(threads, "thread")) } else { String::new() };
    let details = if ranks > 1 {
        format!("{details}, on each of {ranks} ranks; bytes and operations are one rank's")
    } else {
        details
    };
    let kernels: String =
        profiles.iter().map(|(phase, kernels)| profile_table(*phase, kernels, roofline.as_ref())).collect();
    print(format_args!(
        "{} on {device}{details}\n{rows}{}{}{kernels}",
        model.name(),
        rounds.map(round_line).unwrap_or_default(),
        pool_lines(experts)
    ))
}

fn pool_lines(ExpertStatistics { cached, resident }: ExpertStatistics) -> String {
    let line = |(name, pool): (&str, Option<PoolStatistics>)| {
        let PoolStatistics { choices, hits, moved_bytes, .. } = pool?;
        let share = 100.0 * hits as f64 / choices.max(1) as f64;
        Some(format!("{share:.0}% of the chosen experts were {name}, and {} were moved\n", DecimalBytes(moved_bytes)))
    };
    [("cached", cached), ("resident", resident)].into_iter().filter_map(line).collect()
}

fn round_line(RoundCosts { draft_seconds, verify_seconds, proposed, accepted }: RoundCosts) -> String {
    let [draft, verify] = [draft_seconds, verify_seconds].map(|seconds| 1e3 * seconds);
    format!(
        "a round drafts in {draft:.2} ms and verifies in {verify:.2} ms; {accepted:.2} of {proposed:.2} guesses stand\n"
    )
}

/// The median tokens per second over all sequences, for each of the `phases` that has tokens.
fn measure(runner: &mut Runner, phases: [(Phase, usize); 2], chunk: usize, rounds: usize) -> Result<[Option<f64>; 2]> {
    let mut speed = |(phase, tokens)| (tokens > 0).then(|| runner.time(phase, tokens)).transpose();
    for ((phase, tokens), most) in phases.into_iter().zip([chunk, WARM_UP_STEPS]) {
        speed((phase, tokens.min(most)))?;
    }
    let (mut prefill, mut decode) = (Vec::new(), Vec::new());
    for round in 1..=rounds {
        let speeds = [speed(phases[0])?, speed(phases[1])?];
        prefill.extend(speeds[0]);
        decode.extend(speeds[1]);
        let [prefill, decode] = speeds.map(|speed| speed.map_or("-".to_owned(), |speed| format!("{speed:.1}")));
        status(format_args!("round {round} of {rounds}: prefill {prefill}, decode {decode} tokens/s"));
    }
    Ok([prefill, decode].map(median))
}

pub(super) fn profile_json(profiles: &[(Phase, Profile)], roofline: Option<&Roofline>, is_simulated: bool) -> Value {
    let kernel = |profile: &KernelProfile| {
        let mut entry = json!(profile);
        entry["seconds"] = json!((!is_simulated).then_some(profile.seconds));
        entry["share_of_limit"] =
            json!(roofline.map(|roofline| roofline.least_seconds(&profile.figures) / profile.seconds));
        entry
    };
    profiles.iter().map(|(phase, it)| (phase.to_string(), it.kernels.iter().map(kernel).collect::<Value>())).collect()
}

pub(super) fn steps_json(profiles: &[(Phase, Profile)]) -> Value {
    profiles.iter().map(|(phase, profile)| (phase.to_string(), json!(profile.steps))).collect()
}

pub(super) fn profile_table(phase: Phase, Profile { kernels, .. }: &Profile, roofline: Option<&Roofline>) -> String {
    let total: f64 = kernels.iter().map(|profile| profile.seconds).sum();
    let mut rows = vec![row![phase, "ms", "of time", "read", "GB/s", "Gop/s", "of limit"]];
    for profile @ KernelProfile { kernel, seconds, figures: Figures { bytes, operations, .. }, .. } in kernels {
        let percent = |part: f64, whole: f64| format!("{:.0}%", 100.0 * part / whole);
        let mut row = row![kernel, format!("{:.2}", 1e3 * seconds), percent(*seconds, total)];
        if *bytes > 0.0 || *operations > 0.0 {
            let [read, work] = [bytes, operations].map(|amount| format!("{:.1}", amount / seconds / 1e9));
            row.extend(row![DecimalBytes(*bytes as u64), read, work]);
            row.extend(roofline.map(|roofline| percent(roofline.least_seconds(&profile.figures), *seconds)));
        }
        rows.push(row);
    }
    format!("\n{}", table(&rows, 1))
}
