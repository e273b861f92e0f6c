//! Keeps the most used experts in memory, and reads the others from disk when they are chosen.
//!
//! If they were only mapped, the operating system would read a few pages at a time, and would let one prompt evict all
//! that decoding needs.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::{panic, slice, thread};

use dsc_abi::ExpertBudget;
use dsc_abi::executable::{Executable, Routing};
use dsc_checkpoint::{DIRECT_ALIGNMENT, DirectReader, Extent};

use super::program::Program;
use crate::error::{Error, Result};
use crate::experts::{Arrival, Directory, Experts, PoolStatistics, SavedDirectory, all_bytes, ids};
use crate::region::{Address, Paging, Region};
use crate::weights::Weights;

/// The most reads in flight. An SSD needs several to reach its full rate.
const READERS: usize = 8;

pub(super) struct Resident {
    experts: Experts,
    saved: SavedDirectory,
    memory: Region<u8>,
    reader: DirectReader,
    /// Where the experts' weights lie on disk, by the weight's index. Other weights have `None`.
    extents: Vec<Option<Extent>>,
    /// Where weights lie in `memory`, by the weight's index. A weight that is not resident has `None`.
    places: Vec<Option<Range<usize>>>,
}

fn experts_of(executable: &Executable, rank: usize) -> Experts {
    let room = |bytes: usize| bytes.next_multiple_of(DIRECT_ALIGNMENT) + DIRECT_ALIGNMENT;
    Experts::new(executable, rank, executable.loaded_experts(), room)
}

/// The least memory in which the experts of `executable` can be kept resident, which is room for any one layer's.
pub fn least_resident_bytes(executable: &Executable) -> u64 {
    Directory::with_room_for_a_layer(&experts_of(executable, 0).shapes(), 0).statistics().bytes
}

impl Resident {
    pub(super) fn new(executable: &Executable, weights: &Weights, budget: ExpertBudget) -> Result<Self> {
        let experts = experts_of(executable, weights.rank());
        let asked = budget.of(all_bytes(&experts.shapes()));
        let directory = Directory::with_room_for_a_layer(&experts.shapes(), asked);
        let bytes = directory.statistics().bytes;
        if bytes > asked {
            return Err(Error::TooFewResident { asked, least: least_resident_bytes(executable) });
        }
        let checkpoint = weights.checkpoint().ok_or(Error::ExpertsNotInFiles)?;
        let mut extents = vec![None; executable.weights.len()];
        for weight in
            executable.loaded_experts().concat().into_iter().flat_map(|it| weights.held(&executable.stacks[it]))
        {
            extents[weight] = Some(checkpoint.extent_of(weights.bytes(weight)).ok_or(Error::ExpertsNotInFiles)?);
        }
        Ok(Self {
            saved: SavedDirectory::open(directory, &experts, weights, Some("resident")),
            experts,
            memory: Region::new(bytes as usize, Paging::Huge, "resident experts")?,
            reader: checkpoint.direct_reader().map_err(Error::WeightsUnreadable)?,
            places: vec![None; extents.len()],
            extents,
        })
    }

    pub(super) fn statistics(&self) -> PoolStatistics {
        self.saved.directory.statistics()
    }

    /// Whether `weight` belongs to an expert, and so is read from this pool instead of from its mapped file.
    pub(super) fn manages(&self, weight: usize) -> bool {
        self.extents[weight].is_some()
    }

    /// The bytes of `weight`, if it is resident.
    pub(super) fn bytes(&self, weight: usize) -> Option<&[u8]> {
        Some(&self.memory[self.places[weight].clone()?])
    }

    /// Makes the chosen experts resident, and points `program` at them. No kernel may be running.
    pub(super) fn load(
        &mut self,
        routing: &Routing,
        choices: &[u8],
        program: &Program,
        weights: &Weights,
    ) -> Result<()> {
        let layer = self.experts.layer_of(routing);
        self.saved.record(layer, choices);
        let mut arrivals = Vec::new();
        for (arrival, evicted) in self.saved.directory.admit(layer, &self.experts.chosen(layer, ids(choices))) {
            arrivals.push(arrival);
            // No table is left with the address of a slot that holds something else.
            if let Some((layer, expert)) = evicted {
                for (stack, all, _) in self.experts.planes(layer) {
                    self.places[all[expert]] = None;
                    program.point(stack, expert, Address::of(weights.bytes(all[expert])));
                }
            }
        }
        if let Err(error) = self.read(&arrivals) {
            arrivals.into_iter().for_each(|arrival| self.saved.directory.abandon(arrival));
            return Err(error);
        }
        for arrival @ Arrival { expert, offset, .. } in arrivals {
            for (stack, all, place) in self.experts.planes(layer) {
                let start = offset + place.start + self.extent(all[expert]).lead();
                self.places[all[expert]] = Some(start..start + weights.bytes(all[expert]).len());
                program.point(stack, expert, self.memory.address().plus(start));
            }
            self.saved.directory.arrive(arrival);
        }
        Ok(())
    }

    fn read(&mut self, arrivals: &[Arrival]) -> Result<()> {
        let mut reads = Vec::new();
        for &Arrival { layer, expert, offset } in arrivals {
            for (_, all, place) in self.experts.planes(layer) {
                let start = self.memory.address().plus(offset + place.start);
                // SAFETY: each arrival has a slot of its own within the memory, which nothing else is using.
                reads.push((self.extent(all[expert]), unsafe { slice::from_raw_parts_mut(start.0, place.len()) }));
            }
        }
        let (helpers, queue) = (1..reads.len().min(READERS), Mutex::new(reads.into_iter()));
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || std::iter::from_fn(next).try_for_each(|(extent, target)| self.reader.read(extent, target));
        let outcome = thread::scope(|scope| {
            // The reads of a thread that cannot start are left to the others.
            let helpers: Vec<_> =
                helpers.filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
            let own = work();
            helpers
                .into_iter()
                .map(|it| it.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
                .fold(own, Result::and)
        });
        outcome.map_err(Error::WeightsUnreadable)
    }

    fn extent(&self, weight: usize) -> &Extent {
        self.extents[weight].as_ref().expect("every expert was found in its file")
    }
}
