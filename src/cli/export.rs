//! `dsc export`: writes a block or a kernel out as files that need no dsc.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use dsc::{Error, Options};
use dsc_models::manifest::Count;
use dsc_runtime::partial;
use dsc_tools::export::export;
use dsc_tools::workbench::{Choice, Subject};
use serde_json::json;

use super::flags::{ModelFlags, PartFlags};
use super::output::{counted, print, print_json};
use super::{Failure, Outcome, replace};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    part: PartFlags,
    /// The folder to write to
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The tokens of the step to export [default: those of the smallest plan that runs it]
    #[arg(long, value_name = "N")]
    tokens: Option<Count>,
    /// The tokens that are cached before that step [default: 200, if there is a KV cache]
    #[arg(long, value_name = "N")]
    depth: Option<u32>,
    /// Replace files of the same names that differ
    #[arg(long)]
    force: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    let (model, choice) = (args.model.open(Options::default())?, args.part.choice());
    if choice == Choice::All && !model.is_block() {
        return Err(Failure::Usage("name a part of the model with --block or --kernel"));
    }
    let subject = Subject::find(&model, &choice)?.remove(0);
    let (files, shape) = export(&model, &subject, args.tokens.map(Count::get), args.depth.map(|depth| depth as usize))?;
    if let Some((name, _)) =
        files.iter().find(|(name, _)| replace::is_same_place(&args.output.join(name), model.name().as_ref()))
    {
        return Err(
            replace::Refusal::WouldReplace { path: args.output.join(name), kind: "an export but its source" }.into()
        );
    }
    // An export is there to be edited, so nothing is written over unasked.
    for (name, bytes) in files.iter().filter(|_| !args.force) {
        replace::only_the_same(&args.output.join(name), bytes)?;
    }
    fs::create_dir_all(&args.output).map_err(|cause| Error::Write { path: args.output.clone(), cause })?;
    for (name, bytes) in &files {
        let path = args.output.join(name);
        let written = partial::replace(&path, |file| file.write_all(bytes));
        written.map_err(|cause| Error::Write { path, cause })?;
    }
    let (folder, names) = (args.output.display(), Vec::from_iter(files.iter().map(|(name, _)| &**name)));
    if args.json {
        return print_json(
            &json!({"folder": folder.to_string(), "files": names, "tokens": shape.tokens, "depth": shape.depth}),
        );
    }
    print(format_args!(
        "wrote {} to {folder}, for {} at depth {}\n",
        names.join(", "),
        counted(shape.tokens, "token"),
        shape.depth
    ))
}
