//! The static memory plan: an offset in the arena for each buffer, such that no two live buffers overlap.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use dsc_ir::{Class, Type, entity};

use crate::{Invocation, Location, Plan, Transfer};

/// A cache line, so that two buffers never share one.
const ALIGNMENT: usize = 64;

entity!(
    /// A value that one kernel leaves in the arena for others.
    BufferId,
    "b"
);

/// A buffer's place in the arena and in time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub bytes: Range<usize>,
    /// From the launch that writes it to the last that reads it. A transfer counts as part of the launch before it.
    pub live: RangeInclusive<usize>,
}

/// A fault in a memory plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the memory plan lets {0} and {1} overlap while both are live")]
pub struct Overlap(BufferId, BufferId);

impl Buffer {
    fn meets_in_time(&self, other: &Self) -> bool {
        self.live.start() <= other.live.end() && other.live.start() <= self.live.end()
    }
}

impl Plan {
    /// The size of an arena that holds all its buffers.
    pub fn arena_bytes(&self) -> usize {
        extent(&self.buffers)
    }

    /// The most bytes that are live during any one launch: no arena can be smaller.
    pub fn peak_live_bytes(&self) -> usize {
        let live = |launch| self.buffers.iter().filter(move |buffer| buffer.live.contains(&launch));
        (0..self.launches.len()).map(|launch| live(launch).map(|buffer| buffer.bytes.len()).sum()).max().unwrap_or(0)
    }
}

/// The size of a buffer for up to `rows` rows.
pub(crate) fn buffer_bytes(ty: &Type, rows: usize) -> usize {
    match ty.class {
        // The start of each group and the end of the last, then the permutation and its inverse.
        Class::Groups(_) => ty.format.bytes() * (ty.shape[1] + 1 + 2 * rows * ty.shape[0]),
        _ => rows * ty.bytes(),
    }
}

/// Places buffers of these sizes in as small an arena as it finds.
pub(crate) fn place(
    sizes: &[usize],
    launches: &[Vec<Invocation>],
    transfers: &[(usize, Transfer)],
    output: BufferId,
) -> Vec<Buffer> {
    let mut lives: Vec<Option<RangeInclusive<usize>>> = vec![None; sizes.len()];
    let mut touch = |id: BufferId, launch| {
        lives[id.0] = Some(lives[id.0].as_ref().map_or(launch, |life| *life.start())..=launch);
    };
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
    touch(output, launches.len());

    let unplaced = |live: Option<_>| Buffer { bytes: 0..0, live: live.expect("a kernel writes every buffer") };
    let buffers: Vec<Buffer> = lives.into_iter().map(unplaced).collect();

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
        let neighbours = buffers.iter().filter(|other| other.meets_in_time(&buffers[index]));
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
        let clashes = |b: &Buffer| a.meets_in_time(b) && a.bytes.start < b.bytes.end && b.bytes.start < a.bytes.end;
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
        let buffer = |bytes, live| Buffer { bytes, live };
        let mut buffers = vec![buffer(0..64, 0..=1), buffer(64..128, 1..=2), buffer(0..64, 2..=3)];
        assert_eq!(verify(&buffers), Ok(()));
        buffers[2].bytes = 0..65;
        assert_eq!(verify(&buffers), Err(Overlap(BufferId(1), BufferId(2))));
        buffers[2] = buffer(0..64, 1..=3);
        assert_eq!(verify(&buffers), Err(Overlap(BufferId(0), BufferId(2))));
    }
}
