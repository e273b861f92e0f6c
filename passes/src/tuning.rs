//! Tuning results: choices that were measured, which take the place of the cost model's.
//!
//! Each choice is keyed by a hash of the block or kernel that it is for, so a choice for something that the compiler no
//! longer makes is simply not found.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use dsc_ir::Op;
use serde::{Deserialize, Serialize};

use crate::switches::Scope;
use crate::{Kernel, Schedule, Switches};

/// The words that keys spell in a way of their own. Stored keys are hashes, which no migration can rewrite, so a word
/// that changes in the IR's text has to be listed here with the spelling that was hashed.
const KEY_SPELLINGS: [(&str, &str); 9] = [
    ("routed_matmul", "contract_chosen"),
    ("grouped_matmul", "contract_groups"),
    ("matmul", "contract"),
    (" outputs", " wanted"),
    (": q8 ", ": i8_bf16_1x32 "),
    (": q4 ", ": l4_bf16_1x32 "),
    ("quantize int8", "quantize i8_f32_1x32"),
    (" in f16", ""),
    (" in int16", ""),
];

/// The measured choices for one device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tuning {
    /// The measured form of each block, by [`Keys::block`].
    pub forms: BTreeMap<String, Form>,
    /// The measured schedule of each kernel, by [`Keys::kernel`].
    pub schedules: BTreeMap<String, Schedule>,
    /// The optimisations for GPUs that each plan is faster without, by [`crate::Plan::key`].
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub steps: BTreeMap<String, Switches>,
}

/// One way to cut a block into kernels.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Form {
    /// How many parts split-KV attention may have, if not the target's usual number.
    pub parts: Option<usize>,
    /// The optimisations for GPUs that the block goes without.
    #[serde(default, skip_serializing_if = "Switches::is_empty")]
    pub without: Switches,
    /// A fingerprint of the form's kernels.
    pub kernels: String,
}

/// The keys under which an invocation's tuning results are stored. Each is a name, the rows of the plan and a
/// fingerprint, with slashes between.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys {
    pub block: Arc<str>,
    pub kernel: Arc<str>,
}

impl Tuning {
    /// Leaves every choice to the cost model.
    pub const NONE: &'static Self =
        &Self { forms: BTreeMap::new(), schedules: BTreeMap::new(), steps: BTreeMap::new() };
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
            without: wanted.without.within(Scope::Kernel),
            ..wanted
        }
    }

    pub(crate) fn fingerprint(&self) -> String {
        fingerprint(format_args!("{}{:?}", self.body, self.places))
    }
}

pub(crate) fn key(name: &str, rows: usize, fingerprint: &str) -> Arc<str> {
    format!("{}/{rows}/{fingerprint}", spelled_for_keys(name)).into()
}

pub(crate) fn fingerprint(text: impl Display) -> String {
    blake3::hash(spelled_for_keys(text).as_bytes()).to_hex()[..16].to_owned()
}

fn spelled_for_keys(text: impl Display) -> String {
    KEY_SPELLINGS.iter().fold(text.to_string(), |text, (word, spelling)| text.replace(word, spelling))
}
