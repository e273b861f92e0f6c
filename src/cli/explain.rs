//! `dsc explain`: writes the compile report.

use std::io::Write;
use std::path::PathBuf;

use dsc::{Error, Options};
use dsc_tools::explain::{HEADING, Profile, report};
use dsc_tools::sweep_file::Sheet;
use indicatif::DecimalBytes;

use super::flags::{ModelFlags, without_drafting};
use super::output::print;
use super::{Outcome, replace};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The page to write
    #[arg(short, long, value_name = "FILE.html", default_value = "report.html")]
    output: PathBuf,
    /// Also show the measured times in this output of `dsc bench --profile --json`
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Also draw this sweep of `dsc tune`
    #[arg(long, value_name = "FILE.csv")]
    sweep: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    let path = &args.output;
    let failed = |cause| Error::Write { path: path.clone(), cause };
    // A profile comes from `dsc bench`, which compiles without drafting, and the report has to show the same code.
    let model = args.model.open(if args.profile.is_some() { without_drafting() } else { Options::default() })?;
    let profile = args.profile.as_deref().map(Profile::read).transpose()?;
    let sweep = args.sweep.as_deref().map(Sheet::read).transpose()?;
    replace::only_text_that_starts(path, "a report", HEADING)?;
    // The file is made first, so that a bad path is refused before the model is compiled.
    let mut file = replace::temporary_beside(path).map_err(failed)?;

    let page = report(model.name(), &model.define()?, profile.as_ref(), sweep.as_ref())?;
    file.write_all(page.as_bytes()).map_err(failed)?;
    file.persist(path).map_err(|refusal| failed(refusal.error))?;
    print(format_args!("wrote {}: {}\n", path.display(), DecimalBytes(page.len() as u64)))
}
