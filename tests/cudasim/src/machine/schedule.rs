//! Interleaves the blocks of a launch, and of the launches that may begin before it is over, in a seeded order.
//!
//! Blocks start in a shuffled order, and those that are resident take turns of a random number of barriers. A dependent
//! launch joins in as soon as every block before it allows that, and runs until its `griddepcontrol.wait`.

use std::cell::RefCell;

use rand::Rng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg32;

use super::Launch;
use super::block::{Block, Progress};
use super::global::GlobalRaces;
use crate::error::Result;
use crate::memory::Memory;

/// The blocks of a launch that are under way at once. More would crowd each other out of the processor's cache, and
/// races are found in any order.
const RESIDENT_BLOCKS: usize = 2;
/// The logarithm of the most barriers in a turn.
const LONGEST_TURN: u32 = 6;

/// Runs launches of which each but the first is a programmatic dependent of the one before it.
pub(crate) fn run_chain(chain: &[&Launch], memory: &Memory, random: &mut Pcg32) -> Result<()> {
    let races = RefCell::default();
    let begin = |number: usize, random: &mut Pcg32| Grid::new(chain[number], number as u32, memory, &races, random);
    let mut dependent = None;
    for number in 0..chain.len() {
        let mut grid = dependent.take().unwrap_or_else(|| begin(number, random));
        races.borrow_mut().chain.release(grid.number);
        while !grid.is_over() {
            if dependent.is_none() && number + 1 < chain.len() && grid.has_triggered() {
                dependent = Some(begin(number + 1, random));
            }
            match &mut dependent {
                Some(early) if !early.is_over() && random.random() => early.take_turn(false, random),
                _ => grid.take_turn(true, random),
            }?;
        }
    }
    Ok(())
}

/// A launch that has begun.
struct Grid<'a> {
    launch: &'a Launch,
    number: u32,
    memory: &'a Memory,
    races: &'a RefCell<GlobalRaces>,
    unstarted: Vec<u64>,
    resident: Vec<Block<'a>>,
    /// The state of blocks that have ended, which is reused because it is slow to set up.
    spare: Vec<Block<'a>>,
}

impl<'a> Grid<'a> {
    fn new(
        launch: &'a Launch,
        number: u32,
        memory: &'a Memory,
        races: &'a RefCell<GlobalRaces>,
        random: &mut Pcg32,
    ) -> Self {
        races.borrow_mut().chain.begin(&launch.program);
        let mut unstarted: Vec<u64> = (0..launch.blocks()).collect();
        unstarted.shuffle(random);
        Self { launch, number, memory, races, unstarted, resident: Vec::new(), spare: Vec::new() }
    }

    fn is_over(&self) -> bool {
        self.unstarted.is_empty() && self.resident.is_empty()
    }

    fn has_triggered(&self) -> bool {
        self.unstarted.is_empty() && self.resident.iter().all(|block| block.has_triggered)
    }

    fn take_turn(&mut self, may_pass_wait: bool, random: &mut Pcg32) -> Result<()> {
        let mut chosen = random.random_range(0..RESIDENT_BLOCKS.min(self.resident.len() + self.unstarted.len()));
        if chosen >= self.resident.len()
            && let Some(index) = self.unstarted.pop()
        {
            let mut block =
                self.spare.pop().unwrap_or_else(|| Block::new(self.launch, self.number, self.memory, self.races));
            block.start(index);
            chosen = self.resident.len();
            self.resident.push(block);
        }
        for _ in 0..1 << random.random_range(0..=LONGEST_TURN) {
            match self.resident[chosen].advance(may_pass_wait)? {
                Progress::PassedBarrier => continue,
                Progress::Waits => {}
                Progress::Ended => self.spare.push(self.resident.swap_remove(chosen)),
            }
            break;
        }
        Ok(())
    }
}
