//! Has several thread blocks share the columns of a dot, where a kernel has too few tiles to fill the chip.
//!
//! A matmul with a matrix for each head has a tile for each head, and MLA may have only 16. No sum crosses columns, so
//! the members of the split group have nothing to tell each other, and no bit changes.

use dsc_passes::Switch;

use super::dots::MOST_LINES;
use super::epilogues::Epilogue;
use super::prefetch::FEW_ROWS;
use super::split_rows::Share;
use super::translate::Translator;
use crate::kernel::{Dot, DotEncoded, Index, Statement, Strided, TileOp};

/// The fewest columns that are worth a thread block. A transposed matrix needs more, as its columns are adjacent and a
/// few would not fill a cache line.
const LEAST_COLUMNS: usize = 16;
const LEAST_ADJACENT_COLUMNS: usize = 64;

impl Translator<'_> {
    /// Rewrites `body` as one member's share of it, if it is a dot and its epilogue and a split group would pay.
    pub(super) fn split_columns(&mut self, body: &[Statement]) -> Option<Vec<Statement>> {
        self.setting.uses(Switch::SplitColumns).then_some(())?;
        let Epilogue { store, .. } = Epilogue::of(body.first()?, &body[1..])?;
        let (output, is_transposed) = match &body[0] {
            Statement::Dot(dot) => (&dot.output, !dot.weights.is_adjacent(1)),
            Statement::DotEncoded(dot) => (&dot.output, dot.is_transposed),
            _ => unreachable!("it has an epilogue"),
        };
        let columns = output.first.shape[0];
        let is_across = |statement: &Statement| match statement {
            Statement::Define(_, TileOp::Load(from)) => from.shape.last() == Some(&columns),
            _ => true,
        };
        (store.before.iter().all(is_across) && store.to.shape.last() == Some(&columns)).then_some(())?;

        // Half of the chip stays free for the next launch, which may need whole multiprocessors to start early.
        let (most, least) = match self.setting.rows_per_block {
            ..=FEW_ROWS if is_transposed => (self.setting.most_members / 2, LEAST_ADJACENT_COLUMNS),
            ..=FEW_ROWS => (self.setting.most_members / 2, LEAST_COLUMNS),
            // Each member would repeat a prologue, which for many rows is long.
            _ if !self.routine.prologue.is_empty() || self.setting.items > self.setting.chip.multiprocessors => {
                return None;
            }
            _ => (columns / MOST_LINES, MOST_LINES),
        };
        let members = (2..=most).rfind(|members| columns.is_multiple_of(members * least))?;
        let len = columns / members;
        let first = Index::from(self.member()) * len;
        let own = |output: &Strided| output.map(|window| window.slice(0, 0, len));
        let dot = match body[0].clone() {
            Statement::Dot(dot) => Statement::Dot(Dot {
                weights: dot.weights.slice(0, first.clone(), len),
                output: own(&dot.output),
                ..dot
            }),
            Statement::DotEncoded(mut dot) => {
                let start = if is_transposed { &mut dot.first_column } else { &mut dot.first_row };
                *start = start.clone() + first.clone();
                Statement::DotEncoded(DotEncoded { output: own(&dot.output), ..dot })
            }
            _ => unreachable!("it has an epilogue"),
        };
        let Statement::Parallel { var, count, private, body: epilogue } = body[1].clone() else {
            unreachable!("it is an epilogue")
        };
        let (share, of_sums) = (Share { first, len }, Share { first: Index::ZERO, len });
        let narrowed = |statement| match statement {
            Statement::Define(tile, TileOp::Load(from)) => {
                let share = if from.address.memory == output.first.address.memory { &of_sums } else { &share };
                Statement::Define(tile, TileOp::Load(share.of(&from)))
            }
            Statement::Store(to, tile) => Statement::Store(share.of(&to), tile),
            other => other,
        };
        self.members = members;
        Some(vec![dot, Statement::Parallel { var, count, private, body: epilogue.into_iter().map(narrowed).collect() }])
    }
}
