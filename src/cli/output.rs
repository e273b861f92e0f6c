//! Writing results and remarks. `println!` would panic on a closed pipe, so nothing here uses it.

use std::fmt::Display;
use std::io::{self, Write};
use std::iter;

use miette::Diagnostic;
use serde_json::Value;

use super::advice::advice;
use super::{Failure, Outcome};

/// Writes to standard output at once.
pub(super) fn print(text: impl Display) -> Outcome {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.to_string().as_bytes()).and_then(|()| stdout.flush()).map_err(Failure::Output)
}

pub(super) fn print_json(object: &Value) -> Outcome {
    print(format_args!("{object}\n"))
}

/// Writes a line to standard error.
pub(super) fn status(line: impl Display) {
    aside(&format!("{line}\n"));
}

/// Writes an error and its advice to standard error.
pub(super) fn complain(error: &dyn Diagnostic) {
    status(format_args!("error: {error}"));
    if let Some(help) = advice(error) {
        status(format_args!("  help: {help}"));
    }
}

/// Writes to standard error, and ignores a failure, as there is nowhere to report it.
pub(super) fn aside(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// A count and its noun, which takes an `s` unless the count is 1.
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Lines up `rows`. The first `text_columns` are flush left, and the rest, which hold numbers, flush right.
pub(super) fn table(rows: &[Vec<String>], text_columns: usize) -> String {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let width = |column| rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| cell.chars().count()).max();
    let widths: Vec<usize> = (0..columns).filter_map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = iter::zip(row, &widths).enumerate().map(|(column, (cell, &width))| match column < text_columns {
            true => format!("{cell:<width$}  "),
            false => format!("{cell:>width$}  "),
        });
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}

/// A row for [`table`], from cells of any types that display.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(super) use row;
