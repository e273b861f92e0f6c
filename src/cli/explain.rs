//! `dsc explain`: writes the compile report.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use dsc::explain::{HEADING, Profile, report};
use dsc::{Error, Options};
use indicatif::DecimalBytes;
use tempfile::NamedTempFile;

use super::flags::ModelFlags;
use super::output::print;
use super::{Outcome, interrupt, replace};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The page to write
    #[arg(short, long, value_name = "FILE.html", default_value = "report.html")]
    output: PathBuf,
    /// Also show the measured times in this output of `dsc bench --profile --json`
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    let path = &args.output;
    let failed = |cause| Error::Write { path: path.clone(), cause };
    let model = args.model.open(Options::default())?;
    let profile = args.profile.as_deref().map(Profile::read).transpose()?;
    replace::only_text_that_starts(path, "a report", HEADING)?;
    // It is made first, so that a bad path is refused before the long part.
    let mut file = temporary_beside(path).map_err(failed)?;

    let page = report(model.name(), &model.define()?, profile.as_ref())?;
    file.write_all(page.as_bytes()).map_err(failed)?;
    file.persist(path).map_err(|refusal| failed(refusal.error))?;
    print(format_args!("wrote {}: {}\n", path.display(), DecimalBytes(page.len() as u64)))
}

fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    // The rename would replace a device, and not write to it.
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = tempfile::Builder::new()
        .suffix(".partial")
        // A temporary file is private by default. The umask narrows this as for any other.
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(Path::new(".")))?;
    interrupt::remove_on_interrupt(file.path());
    Ok(file)
}
