//! Emits prefetches into the L2 cache, for a thread block's first weights or KV-cache entries, as early as their
//! addresses are known. Memory is then busy with them while the previous launch finishes, and while the block's
//! prologue runs.

use std::collections::BTreeSet;

use dsc_passes::Switch;

use super::calls::is_wide;
use super::streams::entry_bytes;
use super::translate::{ALIGNMENT, Translator};
use crate::kernel::{Address, Composite, Dot, DotEncoded, EntrySet, Index, Item, Memory, Statement, Var, Whole};

/// The most rows in a block for which a matmul is bound by reading its weights.
pub(super) const FEW_ROWS: usize = 16;
/// A kernel prefetches at most the size of the L2 cache divided by this. The kernels around it need the rest.
const CACHE_SHARES: usize = 8;
const CACHE_LINE: usize = 128;

/// The indices that are known at the point where a thread block prefetches, and how many more bytes it may ask for.
#[derive(Clone)]
struct PrefetchScope {
    vars: BTreeSet<Var>,
    has_prologue_run: bool,
    bytes: usize,
}

impl Translator<'_> {
    /// Emits the prefetches for `body`. Once the prologue has run, their addresses may depend on the stages that it has
    /// filled, such as the chosen experts.
    pub(super) fn prefetch(&mut self, body: &[Statement], has_prologue_run: bool) {
        if self.setting.uses(Switch::Prefetch) && self.setting.rows_per_block <= FEW_ROWS {
            let bytes = self.setting.chip.l2_bytes / CACHE_SHARES / (self.setting.tiles * self.members);
            let mut scope = PrefetchScope { vars: [self.member()].into(), has_prologue_run, bytes };
            self.unless_empty("", &mut scope, |this, scope| this.prefetch_for(body, scope));
        }
    }

    /// Emits a C++ block, and removes it again if it prefetches nothing.
    fn unless_empty(
        &mut self,
        header: &str,
        scope: &mut PrefetchScope,
        emit: impl FnOnce(&mut Self, &mut PrefetchScope),
    ) {
        let (start, bytes) = (self.body.len(), scope.bytes);
        self.block(header, |this| emit(this, scope));
        if scope.bytes == bytes {
            self.body.truncate(start);
        }
    }

    fn prefetch_for(&mut self, statements: &[Statement], scope: &mut PrefetchScope) {
        for statement in statements {
            match statement {
                Statement::Let(var, index) if self.is_known(index, scope) => {
                    self.lets(std::slice::from_ref(statement));
                    scope.vars.insert(*var);
                }
                Statement::IfLess { left, right, then, .. }
                    if [left, right].iter().all(|it| self.is_known(it, scope)) =>
                {
                    let header = format!("if ({} < {})", self.index(left), self.index(right));
                    self.unless_empty(&header, scope, |this, scope| this.prefetch_for(then, scope));
                }
                Statement::Loop { var, start: Index::Constant(0), end, step: 1, body } => match *end {
                    Index::Constant(count) => self.prefetch_loop(*var, count, body, scope),
                    Index::Item(Item::Rows) => self.prefetch_loop(*var, 1, body, scope),
                    _ => {}
                },
                Statement::Composite(Composite { setup, whole: Whole::Attention(attention), .. })
                    if self.members > 1 =>
                {
                    self.prefetch_for(setup, scope);
                    let share = scope.bytes / attention.sets.len();
                    attention.sets.iter().for_each(|set| self.prefetch_entries(set, share, scope));
                }
                _ => self.prefetch_weights(statement, scope),
            }
        }
    }

    /// Prefetches for as many of a loop's first `count` iterations as the remaining bytes allow.
    fn prefetch_loop(&mut self, var: Var, count: usize, body: &[Statement], scope: &mut PrefetchScope) {
        let (start, before) = (self.body.len(), scope.bytes);
        scope.vars.insert(var);
        self.unless_empty("", scope, |this, scope| this.prefetch_for(body, scope));
        if let each @ 1.. = before - scope.bytes {
            let iterations = count.min(before / each);
            scope.bytes = before - iterations * each;
            self.insert(start, |this| this.line(format!("for (int64 {var} = 0; {var} < {iterations}; ++{var})")));
        }
    }

    fn prefetch_weights(&mut self, statement: &Statement, scope: &mut PrefetchScope) {
        let Some((first, [lines, len, stride])) = aligned_lines(statement) else { return };
        let bytes = if lines * len <= scope.bytes { len } else { scope.bytes / lines / CACHE_LINE * CACHE_LINE };
        if bytes > 0 && self.is_located(&first, scope) {
            scope.bytes -= lines * bytes;
            let first = self.pointer(&first);
            self.line(format!("if (block.first_row == 0) prefetch<{lines}, {bytes}>({first}, {stride});"));
        }
    }

    /// Prefetches the first entries of a set, which the members of a split group share out. Each spends `share` of its
    /// remaining bytes.
    fn prefetch_entries(&mut self, EntrySet { count, keys, .. }: &EntrySet, share: usize, scope: &mut PrefetchScope) {
        let mut within = scope.clone();
        within.vars.insert(keys.nth);
        let mut is_known = |step: &Statement| match step {
            Statement::Let(var, index) => self.is_known(index, &within) && within.vars.insert(*var),
            _ => false,
        };
        let is_located = keys.steps.iter().all(&mut is_known) && self.is_located(&keys.address, &within);
        let (bytes, members) = (entry_bytes(keys), self.members);
        let most = share * members / bytes * self.setting.tiles / self.setting.items;
        if is_located && self.is_known(count, scope) && bytes.is_multiple_of(ALIGNMENT) && most > 0 {
            scope.bytes -= share;
            let count = self.index(count);
            self.line(format!("prefetch_entries<{members}, {bytes}>(at_most({count}, {most}), split_group.member,"));
            self.locator(keys, ");");
        }
    }

    fn is_located(&self, address: &Address, scope: &PrefetchScope) -> bool {
        let is_known = match &address.memory {
            Memory::Param(_) => true,
            Memory::Stacked(_, entry) => self.is_known(entry, scope),
            Memory::Stage(_) => false,
        };
        is_known && self.is_known(&address.offset, scope)
    }

    fn is_known(&self, index: &Index, scope: &PrefetchScope) -> bool {
        match index {
            Index::Constant(_) | Index::Item(_) => true,
            Index::Var(var) => scope.vars.contains(var),
            Index::Binary(_, operands) => operands.iter().all(|operand| self.is_known(operand, scope)),
            Index::Read(address) => {
                let is_filled = match address.memory {
                    Memory::Param(param) => self.setting.overlap.is_settled(param),
                    Memory::Stage(stage) => scope.has_prologue_run && self.prologue_stages.contains(&stage),
                    Memory::Stacked(..) => false,
                };
                is_filled && self.is_known(&address.offset, scope)
            }
        }
    }
}

/// Describes the weights of `statement`, if it is a dot and they are lines of aligned 16-byte pieces. Returns the
/// address of the first line, then the number of lines, the bytes of each, and the bytes from one to the next.
fn aligned_lines(statement: &Statement) -> Option<(Address, [usize; 3])> {
    match statement {
        Statement::Dot(Dot { weights, .. }) => {
            let (down, size) = (usize::from(!weights.is_adjacent(1)), weights.address.format.bytes());
            let (len, stride) = (weights.shape[1 - down], weights.strides[down]);
            is_wide(&weights.address, stride, len)
                .then(|| (weights.address.clone(), [weights.shape[down], len * size, stride * size]))
        }
        Statement::DotEncoded(
            dot @ DotEncoded { matrix, first_column: Index::Constant(0), is_transposed: false, .. },
        ) => {
            let stride = matrix.format.geometry().code_bytes(matrix.len);
            let offset = matrix.codes.offset.clone() + dot.first_row.clone() * stride;
            (stride.is_multiple_of(ALIGNMENT) && offset.is_multiple_of(ALIGNMENT))
                .then(|| (Address { offset, ..matrix.codes.clone() }, [dot.output.first.shape[0], stride, stride]))
        }
        _ => None,
    }
}
