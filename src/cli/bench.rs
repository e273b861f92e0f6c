//! `dsc bench`: the speed of prefill and of decode, each against the limit of this machine that bounds it.

use std::time::Instant;

use dsc::{Compiled, Instance, Options, Result, Workload};
use dsc_ir::Format;
use dsc_models::manifest::Count;
use dsc_runtime::abi::{Primitive, Storage};
use dsc_runtime::executable::Plan;
use dsc_runtime::{Segment, SequenceId, Session, cpu_name};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::flags::ModelFlags;
use super::output::{counted, print, print_json, row, status, table};
use super::{Failure, Outcome, machine};

const WARM_UP_STEPS: usize = 4;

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
    let (threads, isa) = (session.options().threads, session.options().isa);

    let runner = Runner::new(session, compiled.prefill_chunk(), batch, depth)?;
    let Speeds { prefill, decode } = runner.measure(prompt_tokens, gen_tokens, args.repeat.get())?;

    let dot = match compiled.definition().numerics().activations {
        Format::Bf16 => Primitive::DotBf16,
        _ => Primitive::Dot(Storage::Bf16),
    };
    let (bandwidth, peak) = (machine::read_bandwidth(isa, threads), machine::arithmetic_peak(dot, isa, threads));
    let prefill_plan = plan_for(&compiled, prompt_tokens.min(compiled.prefill_chunk()));
    let operations = prefill.map(|speed| speed * prefill_plan.operations as f64 / prefill_plan.max_rows as f64);
    let traffic = decode.map(|speed| speed * bytes_per_token(&compiled, batch));

    if args.json {
        return print_json(&json!({
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
            "threads": threads,
            "device": cpu_name(),
            "isa": isa.to_string(),
            "prefill_share_of_peak": operations.map(|used| used / peak),
            "decode_share_of_bandwidth": traffic.map(|used| used / bandwidth),
            "peak_operations_per_s": peak,
            "read_bytes_per_s": bandwidth,
        }));
    }
    let line = |phase: &str, speed: Option<f64>, used: Option<f64>, limit: f64, unit, what| {
        let (speed, used) = speed.zip(used)?;
        let share = format!("{:.0}% of the measured {what}, {:.1} {unit}", 100.0 * used / limit, limit / 1e9);
        Some(row![phase, format!("{speed:.1} tokens/s"), format!("{:.1} {unit}", used / 1e9), share])
    };
    let rows = [
        line("prefill", prefill, operations, peak, "GFLOP/s", "arithmetic peak"),
        line("decode", decode, traffic, bandwidth, "GB/s", "read bandwidth"),
    ];
    let rows = table(&rows.into_iter().flatten().collect::<Vec<_>>(), 4);
    print(format_args!("{} on {}, {}, {isa}\n{rows}", model.name(), cpu_name(), counted(threads, "thread")))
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

    fn timed(&mut self, tokens: usize, phase: fn(&mut Self, usize) -> Result<()>) -> Result<Option<f64>> {
        let start = Instant::now();
        phase(self, tokens)?;
        let seconds = start.elapsed().as_secs_f64();
        for &sequence in &self.sequences {
            self.session.truncate(sequence, self.depth);
        }
        Ok((tokens > 0).then(|| (tokens * self.sequences.len()) as f64 / seconds))
    }

    /// Gives each sequence in turn a prompt of `count` tokens.
    fn prefill(&mut self, count: usize) -> Result<()> {
        for index in 0..self.sequences.len() {
            let prompt = self.random_tokens(count);
            let mut chunks = prompt.chunks(self.chunk).peekable();
            while let Some(tokens) = chunks.next() {
                let wanted = usize::from(chunks.peek().is_none());
                self.session.step(&[Segment { sequence: self.sequences[index], tokens, wanted }])?;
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
            self.session.step(&segments)?;
        }
        Ok(())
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
