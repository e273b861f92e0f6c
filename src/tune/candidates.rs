//! What is worth trying for a block or a kernel.

use std::fmt;
use std::num::NonZeroUsize;

use dsc_ir::Op;
use dsc_passes::{Form, Kernel, Schedule, Tuning};

/// Less hides no latency, and more outruns the first-level cache.
const PREFETCHES: std::ops::RangeInclusive<usize> = 512..=32 << 10;

/// A longer call repays all threads.
const BRIEF_SECONDS: f64 = 20e-6;

/// A choice to time against the one in use.
#[derive(Clone, Debug, PartialEq)]
pub enum Candidate {
    /// For a block.
    Form(Form),
    /// For a kernel.
    Schedule(Schedule),
}

impl Candidate {
    pub(super) fn enter(&self, tuning: &mut Tuning, key: &str) {
        match self {
            Self::Form(form) => _ = tuning.forms.insert(key.to_owned(), form.clone()),
            Self::Schedule(schedule) => _ = tuning.schedules.insert(key.to_owned(), *schedule),
        }
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Form(Form { parts: None, kernels }) => write!(f, "form {kernels}"),
            Self::Form(Form { parts: Some(parts), kernels }) => {
                write!(f, "form {kernels} with attention in {parts} parts")
            }
            Self::Schedule(Schedule { rows_per_block, units_per_tile, prefetch, threads, .. }) => {
                write!(f, "rows {rows_per_block} tile {units_per_tile} prefetch {prefetch}")?;
                threads.map_or(Ok(()), |threads| write!(f, " threads {threads}"))
            }
        }
    }
}

/// The schedules that differ from that of `kernel` in one respect, the likeliest first. One call of it takes `seconds`
/// on all `threads`, and has up to `capacity` rows.
pub(super) fn neighbours(kernel: &Kernel, capacity: usize, threads: usize, seconds: f64) -> Vec<Schedule> {
    let now = kernel.schedule;
    let around = |size: usize| [size.saturating_mul(2), size / 2, size.saturating_mul(4)];
    let mut all: Vec<Schedule> =
        around(now.units_per_tile).map(|units_per_tile| Schedule { units_per_tile, ..now }).into();
    all.extend(around(now.rows_per_block).map(|rows_per_block| Schedule { rows_per_block, ..now }));
    if kernel.body.insts().any(|(_, inst)| matches!(inst.op, Op::Contract | Op::ContractChosen | Op::ContractGroups)) {
        let distances = around(now.prefetch).into_iter().filter(|bytes| PREFETCHES.contains(bytes));
        all.extend(distances.map(|prefetch| Schedule { prefetch, ..now }));
    }
    if seconds < BRIEF_SECONDS {
        let fewer = NonZeroUsize::new(now.threads.map_or(threads, usize::from) / 2);
        all.extend(fewer.map(|fewer| Schedule { threads: Some(fewer), ..now }));
    }
    all.into_iter().map(|wanted| kernel.fit(wanted, capacity)).filter(|&schedule| schedule != now).collect()
}
