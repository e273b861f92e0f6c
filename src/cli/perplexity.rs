//! `dsc perplexity`: how well a model predicts a text, and what its numerics cost.

use std::path::PathBuf;

use clap::value_parser;
use dsc::{Engine, Options};
use dsc_driver::load::load;
use dsc_text::read_text_file;
use dsc_tools::ensure_single_rank;
use serde_json::json;

use super::Outcome;
use super::flags::{ModelFlags, sharing_the_gpu, without_drafting};
use super::output::{print, print_json, row, status, table};
use super::score::{Score, score};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The text to predict
    #[arg(long, value_name = "TEXT")]
    file: PathBuf,
    /// Tokens that are read together, from an empty cache
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = value_parser!(u32).range(2..))]
    window: u32,
    /// Also compare each prediction with that of --exact on native weights
    #[arg(long)]
    against_exact: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    let options = Options { all_logits: true, ..without_drafting() };
    let model = args.model.open_to_run(if args.against_exact { sharing_the_gpu(options) } else { options })?;
    let text = read_text_file(&args.file)?;
    if args.against_exact {
        ensure_single_rank(&model, "--against-exact")?;
    }
    let mut engine = Engine::from(load(&model)?);
    let mut reference = args.against_exact.then(|| load(&model.into_exact()?).map(Engine::from)).transpose()?;

    let window = (args.window as usize).min(engine.max_context());
    let mut progress =
        |so_far: &Score, share: f64| status(format_args!("{:3.0}%: {:.4}", 100.0 * share, so_far.perplexity));
    let found = score(&mut engine, reference.as_mut(), &text, window, &mut progress)?;
    if args.json {
        let mut report = json!(found);
        report["window"] = json!(window);
        return print_json(&report);
    }
    let mut rows = vec![
        row!["tokens", format!("{} in windows of {window}", found.tokens)],
        row!["perplexity", format!("{:.4}", found.perplexity)],
    ];
    if let Some(against) = found.against {
        rows.push(row!["exact perplexity", format!("{:.4}", against.exact_perplexity)]);
        rows.push(row!["mean KL divergence", format!("{:.6}", against.mean_kl)]);
        rows.push(row!["top-1 agreement", format!("{:.1}%", 100.0 * against.top1_agreement)]);
    }
    print(table(&rows, 2))
}
