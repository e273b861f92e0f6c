//! Gives each matrix of a kernel's dots a thread block of its own, such as each of a token's chosen experts.
//!
//! A tile with all matrices is a long work item, and a chip cannot share a few of those out evenly. Where nothing
//! combines the matrices' results, the members of the split group have nothing to tell each other, and no bit changes.

use dsc_passes::Switch;

use super::prefetch::FEW_ROWS;
use super::tiles::PlainStore;
use super::translate::Translator;
use crate::kernel::{Dot, DotEncoded, Index, Item, Memory, Statement, TileOp, Window};

/// A kernel with at most this many work items for each multiprocessor has too few to share out evenly.
const FEW_WAVES: usize = 2;

/// Where a loop of dots leaves its sums: a row of `columns` for each of its matrices.
struct Sums {
    memory: Memory,
    matrices: usize,
    columns: usize,
}

impl Translator<'_> {
    /// Rewrites `body` as one member's share of it, if it is loops of dots and then an element-wise store of their
    /// sums.
    pub(super) fn split_matrices(&mut self, body: &[Statement]) -> Option<Vec<Statement>> {
        let has_few_items = self.setting.items <= FEW_WAVES * self.setting.chip.multiprocessors;
        (self.setting.uses(Switch::SplitColumns) && self.setting.rows_per_block <= FEW_ROWS && has_few_items)
            .then_some(())?;
        let (Statement::Parallel { var, count, private, body: epilogue }, loops) = body.split_last()? else {
            return None;
        };
        let (member, store) = (Index::from(self.member()), PlainStore::of(epilogue)?);
        let (mut shared, sums): (Vec<_>, Vec<_>) =
            loops.iter().map(|it| one_iteration(it, &member)).collect::<Option<_>>()?;
        let matrices = sums.first()?.matrices;
        let has_row_for_each = |window: &Window| match sums.iter().find(|it| it.memory == window.address.memory) {
            Some(it) => window.shape == [matrices, it.columns] && window.strides == [it.columns, 1],
            None => matches!(window.shape[..], [rows, _] if rows == matrices),
        };
        let loads = store.before.iter().filter_map(|statement| match statement {
            Statement::Define(_, TileOp::Load(from)) => Some(from),
            _ => None,
        });
        (sums.iter().all(|it| it.matrices == matrices) && loads.chain([store.to]).all(has_row_for_each))
            .then_some(())?;

        let own = |window: &Window| window.slice(0, member.clone(), 1);
        let narrowed = |statement: &Statement| match statement {
            Statement::Define(tile, TileOp::Load(from)) => Statement::Define(*tile, TileOp::Load(own(from))),
            Statement::Store(to, tile) => Statement::Store(own(to), *tile),
            other => other.clone(),
        };
        let body = epilogue.iter().map(narrowed).collect();
        shared.push(vec![Statement::Parallel { var: *var, count: count.clone(), private: private.clone(), body }]);
        self.members = matrices;
        Some(shared.concat())
    }
}

/// Reduces a loop of dots, which may lie in a loop over the rows, to its `nth` iteration. Also returns where its sums
/// go.
fn one_iteration(statement: &Statement, nth: &Index) -> Option<(Vec<Statement>, Sums)> {
    let Statement::Loop { var, start: Index::Constant(0), end, step: 1, body } = statement else { return None };
    match (end, &body[..]) {
        (Index::Item(Item::Rows), [inner]) => {
            let (body, sums) = one_iteration(inner, nth)?;
            Some((vec![Statement::Loop { var: *var, start: Index::ZERO, end: end.clone(), step: 1, body }], sums))
        }
        (
            &Index::Constant(matrices),
            [dot @ (Statement::Dot(Dot { output, .. }) | Statement::DotEncoded(DotEncoded { output, .. }))],
        ) => {
            let Window { address, shape, .. } = &output.first;
            let sums = Sums { memory: address.memory.clone(), matrices, columns: shape[0] };
            let is_staged = matches!(sums.memory, Memory::Stage(_));
            is_staged.then(|| (vec![Statement::Let(*var, nth.clone()), dot.clone()], sums))
        }
        _ => None,
    }
}
