//! `dsc completions`: a script that teaches a shell the commands and their flags.

use clap::CommandFactory;
use clap_complete::Shell;

use super::output::print;
use super::{Cli, Outcome};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub(super) fn main(args: Args) -> Outcome {
    // The generator panics if a write fails, so it is not given standard output.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "dsc", &mut script);
    print(String::from_utf8_lossy(&script))
}
