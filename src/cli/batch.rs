//! `dsc batch`: answers a file of requests.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use dsc::{Options, Workload};
use dsc_driver::load::{Loaded, load};
use dsc_serve::{Batch, Model};
use indicatif::{ProgressBar, ProgressStyle};

use super::Outcome;
use super::flags::ModelFlags;
use super::output::{counted, status};
use super::serve::public_name;

const BAR: &str = "{wide_bar} {pos} of {len} requests, {eta} left";

#[derive(clap::Args)]
pub(super) struct Args {
    /// A request on each line: a line of OpenAI's Batch API, or just the body of a request
    #[arg(long, value_name = "IN.jsonl")]
    input: PathBuf,
    /// Where the results go as they come; a second run goes on where the first stopped
    #[arg(long, value_name = "OUT.jsonl")]
    output: PathBuf,
    /// Tokens in the cache that all requests of a --dp group share [default: chosen from the free memory]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<NonZeroUsize>,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    let workload = Workload::Server { cache_tokens: args.cache_tokens };
    let model = args.model.open_with_prefix_cache(Options { workload, ..Options::default() })?;
    let name = public_name(model.name());
    // Trouble with either file is found out before weights are downloaded.
    let batch = Batch::open(&args.input, &args.output, &model.identity()?)?;
    let (pending, earlier, mut failed) = (batch.pending(), batch.total() - batch.pending(), 0);
    if pending > 0 {
        let Loaded { instance, text, .. } = load(&model)?;
        text.tokenizer(model.name())?;
        let served = Model { name, requires_name: false, input: text.input_processor(&instance) };
        let bar = ProgressBar::new(pending as u64).with_style(ProgressStyle::with_template(BAR).expect("it is valid"));
        bar.tick();
        batch.run(served, &mut instance.into_engine(), |is_success| {
            failed += usize::from(!is_success);
            bar.inc(1);
        })?;
        bar.finish_and_clear();
    }
    let earlier = if earlier > 0 { format!(", after {earlier} from before") } else { String::new() };
    status(format_args!("wrote {} to {}{earlier}; {failed} failed", counted(pending, "result"), args.output.display()));
    Ok(())
}
