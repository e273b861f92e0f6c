//! The entry points of a program: the model itself, those of its drafter, and its vision tower.
//!
//! Each is a run of the program's calls. They share its globals, so a tensor passes from one to another through a cache
//! that both name.

use std::ops::Range;

use dsc_abi::vision::VisionTower;
use dsc_abi::{Entry, NativeDrafter};

use crate::{Call, Operand, Program};

/// The part of a program that guesses its next tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drafter {
    /// How the entry points are to be run.
    pub kind: NativeDrafter,
    /// Each of the [entry points](NativeDrafter::entries) after the main one.
    pub entries: Vec<EntryPoint>,
}

/// The part of a program that turns images into embeddings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vision {
    pub tower: VisionTower,
    pub entry: EntryPoint,
}

/// An entry point after the main one, whose calls go on until those of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryPoint {
    pub first_call: usize,
    /// The logits, or a vision tower's embeddings.
    pub output: Operand,
}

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

    /// For each entry point of a verified program, a program of that alone, with the same globals and blocks.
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
