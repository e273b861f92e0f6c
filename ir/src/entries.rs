//! The entry points of a program: the model itself, its drafter's, and its vision tower.
//!
//! Each is a run of the program's calls. They share its globals, so a tensor passes from one to another through a cache
//! that both name.

use std::ops::Range;

use dsc_abi::{Entry, NativeDrafter};

use crate::{Call, EntryPoint, Operand, Program};

impl Program {
    /// Each entry point, with its calls and its output. The main one comes first.
    pub fn entries(&self) -> impl Iterator<Item = (Entry, Range<usize>, Option<Operand>)> {
        let later = self.later_entries().map(|(entry, point)| (entry, point.first_call, Some(point.output)));
        let ends = later.clone().map(|(_, first, _)| first).chain([self.calls.len()]);
        let all = std::iter::once((Entry::Main, 0, self.output)).chain(later).zip(ends);
        all.map(|((entry, first, output), end)| (entry, first..end, output))
    }

    pub(crate) fn later_entries(&self) -> impl Iterator<Item = (Entry, EntryPoint)> + Clone {
        let drafts = self.drafter.iter().flat_map(|drafter| drafter.entries.iter().copied());
        let drafts = NativeDrafter::entries(self.drafter.as_ref().map(|it| it.kind))[1..].iter().copied().zip(drafts);
        drafts.chain(self.vision.map(|vision| (Entry::Vision, vision.entry)))
    }

    /// Splits a verified program into one program for each entry point. All keep the same globals and blocks.
    pub fn separated(&self) -> impl Iterator<Item = (Entry, Self)> {
        self.entries().map(|(entry, calls, output)| {
            let moved = |&operand: &Operand| match operand {
                Operand::Global(_) => operand,
                Operand::Result { call, index } => Operand::Result { call: call - calls.start, index },
            };
            let copy = |call: &Call| Call { block: call.block, operands: call.operands.iter().map(moved).collect() };
            let alone = Self {
                globals: self.globals.clone(),
                blocks: self.blocks.clone(),
                calls: self.calls[calls.clone()].iter().map(copy).collect(),
                output: output.as_ref().map(moved),
                layers: if entry == Entry::Main { self.layers.clone() } else { Vec::new() },
                layout: self.layout,
                drafter: None,
                vision: None,
                result_names: self.result_names.clone(),
            };
            (entry, alone)
        })
    }
}
