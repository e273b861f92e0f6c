//! Choices that were measured, which take the place of the cost model's.
//!
//! A key names what a choice is for by its contents, so a choice for something that the compiler no longer makes is
//! simply not found.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use dsc_ir::Op;
use serde::{Deserialize, Serialize};

use crate::{Kernel, Schedule};

/// The measured choices for one device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tuning {
    /// By [`Keys::block`].
    pub forms: BTreeMap<String, Form>,
    /// By [`Keys::kernel`].
    pub schedules: BTreeMap<String, Schedule>,
}

/// One way to cut a block into kernels.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Form {
    /// How many parts attention may be split into, if not the target's usual number.
    pub parts: Option<usize>,
    /// A fingerprint of its kernels.
    pub kernels: String,
}

/// What an invocation's choices are stored under: a name, the rows of the plan and a fingerprint, with slashes between.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Keys {
    pub block: Arc<str>,
    pub kernel: Arc<str>,
}

impl Tuning {
    /// Leaves every choice to the cost model.
    pub const NONE: &'static Self = &Self { forms: BTreeMap::new(), schedules: BTreeMap::new() };
}

impl Kernel {
    /// The schedule nearest to `wanted` that this kernel can have, with up to `capacity` rows.
    pub fn fit(&self, wanted: Schedule, capacity: usize) -> Schedule {
        if self.body.insts().any(|(_, inst)| matches!(inst.op, Op::Sort(_))) {
            return self.schedule;
        }
        let units = self.schedule.units;
        Schedule {
            rows_per_block: wanted.rows_per_block.clamp(1, capacity),
            units,
            units_per_tile: wanted.units_per_tile.clamp(1, units),
            ..wanted
        }
    }

    pub(crate) fn fingerprint(&self) -> String {
        fingerprint(format_args!("{}{:?}", self.body, self.places))
    }
}

pub(crate) fn key(name: &str, rows: usize, fingerprint: &str) -> Arc<str> {
    format!("{name}/{rows}/{fingerprint}").into()
}

pub(crate) fn fingerprint(text: impl Display) -> String {
    blake3::hash(text.to_string().as_bytes()).to_hex()[..16].to_owned()
}
