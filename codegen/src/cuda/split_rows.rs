//! Has several thread blocks share one long row, where a row kernel has too few rows to fill the chip.
//!
//! Such a kernel often opens with work in which no column needs another, as the update of hyper-connections does before
//! their norm. The members of a split group each take some columns of that. The last to finish does the rest alone. No
//! sum crosses columns until then, so no bit changes.

use dsc_passes::Switch;

use super::THREADS;
use super::translate::Translator;
use crate::kernel::{Index, Memory, Routine, Statement, TileOp, Var, Window};

/// The fewest numbers whose work repays the fences and the atomic counter of a split group.
const LEAST_NUMBERS: usize = 8192;
const LEAST_MEMBERS: usize = 4;
/// A member's columns are a multiple of this, which keeps vectors aligned and gives no cache line two writers.
const COLUMN_STEP: usize = 64;

/// The columns that are this block's own, while the blocks of a split group share a row.
#[derive(Clone)]
pub(super) struct Share {
    pub(super) first: Index,
    pub(super) len: usize,
}

impl Share {
    pub(super) fn of(&self, window: &Window) -> Window {
        window.slice(window.shape.len() - 1, self.first.clone(), self.len)
    }
}

impl Translator<'_> {
    /// Emits the `body` of a row kernel, for its one row `var`, as the work of a split group if it suits one. Returns
    /// whether it has done so.
    pub(super) fn split_row(&mut self, var: Var, body: &[Statement]) -> bool {
        let Some(columns) = row_len(body).filter(|_| self.setting.uses(Switch::SplitRows)) else { return false };
        let (shared, rest) = body.split_at(columnwise(self.routine, body, columns));
        let divides = |members: &usize| columns.is_multiple_of(members * COLUMN_STEP);
        let members = (LEAST_MEMBERS..=self.setting.most_members.min(columns / THREADS)).rfind(divides);
        let Some(members) = members.filter(|_| numbers(self.routine, shared) >= LEAST_NUMBERS) else { return false };

        let (member, len) = (self.member(), columns / members);
        self.members = members;
        self.line(format!("const int64 {var} = 0;"));
        self.share = Some(Share { first: Index::from(member) * len, len });
        self.statements(shared);
        self.share = None;
        if !rest.is_empty() {
            self.line(format!("if (!split_group.is_last_of({members})) return;"));
            self.join_stages(|this| this.statements(rest));
        }
        true
    }

    /// The variable that says which member of its split group the block is.
    pub(super) fn member(&self) -> Var {
        Var(self.routine.vars)
    }

    /// The part of `window` that this block works on.
    pub(super) fn own_part(&self, window: &Window) -> Window {
        self.share.as_ref().map_or_else(|| window.clone(), |share| share.of(window))
    }
}

/// The length of the last axis of what `body` first loads.
fn row_len(body: &[Statement]) -> Option<usize> {
    let loaded = |statement: &Statement| match statement {
        Statement::Define(_, TileOp::Load(window)) => Some(window.shape.last().copied()),
        _ => None,
    };
    body.iter().find_map(loaded)?
}

/// The number of leading statements of `body` that treat its `columns` independently. Where they read a column that any
/// of them writes, they do so only to compute that same column.
fn columnwise(routine: &Routine, body: &[Statement], columns: usize) -> usize {
    let is_aligned = |Window { address, shape, strides }: &Window| {
        let is_outer = |axis: usize| shape[axis] == 1 || strides[axis].is_multiple_of(columns);
        let has_columns = shape.last() == Some(&columns) && strides.last() == Some(&1);
        has_columns && (0..shape.len() - 1).all(is_outer) && address.offset.divided_exactly(columns).is_some()
    };
    let is_written = |memory: &Memory| {
        body.iter().any(|statement| matches!(statement, Statement::Store(to, _) if to.address.memory == *memory))
    };
    let keeps_apart = |statement: &&Statement| match statement {
        // Indices are loaded from integers, and only stores of real numbers are accepted here.
        Statement::Let(..) => true,
        Statement::Store(to, _) => to.address.format.is_real() && is_aligned(to),
        Statement::Define(tile, _) if routine.tiles[tile.0].shape.last() != Some(&columns) => false,
        Statement::Define(_, TileOp::Load(from)) => {
            is_aligned(from) || from.strides.last() == Some(&0) && !is_written(&from.address.memory)
        }
        Statement::Define(_, TileOp::Reduce(_, axis, operand)) => axis + 1 < routine.tiles[operand.0].shape.len(),
        Statement::Define(_, TileOp::Map(..) | TileOp::Splat(_)) => true,
        _ => false,
    };
    body.iter().take_while(keeps_apart).count()
}

/// How many numbers `statements` store or reduce.
fn numbers(routine: &Routine, statements: &[Statement]) -> usize {
    let count = |statement: &Statement| match statement {
        Statement::Store(_, tile) | Statement::Define(_, TileOp::Reduce(_, _, tile)) => {
            routine.tiles[tile.0].shape.iter().product()
        }
        _ => 0,
    };
    statements.iter().map(count).sum()
}
