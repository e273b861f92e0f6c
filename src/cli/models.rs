//! `dsc models`: the built-in definitions.

use dsc_models::builtin::{self, Builtin};
use serde_json::json;

use super::Outcome;
use super::output::{print, print_json, row, table};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn main(args: Args) -> Outcome {
    if args.json {
        let entry = |model @ Builtin { name, description, .. }: &Builtin| {
            let source = model.source().to_string();
            json!({"name": name, "source": source, "description": description})
        };
        return print_json(&json!({"models": builtin::ALL.iter().map(entry).collect::<Vec<_>>()}));
    }
    let rows: Vec<_> = builtin::ALL.iter().map(|model| row![model.name, model.source(), model.description]).collect();
    print(table(&rows, 3))
}
