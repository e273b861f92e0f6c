//! Runs only some blocks of a launch, one after another, and counts what they do.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::iter::zip;
use std::ops::Range;

use super::Launch;
use super::block::{Block, Progress};
use super::counts::{Counts, Survey};
use super::global::GlobalRaces;
use super::watch::Fidelity;
use crate::error::Result;
use crate::memory::Memory;

/// The fewest blocks that a survey runs before it estimates the rest.
const LEAST_SURVEYED: usize = 8;
/// A survey goes on while the standard error of a block's mean cost is more than this share of it.
const MOST_ERROR: f64 = 0.02;

/// Some of a launch's blocks, whose work is counted.
pub(crate) struct Sample {
    pub among: Range<u64>,
    pub method: Method,
}

#[derive(Clone, Copy)]
pub(crate) enum Method {
    All,
    /// The first, the last and a middle one of the blocks that store something.
    Three,
    /// Blocks that are spread evenly over those that have work, until their warps have executed this many
    /// instructions and their mean is known well enough. Their results mean nothing.
    Survey {
        instructions: u64,
    },
}

impl Sample {
    pub(crate) fn run(&self, launch: &Launch, memory: &Memory) -> Result<Counts> {
        let races = RefCell::<GlobalRaces>::default();
        races.borrow_mut().chain.begin(&launch.program);
        let mut block = Block::new(launch, 0, memory, &races);
        let (mut blocks, fresh) =
            (self.among.start..self.among.end.min(launch.blocks()), Counts::new(&launch.program.code));
        block.spaces.counts = Some(fresh.clone());
        match self.method {
            Method::All => blocks.try_for_each(|index| run(&mut block, index)),
            Method::Three => three(&mut block, blocks),
            Method::Survey { instructions } => survey(&mut block, blocks, instructions, &fresh),
        }?;
        Ok(block.spaces.counts.take().unwrap_or(fresh))
    }
}

fn run(block: &mut Block, index: u64) -> Result<()> {
    block.start(index);
    while block.advance(true)? != Progress::Ended {}
    if let Some(counts) = &mut block.spaces.counts {
        counts.totals.working_blocks += u64::from(block.spaces.has_stored);
    }
    Ok(())
}

/// Runs blocks from either end, and then from between those, each time until one has stored something.
fn three(block: &mut Block, mut blocks: Range<u64>) -> Result<()> {
    let mut until_one_stores = |order: &mut dyn Iterator<Item = u64>| {
        for index in order {
            run(block, index)?;
            // Blocks that signal to each other make up their results together, so all of them have to run.
            if block.spaces.has_stored && !block.spaces.has_signalled {
                break;
            }
        }
        Ok(())
    };
    until_one_stores(&mut blocks)?;
    until_one_stores(&mut blocks.by_ref().rev())?;
    until_one_stores(&mut (blocks.start.midpoint(blocks.end)..blocks.end))
}

fn survey(block: &mut Block, blocks: Range<u64>, instructions: u64, fresh: &Counts) -> Result<()> {
    block.spaces.fidelity = Fidelity::Counting;
    let mut busy = Vec::new();
    for index in blocks {
        busy.extend(block.has_work(index)?.then_some(index));
    }
    // The first block is enough to show the bank conflicts, which are slow to count.
    (block.spaces.fidelity, block.spaces.counts) = (Fidelity::Conflicts, Some(fresh.clone()));
    let (mut costs, mut spent) = (BTreeMap::new(), 0);
    for nth in spread(busy.len()) {
        block.spaces.instructions = 0;
        run(block, busy[nth])?;
        block.spaces.fidelity = Fidelity::Counting;
        costs.insert(nth, block.spaces.instructions as f64);
        spent += block.spaces.instructions;
        if spent >= instructions && costs.len() >= LEAST_SURVEYED && standard_error(&costs, busy.len()) <= MOST_ERROR {
            break;
        }
    }
    if let Some(counts) = &mut block.spaces.counts {
        counts.survey = Survey { busy_blocks: busy.len() as u64, counted_blocks: costs.len() as u64 };
    }
    Ok(())
}

/// A permutation of `0..len` in steps of about the golden ratio of it, so that any prefix is spread evenly. The step
/// has no factor in common with `len`, so it also visits the tiles of a block of rows in turn.
fn spread(len: usize) -> impl Iterator<Item = usize> {
    let is_coprime =
        |step: &usize| (2..=*step).all(|factor| !step.is_multiple_of(factor) || !len.is_multiple_of(factor));
    let step = ((len as f64 * (5f64.sqrt() - 1.0) / 2.0).round() as usize..).find(is_coprime).unwrap_or(1);
    (0..len).map(move |nth| (len / 2 + nth * step) % len)
}

/// The relative standard error of the mean cost of `all` blocks, given that of some by their index. The variance comes
/// from the differences of neighbours, because an even spread takes care of a steady trend.
fn standard_error(costs: &BTreeMap<usize, f64>, all: usize) -> f64 {
    let count = costs.len() as f64;
    let squares: f64 = zip(costs.values(), costs.values().skip(1)).map(|(a, b)| (a - b).powi(2)).sum();
    let variance = squares / (2.0 * (count - 1.0));
    (variance / count * (1.0 - count / all as f64)).sqrt() / (costs.values().sum::<f64>() / count)
}
