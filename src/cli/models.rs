//! `dsc models`: the built-in definitions.

use dsc_models::builtin::{self, Builtin};
use serde_json::json;

use super::Outcome;
use super::output::{print, print_json, row, table};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print this built-in model as a model.toml to start from
    name: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn main(args: Args) -> Outcome {
    let entry = |model: &Builtin| json!({"name": model.name, "source": model.source().to_string(), "description": model.description});
    match (args.name.as_deref().map(dsc_driver::find_builtin).transpose()?, args.json) {
        (Some(model), false) => print(model.text),
        (Some(model), true) => {
            let mut entry = entry(model);
            entry["model_toml"] = model.text.into();
            print_json(&entry)
        }
        (None, true) => print_json(&json!({"models": builtin::all().into_iter().map(entry).collect::<Vec<_>>()})),
        (None, false) => {
            let rows: Vec<_> = builtin::all().iter().map(|it| row![it.name, it.source(), it.description]).collect();
            print(table(&rows, 3))
        }
    }
}
