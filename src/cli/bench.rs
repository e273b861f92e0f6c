//! `dsc bench`: the speed of prefill and of decode, each against the limit of this machine that bounds it.

use std::time::Instant;

use dsc::{Compiled, Instance, Options, Result, Target, Workload, is_simulator};
use dsc_ir::Format;
use dsc_models::manifest::Count;
use dsc_runtime::abi::{Primitive, Storage};
use dsc_runtime::executable::Plan;
use dsc_runtime::{Choice, Segment, SequenceId, Session};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::flags::ModelFlags;
use super::output::{counted, print, print_json, row, status, table};
use super::{Failure, Outcome, machine};

const WARM_UP_STEPS: usize = 4;

const GREEDY: Choice = Choice { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

const NO_SPEED: &str = "no speed is given: the device is a simulator, whose times say nothing about a GPU";

#[derive(clap::Args)]
pub(super) struct Args {
    /// Tokens to prefill in each sequence; 0 skips prefill
    #[arg(long, value_name = "N", default_value_t = 512)]
    prompt_tokens: u32,
    /// Tokens to decode in each sequence; 0 skips decode
    #[arg(long, value_name = "N", default_value_t = 128)]
    gen_tokens: u32,
    /// Cached tokens that prefill and decode each start from
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Sequences to run together
    #[arg(long, value_name = "N", default_value = "1")]
    batch: Count,
    /// Timed rounds, of which the median counts
    #[arg(long, value_name = "N", default_value = "3")]
    repeat: Count,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    let [prompt_tokens, gen_tokens, depth] = [args.prompt_tokens, args.gen_tokens, args.depth].map(|n| n as usize);
    let batch = args.batch.get();
    if prompt_tokens == 0 && gen_tokens == 0 {
        return Err(Failure::Usage("there is nothing to time when --prompt-tokens and --gen-tokens are both 0"));
    }
    let workload = Workload { sequences: batch, tokens: depth + prompt_tokens.max(gen_tokens) };
    let model = args.model.open(Options { workload: Some(workload), ..Options::default() })?;
    let instance = model.start()?;
    status("warming up");
    // Running the model would leave out the experts that no token happened to choose.
    instance.touch_weights(|| false);
    let Instance { compiled, session } = instance;
    let (threads, isa, device) = (session.options().threads, session.options().isa, session.device_name());
    let (is_cpu, is_simulated) = (compiled.definition().target() == Target::Cpu, is_simulator(&device));

    let runner = Runner::new(session, compiled.prefill_chunk(), batch, depth)?;
    let Speeds { prefill, decode } = match is_simulated {
        true => runner.rehearse(prompt_tokens, gen_tokens)?,
        false => runner.measure(prompt_tokens, gen_tokens, args.repeat.get())?,
    };

    let dot = match compiled.definition().numerics().activations {
        Format::Bf16 => Primitive::DotBf16,
        _ => Primitive::Dot(Storage::Bf16),
    };
    let bandwidth = is_cpu.then(|| machine::read_bandwidth(isa, threads));
    let peak = is_cpu.then(|| machine::arithmetic_peak(dot, isa, threads));
    let prefill_plan = plan_for(&compiled, prompt_tokens.min(compiled.prefill_chunk()));
    let operations = prefill.map(|speed| speed * prefill_plan.operations as f64 / prefill_plan.max_rows as f64);
    let traffic = decode.map(|speed| speed * bytes_per_token(&compiled, batch));

    if args.json {
        return print_json(&json!({
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
            "threads": threads,
            "device": device,
            "isa": is_cpu.then(|| isa.to_string()),
            "prefill_operations_per_s": operations,
            "decode_bytes_per_s": traffic,
            "prefill_share_of_peak": operations.zip(peak).map(|(used, peak)| used / peak),
            "decode_share_of_bandwidth": traffic.zip(bandwidth).map(|(used, bandwidth)| used / bandwidth),
            "peak_operations_per_s": peak,
            "read_bytes_per_s": bandwidth,
            "note": is_simulated.then_some(NO_SPEED),
        }));
    }
    if is_simulated {
        return print(format_args!("{} ran on {device}\n{NO_SPEED}\n", model.name()));
    }
    let line = |phase: &str, speed: Option<f64>, used: Option<f64>, limit: Option<f64>, unit, what| {
        let (speed, used) = speed.zip(used)?;
        let share = |limit| format!("{:.0}% of the measured {what}, {:.1} {unit}", 100.0 * used / limit, limit / 1e9);
        let share = limit.map(share).unwrap_or_default();
        Some(row![phase, format!("{speed:.1} tokens/s"), format!("{:.1} {unit}", used / 1e9), share])
    };
    let rows = [
        line("prefill", prefill, operations, peak, "GFLOP/s", "arithmetic peak"),
        line("decode", decode, traffic, bandwidth, "GB/s", "read bandwidth"),
    ];
    let rows = table(&rows.into_iter().flatten().collect::<Vec<_>>(), 4);
    let details = if is_cpu { format!(", {}, {isa}", counted(threads, "thread")) } else { String::new() };
    print(format_args!("{} on {device}{details}\n{rows}", model.name()))
}

/// The weights read for each token of a decode step. A plan counts the experts of its largest step, which a smaller
/// batch may not reach.
fn bytes_per_token(compiled: &Compiled, batch: usize) -> f64 {
    let [shared, alone] = [batch, 1].map(|rows| plan_for(compiled, rows).weight_traffic as f64);
    alone.min(shared / batch as f64)
}

/// The plan that runs a step of `rows` tokens.
fn plan_for(compiled: &Compiled, rows: usize) -> &Plan {
    compiled.executable().plans.iter().find(|plan| plan.max_rows >= rows).expect("the limits allow the workload")
}

/// Tokens per second over all sequences, for each phase that was timed.
struct Speeds {
    prefill: Option<f64>,
    decode: Option<f64>,
}

/// Feeds random tokens to a batch of sequences, and cuts them back to `depth` after each timing.
struct Runner {
    session: Session,
    sequences: Vec<SequenceId>,
    chunk: usize,
    depth: usize,
    rng: ChaCha8Rng,
}

impl Runner {
    fn new(mut session: Session, chunk: usize, batch: usize, depth: usize) -> Result<Self> {
        let sequences = (0..batch).map(|_| session.open()).collect::<Result<_, _>>()?;
        Ok(Self { session, sequences, chunk, depth, rng: ChaCha8Rng::seed_from_u64(0) })
    }

    /// Consumes the session, so that its threads are gone before the machine is measured.
    fn measure(mut self, prompt_tokens: usize, gen_tokens: usize, rounds: usize) -> Result<Speeds> {
        self.prefill(self.depth)?;
        self.timed(prompt_tokens.min(self.chunk), Self::prefill)?;
        self.timed(gen_tokens.min(WARM_UP_STEPS), Self::decode)?;

        let (mut prefill, mut decode) = (Vec::new(), Vec::new());
        for round in 1..=rounds {
            let speeds = [self.timed(prompt_tokens, Self::prefill)?, self.timed(gen_tokens, Self::decode)?];
            prefill.extend(speeds[0]);
            decode.extend(speeds[1]);
            let [prefill, decode] = speeds.map(|speed| speed.map_or("-".to_owned(), |speed| format!("{speed:.1}")));
            status(format_args!("round {round} of {rounds}: prefill {prefill}, decode {decode} tokens/s"));
        }
        Ok(Speeds { prefill: median(prefill), decode: median(decode) })
    }

    /// Runs each phase once, to show that it can be run.
    fn rehearse(mut self, prompt_tokens: usize, gen_tokens: usize) -> Result<Speeds> {
        self.prefill(self.depth)?;
        self.timed(prompt_tokens, Self::prefill)?;
        self.timed(gen_tokens, Self::decode)?;
        Ok(Speeds { prefill: None, decode: None })
    }

    fn timed(&mut self, tokens: usize, phase: fn(&mut Self, usize) -> Result<()>) -> Result<Option<f64>> {
        let start = Instant::now();
        phase(self, tokens)?;
        let seconds = start.elapsed().as_secs_f64();
        self.rewind()?;
        Ok((tokens > 0).then(|| (tokens * self.sequences.len()) as f64 / seconds))
    }

    fn rewind(&mut self) -> Result<()> {
        if self.sequences.iter().all(|&sequence| self.session.truncate(sequence, self.depth).is_ok()) {
            return Ok(());
        }
        // Sliding windows have moved on, so the depth is filled anew.
        self.sequences.iter().try_for_each(|&sequence| self.session.truncate(sequence, 0))?;
        self.prefill(self.depth)
    }

    /// Gives each sequence in turn a prompt of `count` tokens.
    fn prefill(&mut self, count: usize) -> Result<()> {
        for index in 0..self.sequences.len() {
            let (sequence, prompt) = (self.sequences[index], self.random_tokens(count));
            self.session.announce(sequence, (self.session.length(sequence) + count).saturating_sub(1));
            let mut chunks = prompt.chunks(self.chunk).peekable();
            while let Some(tokens) = chunks.next() {
                let wanted = usize::from(chunks.peek().is_none());
                self.step(&[Segment { sequence, tokens, wanted }])?;
            }
        }
        Ok(())
    }

    /// Runs `steps` steps, each with one token for every sequence.
    fn decode(&mut self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            let tokens = self.random_tokens(self.sequences.len());
            let segment = |(&sequence, tokens)| Segment { sequence, tokens, wanted: 1 };
            let segments: Vec<_> = self.sequences.iter().zip(tokens.chunks(1)).map(segment).collect();
            self.step(&segments)?;
        }
        Ok(())
    }

    /// Takes a step as a reply does: logits stay on a device that can choose among them.
    fn step(&mut self, segments: &[Segment]) -> Result<()> {
        match self.session.chooses_tokens() && segments.iter().any(|segment| segment.wanted > 0) {
            true => Ok(self.session.step_choosing(segments, &GREEDY).map(drop)?),
            false => Ok(self.session.step(segments).map(drop)?),
        }
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.session.executable().vocabulary as u32;
        (0..count).map(|_| self.rng.random_range(0..vocabulary)).collect()
    }
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}
