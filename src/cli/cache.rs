//! `dsc cache`: what dsc keeps between runs.

use clap::{Subcommand, ValueEnum};
use dsc_driver::cache::{self, Entry, Kind};
use indicatif::DecimalBytes;
use serde_json::json;

use super::Outcome;
use super::output::{counted, print, print_json, row, status, table};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Show each file that dsc keeps, and its size
    List {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Remove files that dsc keeps; downloads and other programs' files stay
    Clear {
        /// What to remove
        #[arg(value_name = "KIND", default_values = ["artifacts", "weights"])]
        kinds: Vec<KindName>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum KindName {
    /// Compiled models
    Artifacts,
    /// Quantised weights
    Weights,
    /// What `dsc tune` has measured
    Tuning,
}

impl From<KindName> for Kind {
    fn from(name: KindName) -> Self {
        match name {
            KindName::Artifacts => Self::Artifacts,
            KindName::Weights => Self::Weights,
            KindName::Tuning => Self::Tuning,
        }
    }
}

pub(super) fn main(args: Args) -> Outcome {
    let folder = cache::folder()?;
    let entries = cache::entries(&folder)?;
    match args.action {
        Action::List { json: true } => {
            let entry = |entry: &Entry| {
                let (path, description) = (entry.path().to_string_lossy(), entry.description());
                json!({"kind": entry.kind(), "path": path, "bytes": entry.bytes(), "description": description})
            };
            let (total, entries) = (total_bytes(&entries), entries.iter().map(entry).collect::<Vec<_>>());
            print_json(&json!({"folder": folder.to_string_lossy(), "total_bytes": total, "entries": entries}))
        }
        Action::List { json: false } => {
            let row = |entry: &Entry| {
                let name = entry.path().strip_prefix(&folder).unwrap_or(entry.path());
                row![name.display(), entry.description(), DecimalBytes(entry.bytes())]
            };
            let rows: Vec<_> = entries.iter().map(row).collect();
            print(format_args!("{}{} in {}\n", table(&rows, 2), summary(&entries), folder.display()))
        }
        Action::Clear { kinds } => {
            let is_chosen = |entry: &Entry| kinds.iter().any(|&name| entry.kind() == name.into());
            let (chosen, kept): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_chosen);
            let (mut removed, mut failures) = (Vec::new(), Vec::new());
            for entry in chosen {
                match entry.remove() {
                    Ok(()) => removed.push(entry),
                    Err(failure) => failures.push(failure),
                }
            }
            print(format_args!("removed {} from {}\n", summary(&removed), folder.display()))?;
            if kept.iter().any(|entry| entry.kind() == Kind::Tuning) {
                status("note: tuning results are kept; `dsc cache clear tuning` removes them");
            }
            let last = failures.pop();
            failures.iter().for_each(|failure| status(format_args!("error: {failure}")));
            last.map_or(Ok(()), |failure| Err(failure.into()))
        }
    }
}

fn total_bytes(entries: &[Entry]) -> u64 {
    entries.iter().map(Entry::bytes).sum()
}

fn summary(entries: &[Entry]) -> String {
    format!("{} ({})", counted(entries.len(), "file"), DecimalBytes(total_bytes(entries)))
}
