//! `dsc cache`: what dsc keeps between runs.

use std::path::Path;

use clap::Subcommand;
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
    /// Remove files that dsc keeps; finished downloads and other programs' files stay
    Clear {
        /// What to remove
        #[arg(value_name = "KIND", default_values = ["artifacts", "weights", "digests", "usage"])]
        kinds: Vec<Kind>,
    },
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
            let row = |group: &[Entry]| {
                let (entry, bytes) = (&group[0], DecimalBytes(total_bytes(group)));
                let name = entry.path().strip_prefix(&folder).unwrap_or(entry.path());
                match entry.kind() {
                    Kind::Digests => row!["digests/", counted(group.len(), "digest"), bytes],
                    _ => row![name.display(), entry.description(), bytes],
                }
            };
            // Digests are many and tiny, so they share one row.
            let groups = entries.chunk_by(|one, next| [one.kind(), next.kind()] == [Kind::Digests; 2]);
            let rows: Vec<_> = groups.map(row).collect();
            print(format_args!("{}{} in {}\n", table(&rows, 2), summary(&entries), places(&entries, &folder)))
        }
        Action::Clear { kinds } => {
            let is_chosen = |entry: &Entry| kinds.contains(&entry.kind());
            let (chosen, kept): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_chosen);
            let (mut removed, mut failures) = (Vec::new(), Vec::new());
            for entry in chosen {
                match entry.remove() {
                    Ok(()) => removed.push(entry),
                    Err(failure) => failures.push(failure),
                }
            }
            print(format_args!("removed {} from {}\n", summary(&removed), places(&removed, &folder)))?;
            if kept.iter().any(|entry| entry.kind() == Kind::Tuning) {
                status("note: tuning results are kept; `dsc cache clear tuning` removes them");
            }
            if kept.iter().any(|entry| entry.kind() == Kind::Downloads) {
                status("note: unfinished downloads are kept; `dsc cache clear downloads` removes them");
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

/// Names the places that hold `entries`: the `folder` of dsc's own cache, and perhaps the Hugging Face cache.
fn places(entries: &[Entry], folder: &Path) -> String {
    let has_downloads = entries.iter().any(|entry| entry.kind() == Kind::Downloads);
    format!("{}{}", folder.display(), if has_downloads { " and the Hugging Face cache" } else { "" })
}

fn summary(entries: &[Entry]) -> String {
    format!("{} ({})", counted(entries.len(), "file"), DecimalBytes(total_bytes(entries)))
}
