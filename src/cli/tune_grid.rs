//! `dsc tune --grid`: times every point of a grid, and writes a row for each.

use std::path::Path;

use dsc_tools::grid::{self, Grid, sweep};
use dsc_tools::workbench::Shape;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::Outcome;
use super::bench_kernel::{duration, options_for};
use super::flags::{ModelFlags, sharing_the_gpu};
use super::output::{counted, print, print_json, row, table};

const BAR: &str = "{wide_bar} {pos} of {len} points, {eta} left";

/// Times the grid at `path`, and adds its points to `csv`. `usual` has the sizes for the axes that the grid leaves out.
pub(super) fn main(flags: ModelFlags, path: &Path, csv: &Path, usual: Shape, as_json: bool) -> Outcome {
    let grid = Grid::read(path)?;
    let shapes = grid.shapes(usual);
    let model = flags.open(sharing_the_gpu(options_for(&shapes)))?;
    let bar = ProgressBar::new(0).with_style(ProgressStyle::with_template(BAR).expect("the template is valid"));
    let outcomes = sweep(&model, &grid, &shapes, csv, &mut |[done, all]| {
        bar.set_length(all as u64);
        bar.set_position(done as u64);
    });
    bar.finish_and_clear();
    let (outcomes, points) = (outcomes?, bar.position() as usize);
    if as_json {
        return print_json(&json!({"sweep": csv.display().to_string(), "points": points, "shapes": outcomes}));
    }
    let line = |grid::Outcome { block, variant, shape, seconds_before, seconds, is_stored }: &grid::Outcome| {
        let (change, stored) =
            (format!("{:+.1}%", 100.0 * (seconds / seconds_before - 1.0)), if *is_stored { "yes" } else { "no" });
        row![
            block,
            variant,
            shape.tokens,
            shape.depth,
            shape.batch,
            duration(*seconds_before),
            duration(*seconds),
            change,
            stored
        ]
    };
    let heading = row!["block", "with", "tokens", "depth", "batch", "before", "grid's best", "change", "stored"];
    let rows = Vec::from_iter([heading].into_iter().chain(outcomes.iter().map(line)));
    let times = if outcomes.is_empty() { "no point has a time\n".to_owned() } else { table(&rows, 2) };
    print(format_args!("{times}{} in {}; `dsc explain --sweep` draws them\n", counted(points, "point"), csv.display()))
}
