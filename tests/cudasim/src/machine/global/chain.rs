//! Tracks which launches may run at the same time, in a chain where each is a programmatic dependent of the one before.
//!
//! A launch may begin once every block of its predecessor has executed `griddepcontrol.launch_dependents` or has ended.
//! Beginning early makes none of the predecessor's writes visible. The launch's own `griddepcontrol.wait` lasts until
//! the predecessor is over, and covers earlier launches only if the predecessor has waited for them.

use std::sync::Arc;

use crate::program::Program;

/// One of the two phases of a launch: before its warps pass their `griddepcontrol.wait`, or after.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Phase {
    pub launch: u32,
    pub has_waited: bool,
}

#[derive(Default)]
pub(in crate::machine) struct Chain {
    links: Vec<Link>,
    /// The coordinates of each block that has started, in any launch.
    blocks: Vec<[u32; 3]>,
}

/// One launch of a chain.
struct Link {
    program: Arc<Program>,
    /// The earlier launches that may still be running before the wait and after it, in ascending order.
    running: [Vec<u32>; 2],
    has_waited: bool,
    /// Whether some block keeps the next launch from beginning until it has waited.
    holds_back: bool,
}

impl Chain {
    /// Adds a launch. Every block of the one before it must have let it begin.
    pub(in crate::machine) fn begin(&mut self, program: &Arc<Program>) {
        let before = self.links.last().map(|last| {
            let number = self.links.len() as u32 - 1;
            [&last.running[usize::from(last.holds_back)][..], &[number]].concat()
        });
        let running = [before.unwrap_or_default(), Vec::new()];
        self.links.push(Link { program: program.clone(), running, has_waited: false, holds_back: false });
    }

    /// Notes that the launch before this one is over, so that this one's waits return.
    pub(in crate::machine) fn release(&mut self, launch: u32) {
        if let [.., before, link] = &mut self.links[..=launch as usize] {
            link.running[1].clone_from(&before.running[usize::from(before.has_waited)]);
        }
    }

    /// Returns a number for the block that no other block of the chain has.
    pub(in crate::machine) fn start_block(&mut self, coordinates: [u32; 3]) -> u32 {
        self.blocks.push(coordinates);
        self.blocks.len() as u32 - 1
    }

    pub(in crate::machine) fn note_wait(&mut self, launch: u32) {
        self.links[launch as usize].has_waited = true;
    }

    /// Notes that a block has let the next launch begin only after its own wait.
    pub(in crate::machine) fn note_late_trigger(&mut self, launch: u32) {
        self.links[launch as usize].holds_back = true;
    }

    /// Whether `launch` is certain to have ended before anything in `phase` runs.
    pub(super) fn is_over_for(&self, launch: u32, phase: Phase) -> bool {
        launch < phase.launch && self.running(phase).binary_search(&launch).is_err()
    }

    pub(super) fn may_overlap(&self, a: Phase, b: Phase) -> bool {
        !self.is_over_for(a.launch, b) && !self.is_over_for(b.launch, a)
    }

    /// The first launch that may be running during `phase`.
    pub(super) fn earliest_beside(&self, phase: Phase) -> u32 {
        self.running(phase).first().copied().unwrap_or(phase.launch)
    }

    pub(super) fn locate(&self, launch: u32, block: u32) -> (&Program, [u32; 3]) {
        (&self.links[launch as usize].program, self.blocks[block as usize])
    }

    fn running(&self, phase: Phase) -> &[u32] {
        &self.links[phase.launch as usize].running[usize::from(phase.has_waited)]
    }
}
