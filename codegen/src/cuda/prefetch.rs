//! Has a thread block ask the L2 cache for its first weights, or entries of a KV cache, as early as it knows where they
//! lie. Memory is then busy with them while the previous launch finishes, and while the block's prologue runs.

use std::collections::BTreeSet;

use dsc_passes::Switch;

use super::calls::is_wide;
use super::streams::entry_bytes;
use super::translate::{ALIGNMENT, Translator};
use crate::kernel::{Address, Composite, Dot, DotEncoded, EntrySet, Index, Item, Memory, Statement, Var, Whole};

/// The most rows in a block for which a matmul is bound by reading its weights.
pub(super) const FEW_ROWS: usize = 16;
/// A kernel prefetches no more than one part in so many of the L2 cache. Its neighbours need the rest.
const CACHE_SHARES: usize = 8;
const CACHE_LINE: usize = 128;

/// What a block can work out at the place where it prefetches, and how many more bytes it may ask for.
#[derive(Clone)]
struct Outlook {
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
            let mut outlook = Outlook { vars: [self.member()].into(), has_prologue_run, bytes };
            self.unless_empty("", &mut outlook, |this, outlook| this.prefetch_for(body, outlook));
        }
    }

    /// Emits a block, and takes it back if it asks for nothing.
    fn unless_empty(&mut self, header: &str, outlook: &mut Outlook, emit: impl FnOnce(&mut Self, &mut Outlook)) {
        let (start, bytes) = (self.body.len(), outlook.bytes);
        self.block(header, |this| emit(this, outlook));
        if outlook.bytes == bytes {
            self.body.truncate(start);
        }
    }

    fn prefetch_for(&mut self, statements: &[Statement], outlook: &mut Outlook) {
        for statement in statements {
            match statement {
                Statement::Let(var, index) if self.is_known(index, outlook) => {
                    self.lets(std::slice::from_ref(statement));
                    outlook.vars.insert(*var);
                }
                Statement::IfLess { left, right, then, .. }
                    if [left, right].iter().all(|it| self.is_known(it, outlook)) =>
                {
                    let header = format!("if ({} < {})", self.index(left), self.index(right));
                    self.unless_empty(&header, outlook, |this, outlook| this.prefetch_for(then, outlook));
                }
                Statement::Loop { var, start: Index::Constant(0), end, step: 1, body } => match *end {
                    Index::Constant(count) => self.prefetch_turns(*var, count, body, outlook),
                    Index::Item(Item::Rows) => self.prefetch_turns(*var, 1, body, outlook),
                    _ => {}
                },
                Statement::Composite(Composite { setup, whole: Whole::Attention(attention), .. })
                    if self.members > 1 =>
                {
                    self.prefetch_for(setup, outlook);
                    let share = outlook.bytes / attention.sets.len();
                    attention.sets.iter().for_each(|set| self.prefetch_entries(set, share, outlook));
                }
                _ => self.prefetch_weights(statement, outlook),
            }
        }
    }

    /// Prefetches for as many of a loop's first `count` turns as the outlook allows.
    fn prefetch_turns(&mut self, var: Var, count: usize, body: &[Statement], outlook: &mut Outlook) {
        let (start, before) = (self.body.len(), outlook.bytes);
        outlook.vars.insert(var);
        self.unless_empty("", outlook, |this, outlook| this.prefetch_for(body, outlook));
        if let each @ 1.. = before - outlook.bytes {
            let turns = count.min(before / each);
            outlook.bytes = before - turns * each;
            self.insert(start, |this| this.line(format!("for (int64 {var} = 0; {var} < {turns}; ++{var})")));
        }
    }

    fn prefetch_weights(&mut self, statement: &Statement, outlook: &mut Outlook) {
        let Some((first, [lines, len, stride])) = aligned_lines(statement) else { return };
        let bytes = if lines * len <= outlook.bytes { len } else { outlook.bytes / lines / CACHE_LINE * CACHE_LINE };
        if bytes > 0 && self.is_located(&first, outlook) {
            outlook.bytes -= lines * bytes;
            let first = self.pointer(&first);
            self.line(format!("if (block.first_row == 0) prefetch<{lines}, {bytes}>({first}, {stride});"));
        }
    }

    /// The members of a split group share out the first entries of a set, with a `share` of the outlook's bytes each.
    fn prefetch_entries(&mut self, EntrySet { count, keys, .. }: &EntrySet, share: usize, outlook: &mut Outlook) {
        let mut within = outlook.clone();
        within.vars.insert(keys.nth);
        let mut is_known = |step: &Statement| matches!(step, Statement::Let(var, index) if self.is_known(index, &within) && within.vars.insert(*var));
        let is_located = keys.steps.iter().all(&mut is_known) && self.is_located(&keys.address, &within);
        let (bytes, members) = (entry_bytes(keys), self.members);
        let most = share * members / bytes * self.setting.tiles / self.setting.items;
        if is_located && self.is_known(count, outlook) && bytes.is_multiple_of(ALIGNMENT) && most > 0 {
            outlook.bytes -= share;
            let count = self.index(count);
            self.line(format!("prefetch_entries<{members}, {bytes}>(at_most({count}, {most}), split_group.member,"));
            self.locator(keys, ");");
        }
    }

    fn is_located(&self, address: &Address, outlook: &Outlook) -> bool {
        let is_known = match &address.memory {
            Memory::Param(_) => true,
            Memory::Stacked(_, entry) => self.is_known(entry, outlook),
            Memory::Stage(_) => false,
        };
        is_known && self.is_known(&address.offset, outlook)
    }

    fn is_known(&self, index: &Index, outlook: &Outlook) -> bool {
        match index {
            Index::Constant(_) | Index::Item(_) => true,
            Index::Var(var) => outlook.vars.contains(var),
            Index::Binary(_, operands) => operands.iter().all(|operand| self.is_known(operand, outlook)),
            Index::Read(address) => {
                let is_filled = match address.memory {
                    Memory::Param(param) => self.setting.overlap.is_settled(param),
                    Memory::Stage(stage) => outlook.has_prologue_run && self.prologue_stages.contains(&stage),
                    Memory::Stacked(..) => false,
                };
                is_filled && self.is_known(&address.offset, outlook)
            }
        }
    }
}

/// If `statement` is a dot whose weights are lines of whole, aligned pieces: where the first lies, and their count,
/// their bytes and the bytes from one to the next.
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
