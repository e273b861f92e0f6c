//! `dsc check`: every kernel beside the interpreter.

use dsc::check::{KernelReport, check};
use dsc::{Instance, Options, Target};
use serde_json::json;

use super::Outcome;
use super::flags::ModelFlags;
use super::output::{counted, print, print_json, status};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    let Instance { compiled, mut session } =
        args.model.open(Options { overlap_random_weights: true, ..Options::default() })?.start()?;
    let definition = compiled.definition();
    let reports = check(&definition.program(), definition.compile_options(), &mut session, &mut show_progress)?;
    if args.json {
        let isa = (definition.target() == Target::Cpu).then(|| session.options().isa.to_string());
        return print_json(&json!({"passed": true, "kernels": reports, "isa": isa, "device": session.device_name()}));
    }
    print(format_args!("passed: {} of kernels with the interpreter\n", counted(reports.len(), "comparison")))
}

fn show_progress(KernelReport { kernel, plan_rows, error, tolerance }: &KernelReport) {
    status(format_args!("{plan_rows:>5} rows  error {error:<22} tolerance {tolerance:<22} {kernel}"));
}
