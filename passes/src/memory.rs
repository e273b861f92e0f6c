//! The static memory plan: an offset in the arena for each buffer, such that no two live buffers overlap.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use dsc_abi::executable::{Buffer, BufferId, Contents};
use dsc_ir::{Class, Input, Type};

use crate::{Invocation, Location, Plan, Transfer};

/// The alignment of buffers: a cache line, so that two buffers never share one.
const ALIGNMENT: usize = 64;

/// A fault in a memory plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the memory plan lets {0} and {1} overlap while both are live")]
pub struct Overlap(BufferId, BufferId);

impl Plan {
    /// The size of an arena that holds all its buffers.
    pub fn arena_bytes(&self) -> usize {
        extent(&self.buffers)
    }

    /// Moves all its buffers out of the first `taken` bytes of the arena.
    pub(crate) fn move_buffers_past(&mut self, taken: usize) {
        let start = taken.next_multiple_of(ALIGNMENT);
        self.buffers.iter_mut().for_each(|it| it.bytes = it.bytes.start + start..it.bytes.end + start);
    }

    /// The most bytes that are live during any one launch: no arena can be smaller.
    pub fn peak_live_bytes(&self) -> usize {
        let live = |launch| self.buffers.iter().filter(move |buffer| buffer.live.contains(&launch));
        (0..self.launches.len()).map(|launch| live(launch).map(|buffer| buffer.bytes.len()).sum()).max().unwrap_or(0)
    }
}

/// Describes the buffer that holds a value of this type.
pub(crate) fn contents(ty: &Type) -> Contents {
    match ty.class {
        Class::Rows(rows) => {
            Contents::Rows { dim: rows.dim, fan_out: rows.fan_out(), format: ty.format, shape: ty.shape.clone() }
        }
        Class::Groups(dim) => Contents::Sort { dim, top_k: ty.shape[0], groups: ty.shape[1] },
        Class::Fixed | Class::Stack(_) | Class::Cache(_) => unreachable!("these are globals"),
    }
}

/// Gives each buffer its offset, in as small an arena as it finds. `needs` has each buffer's contents and number of
/// rows.
pub(crate) fn place(
    needs: Vec<(Contents, usize)>,
    launches: &[Vec<Invocation>],
    transfers: &[(usize, Transfer)],
    inputs: &[(Input, BufferId)],
    output: Option<BufferId>,
) -> Vec<Buffer> {
    let sizes: &Vec<usize> = &needs.iter().map(|(contents, rows)| contents.bytes(*rows)).collect();
    let mut lives: Vec<Option<RangeInclusive<usize>>> = vec![None; sizes.len()];
    let mut touch = |id: BufferId, launch| {
        lives[id.0] = Some(lives[id.0].as_ref().map_or(launch, |life| *life.start())..=launch);
    };
    inputs.iter().for_each(|&(_, id)| touch(id, 0));
    let mut transfers = transfers.iter().peekable();
    for (launch, invocations) in launches.iter().enumerate() {
        while let Some((_, transfer)) = transfers.next_if(|(after, _)| *after == launch) {
            transfer.buffers().into_iter().for_each(|id| touch(id, launch));
        }
        for location in invocations.iter().flat_map(|invocation| invocation.inputs.iter().chain(&invocation.outputs)) {
            if let Location::Buffer(id) = *location {
                touch(id, launch);
            }
        }
    }
    output.into_iter().for_each(|output| touch(output, launches.len()));

    let unplaced = |((contents, _), live): (_, Option<_>)| Buffer {
        contents,
        bytes: 0..0,
        live: live.expect("a kernel writes every buffer"),
    };
    let buffers: Vec<Buffer> = needs.into_iter().zip(lives).map(unplaced).collect();

    // No one order suits all lifetimes, and trying a few is cheap.
    let span = |index: usize| buffers[index].live.end() - buffers[index].live.start() + 1;
    let priorities: [&dyn Fn(usize) -> usize; 4] =
        [&|index| sizes[index], &|index| sizes[index] * span(index), &span, &|index| *buffers[index].live.end()];
    let placements = priorities.map(|priority| {
        let mut order: Vec<usize> = (0..sizes.len()).collect();
        order.sort_by_key(|&index| Reverse((priority(index), sizes[index])));
        first_fit(buffers.clone(), sizes, order)
    });
    placements.into_iter().min_by_key(|placed| extent(placed)).expect("there are four")
}

fn extent(buffers: &[Buffer]) -> usize {
    buffers.iter().map(|buffer| buffer.bytes.end).max().unwrap_or(0)
}

/// Puts each buffer in the lowest gap that is free for its whole life.
fn first_fit(mut buffers: Vec<Buffer>, sizes: &[usize], order: Vec<usize>) -> Vec<Buffer> {
    for index in order {
        let neighbours = buffers.iter().filter(|other| other.is_live_with(&buffers[index]));
        let mut taken: Vec<Range<usize>> = neighbours.map(|other| other.bytes.clone()).collect();
        taken.sort_by_key(|range| range.start);
        let mut start = 0;
        for range in taken {
            if start + sizes[index] <= range.start {
                break;
            }
            start = start.max(range.end.next_multiple_of(ALIGNMENT));
        }
        buffers[index].bytes = start..start + sizes[index];
    }
    buffers
}

/// Checks that no two buffers share a byte while both are live.
pub(crate) fn verify(buffers: &[Buffer]) -> Result<(), Overlap> {
    for (index, a) in buffers.iter().enumerate() {
        let clashes = |b: &Buffer| a.is_live_with(b) && a.bytes.start < b.bytes.end && b.bytes.start < a.bytes.end;
        if let Some(earlier) = buffers[..index].iter().position(clashes) {
            return Err(Overlap(BufferId(earlier), BufferId(index)));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verifier_allows_reuse_and_finds_overlap() {
        let contents = Contents::Sort { dim: dsc_ir::TokenDim::Tokens, top_k: 1, groups: 1 };
        let buffer = |bytes, live| Buffer { contents: contents.clone(), bytes, live };
        let mut buffers = vec![buffer(0..64, 0..=1), buffer(64..128, 1..=2), buffer(0..64, 2..=3)];
        assert_eq!(verify(&buffers), Ok(()));
        buffers[2].bytes = 0..65;
        assert_eq!(verify(&buffers), Err(Overlap(BufferId(1), BufferId(2))));
        buffers[2] = buffer(0..64, 1..=3);
        assert_eq!(verify(&buffers), Err(Overlap(BufferId(0), BufferId(2))));
    }
}
