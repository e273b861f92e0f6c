//! Allocates registers by linear scan, so that those which are never live together share a slot. PTX has thousands, and
//! the simulator is fast only while a warp's registers fit in the processor's cache.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::names::Content;
use crate::program::{Action, Input, Instruction, Slot};

/// The range of instructions in which a register may hold a value that is still needed.
#[derive(Clone, Copy)]
struct LiveRange {
    first: usize,
    last: usize,
    starts_with_write: bool,
}

/// Renumbers the slots of `code`. Returns what the first slots hold, and how many there are in all.
pub(super) fn compact(code: &mut [Instruction], contents: &[Content]) -> (Vec<Input>, usize) {
    let mut renamed = vec![0; contents.len()];
    let (mut inputs, mut registers) = (Vec::new(), Vec::new());
    for (old, range) in live_ranges(code, contents.len()).into_iter().enumerate() {
        match (contents[old], range) {
            (_, None) => {}
            (Content::Register(_), Some(range)) => registers.push((range.first, range.last, old)),
            (Content::Input(input), Some(_)) => {
                renamed[old] = inputs.len() as Slot;
                inputs.push(input);
            }
        }
    }
    registers.sort_unstable();
    let (mut count, mut free, mut busy) = (inputs.len(), Vec::new(), BinaryHeap::new());
    for (first, last, old) in registers {
        while let Some(&(Reverse(end), slot)) = busy.peek()
            && end < first
        {
            busy.pop();
            free.push(slot);
        }
        renamed[old] = free.pop().unwrap_or_else(|| {
            count += 1;
            count as Slot - 1
        });
        busy.push((Reverse(last), renamed[old]));
    }
    for instruction in code {
        for slot in instruction
            .slots
            .iter_mut()
            .chain(&mut instruction.many_slots)
            .chain(instruction.guard.as_mut().map(|(slot, _)| slot))
        {
            *slot = renamed[*slot as usize];
        }
    }
    (inputs, count)
}

fn live_ranges(code: &[Instruction], count: usize) -> Vec<Option<LiveRange>> {
    let mut live_ranges = vec![None; count];
    let (mut targets, mut loops) = (Vec::new(), Vec::new());
    for (at, instruction) in code.iter().enumerate() {
        let slots = if instruction.many_slots.is_empty() { &instruction.slots[..] } else { &instruction.many_slots };
        let (results, sources) = slots.split_at(instruction.results.into());
        let reads = sources.iter().copied().chain(instruction.guard.map(|(slot, _)| slot)).map(|slot| (slot, false));
        for (slot, starts_with_write) in reads.chain(results.iter().map(|&slot| (slot, instruction.guard.is_none()))) {
            live_ranges[slot as usize].get_or_insert(LiveRange { first: at, last: at, starts_with_write }).last = at;
        }
        if let Action::Branch(target) = instruction.action {
            targets.push(target);
            loops.extend((target <= at).then_some((target, at)));
        }
    }
    targets.sort_unstable();
    let nests = merge(loops);
    for range in live_ranges.iter_mut().flatten() {
        let targets_up_to = |at| targets.partition_point(|&target| target <= at);
        // Unless every path to its uses passes its write, the value may be carried round any loop that it overlaps.
        if !range.starts_with_write || targets_up_to(range.first) != targets_up_to(range.last) {
            for &(start, end) in &nests {
                if start <= range.last && range.first <= end {
                    (range.first, range.last) = (range.first.min(start), range.last.max(end));
                }
            }
        }
    }
    live_ranges
}

fn merge(mut ranges: Vec<(usize, usize)>) -> Vec<(usize, usize)> {
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        if overlaps {
            kept.1 = kept.1.max(next.1);
        }
        overlaps
    });
    ranges
}
