//! Decides where a dot's sums go: to a stage of their own, to the shared memory that its operands have left, or
//! straight from registers through the kernel's epilogue.

use std::iter::once;

use super::numbers::{number_type, rounded};
use super::tiles::PlainStore;
use super::translate::Translator;
use crate::kernel::{Dot, DotEncoded, Index, Item, Memory, Statement, TileOp, Var, Window, merged_axes};

/// A kernel's last loop over the rows, if each element that it stores needs only the dot's sum at the same place.
#[derive(Clone, Copy)]
pub(super) struct Epilogue<'s> {
    row: Var,
    pub(super) store: PlainStore<'s>,
}

impl<'s> Epilogue<'s> {
    /// The epilogue that `rest`, the statements after `dot`, make up, or `None` if they are anything else.
    pub(super) fn of(dot: &Statement, rest: &'s [Statement]) -> Option<Self> {
        let [Statement::Parallel { var, count: count @ Index::Item(Item::Rows), body, .. }] = rest else {
            return None;
        };
        let (Statement::Dot(Dot { output, rows, .. }) | Statement::DotEncoded(DotEncoded { output, rows, .. })) = dot
        else {
            return None;
        };
        let store = PlainStore::of(body)?;
        let sums = output.row((*var).into());
        let mut reads = store.before.iter().filter_map(|statement| match statement {
            Statement::Define(_, TileOp::Load(from)) if from.address.memory == sums.address.memory => Some(from),
            _ => None,
        });
        let is_in_place = |from: &Window| {
            let is_whole = from.shape.iter().product::<usize>() == sums.shape[0];
            let is_in_order = merged_axes(&[from]).iter().all(|axis| axis.strides == [1]);
            is_whole && is_in_order && from.address == sums.address
        };
        let suits = rows == count && reads.next().is_some_and(is_in_place) && reads.all(is_in_place);
        suits.then_some(Self { row: *var, store })
    }
}

/// Whether `statements` call none of the templates that use the room.
fn leave_room_alone(statements: &[Statement]) -> bool {
    statements.iter().all(|statement| match statement {
        Statement::Loop { body, .. } | Statement::Parallel { body, .. } => leave_room_alone(body),
        Statement::IfLess { then, otherwise, .. } => leave_room_alone(then) && leave_room_alone(otherwise),
        Statement::Let(..) | Statement::Define(..) | Statement::Store(..) | Statement::Pack { .. } => true,
        _ => false,
    })
}

impl Translator<'_> {
    /// Moves a dot's `sums` into the room, where its operands were, if they fit `free_bytes` and the `rest` of the work
    /// item is element-wise. Returns whether it has.
    ///
    /// The epilogue then runs as a short loop over vectors. From registers, it would need separate code for each number
    /// of a large tile, with scalar loads and stores.
    pub(super) fn keep_in_room(&mut self, sums: &Window, free_bytes: usize, rest: &[Statement]) -> bool {
        let is_last = matches!(rest, [Statement::Parallel { count: Index::Item(Item::Rows), .. }]);
        match sums.address.memory {
            Memory::Stage(stage) if is_last && leave_room_alone(rest) => self.move_to_room(stage, free_bytes),
            _ => false,
        }
    }

    /// Ends a call of the prelude's `multiply` with its last two arguments, which finish a sum and store it. Without an
    /// `epilogue`, the sums go to `sums`, with `row_stride` between rows. `counter` declares the index of the dot in
    /// its loop, if there is one.
    pub(super) fn finish_sums(&mut self, sums: &Window, row_stride: usize, counter: &str, epilogue: Option<Epilogue>) {
        let Some(Epilogue { row, store }) = epilogue else {
            self.note_write(&sums.address);
            let element = self.element(&sums.address, &format!("(row * {row_stride} + e)"));
            let store = format!("LAMBDA(int64{counter}, int row, int e, float value) {{ {element} = value; }}");
            return self.line(format!("}}, Unchanged{{}}, {store});"));
        };
        self.define_all(store.before);
        self.note_write(&store.to.address);
        let windows: Vec<Window> = once(store.to.clone()).chain(self.loads_for(store.tile)).collect();
        let (axes, lets) = (merged_axes(&windows.iter().collect::<Vec<_>>()), store.lets());

        self.line(format!("}}, LAMBDA(int64 {row}, int e, float sum) {{"));
        self.indented(1, |this| {
            this.lets(&lets);
            let offsets = this.offsets(&axes, windows.len());
            this.sums = Some(sums.address.memory.clone());
            this.evaluate(store.tile, &offsets[1..], 1, |value| {
                format!("return {};", rounded(store.to.address.format, value))
            });
            this.sums = None;
        });
        self.line(format!("}}, LAMBDA(int64, int64 {row}, int e, {} value) {{", number_type(store.to.address.format)));
        self.indented(1, |this| {
            this.lets(&lets);
            let offsets = this.offsets(&axes, windows.len());
            let element = this.element_at(&store.to.address, &offsets[0]);
            this.line(format!("{element} = value;"));
        });
        self.line("});");
    }
}
