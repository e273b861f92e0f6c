//! Reads the keywords of Python's `dsc.Engine` as the flags of the same names, so that the two cannot drift apart.

use std::error::Error;
use std::ffi::OsString;
use std::num::NonZeroUsize;

use clap::{CommandFactory, Parser};
use dsc::{Options, Workload};

use super::flags::ModelFlags;

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Flags {
    #[arg(long)]
    cache_tokens: Option<NonZeroUsize>,
    #[arg(long)]
    all_logits: bool,
    #[command(flatten)]
    model: ModelFlags,
}

/// The options of `dsc batch` for these keywords and their values, or a message that names the keyword at fault.
/// The value of a switch is `true` or `false`.
pub fn options_from_keywords(keywords: &[(String, OsString)]) -> Result<Options, String> {
    let command = Flags::command();
    let find = |name: &str| command.get_arguments().find(|flag| flag.get_id() == name && !flag.is_positional());
    let mut words = Vec::new();
    for (name, value) in keywords {
        let flag = find(name).ok_or_else(|| format!("there is no setting `{name}`"))?;
        let spelling = name.replace('_', "-");
        let word = if flag.get_action().takes_values() {
            OsString::from_iter([format!("--{spelling}=").as_ref(), value.as_os_str()])
        } else if value == "true" {
            format!("--{spelling}").into()
        } else if find(&format!("no_{name}")).is_some() {
            format!("--no-{spelling}").into()
        } else {
            continue;
        };
        if let Err(error) = Flags::try_parse_from([&word]) {
            let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
            return Err(format!("`{name}` cannot be {value:?}{cause}"));
        }
        words.push(word);
    }
    let Flags { cache_tokens, all_logits, model } = Flags::try_parse_from(words).map_err(|error| error.to_string())?;
    let options = Options { workload: Workload::Server { cache_tokens }, all_logits, ..Options::default() };
    Ok(model.options_with_prefix_cache(options)?)
}
