//! An error's advice, in the terms of the command line.

use clap::CommandFactory;
use miette::Diagnostic;

use super::Cli;

/// The code of the runtime's errors. The runtime also serves the library, so it names settings and not flags.
const RUNTIME: &str = "dsc::runtime";

/// The help of `error`, with a flag in place of each setting that the runtime names.
pub(super) fn advice(error: &dyn Diagnostic) -> Option<String> {
    let help = error.help()?.to_string();
    // Other errors may quote the same words as keys of a model.toml, which they have to remain.
    if error.code().is_none_or(|code| code.to_string() != RUNTIME) {
        return Some(help);
    }
    let cli = Cli::command();
    let respell = |(index, part): (usize, &str)| match index % 2 {
        0 => part.to_owned(),
        _ => as_flags(&cli, part).unwrap_or_else(|| format!("`{part}`")),
    };
    Some(help.split('`').enumerate().map(respell).collect())
}

/// Spells settings such as `max_context` or `tp = 2, dp = 1` as flags. Returns `None` if any of them has no flag.
fn as_flags(cli: &clap::Command, settings: &str) -> Option<String> {
    let as_flag = |setting: &str| {
        let (name, value) = setting.split_once(" =").unwrap_or((setting, ""));
        let mut arguments = cli.get_subcommands().flat_map(clap::Command::get_arguments);
        Some(format!("--{}{value}", arguments.find(|argument| argument.get_id() == name)?.get_long()?))
    };
    Some(settings.split(", ").map(as_flag).collect::<Option<Vec<_>>>()?.join(" "))
}

#[cfg(test)]
mod tests {
    use dsc_runtime::Error;
    use dsc_runtime::cuda::CudaError;

    use super::*;

    #[test]
    fn only_the_runtimes_settings_become_flags() {
        for (error, expected) in [
            (Error::PoolSize { pages: 1, least: 2 }, "raise --cache-tokens, or lower --max-context"),
            (CudaError::NoDevice.into(), "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --target cpu"),
            (CudaError::TooFewDevices { ranks: 2, devices: 1 }.into(), "these would work: --tp 1 --dp 1 --ep 1"),
        ] {
            let error = dsc::Error::from(error);
            assert!(!error.help().unwrap().to_string().contains("--"), "{error}");
            assert!(advice(&error).unwrap().ends_with(expected), "{:?}", advice(&error));
        }
        let typo = miette::MietteDiagnostic::new("unknown key").with_help("did you mean `max_context`?");
        assert_eq!(advice(&typo).unwrap(), "did you mean `max_context`?");
    }
}
