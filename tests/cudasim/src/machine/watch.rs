//! Shows each access to the race detectors and the counters.

use super::access::{Site, Spaces, Target};
use super::races::{Kind, Race, Touch};
use super::{Fault, global};
use crate::error::Status;
use crate::lanes::each;
use crate::program::Access;
use crate::ptx::Space;

/// How much of a block is simulated.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fidelity {
    Full,
    /// Tensor cores compute nothing and no races are looked for, which leaves all counts as they are.
    Conflicts,
    /// Even bank conflicts are not counted, as that is slow.
    Counting,
}

impl Spaces<'_> {
    /// Shows an access to the race detector of its space. `agree` tells whether two lanes write the same value.
    #[inline(always)]
    pub(super) fn watch(
        &mut self,
        at: Site,
        kind: Kind,
        target: &Target,
        access: &Access,
        agree: impl Fn(usize, usize) -> bool,
    ) -> Result<(), Fault> {
        self.shared_is_dirty |= target.space == Space::Shared;
        match target.space {
            _ if self.fidelity != Fidelity::Full => Ok(()),
            Space::Global => self.watch_global(at, kind, target, access),
            Space::Shared => {
                let start = (target.host.addr() - self.shared.as_ptr().addr()) as u32;
                let touch = Touch {
                    warp: at.warp as u32,
                    lanes: target.lanes,
                    line: at.instruction.line,
                    offsets: each(|lane| start + target.offsets[lane] as u32),
                    bytes: access.bytes() as u32,
                };
                self.races.touch(kind, &touch, agree).map_err(|race| self.report(&race, touch.offsets[race.lane]))
            }
            _ => Ok(()),
        }
    }

    fn watch_global(&mut self, at: Site, kind: Kind, target: &Target, access: &Access) -> Result<(), Fault> {
        let (start, _) = self.tags.origin(target.start);
        let touch = global::Touch {
            kind,
            order: access.order,
            warp: at.warp,
            lanes: target.lanes,
            line: at.instruction.line,
            tensor: start..start + target.bytes,
            offsets: &target.offsets,
            bytes: access.bytes() as u64,
        };
        self.global_races.borrow_mut().touch(&mut self.clock, &touch).map_err(|(lane, other)| {
            let (offset, owner) = (target.offsets[lane], self.tags.describe(target.start));
            Fault::new(Status::LaunchFailed, lane, format!("global-memory race at offset {offset} of {owner}: {other}"))
        })
    }

    #[inline(always)]
    pub(super) fn count(&mut self, at: Site, kind: Kind, target: &Target, access: &Access) {
        let (Some(counts), bytes) = (&mut self.counts, access.bytes() as u64) else { return };
        match (target.space, kind) {
            (Space::Shared, _) if self.fidelity == Fidelity::Counting => {}
            (Space::Shared, _) => counts.touch_shared(at.instruction.line, target.lanes, &target.offsets, bytes),
            (Space::Global, Kind::Read) => {
                let (start, param) = self.tags.origin(target.start);
                counts.read_global(param, target.lanes, target.offsets.map(|offset| start + offset), bytes);
            }
            (Space::Global, _) => counts.totals.written_bytes += u64::from(target.lanes.count_ones()) * bytes,
            _ => {}
        }
    }

    #[cold]
    fn report(&self, race: &Race, offset: u32) -> Fault {
        let who = if race.same_warp { "another lane of this warp" } else { "another warp" };
        let did = race.earlier.past_tense();
        let line = self.program.quote(race.earlier_line);
        let cause = format!("shared-memory race: {who} {did} byte {offset} at {line}, with no barrier since");
        Fault::new(Status::LaunchFailed, race.lane, cause)
    }
}
