//! Places a device function's stages in shared memory or in scratch memory.
//!
//! Shared memory starts with the room, which templates use during a call. Stages follow, and those that do not fit lie
//! in the thread block's scratch memory, which is global memory.

use dsc_abi::PAGE_POSITIONS;
use dsc_ir::Format;

use super::WARPS;
use super::numbers::number_type;
use super::translate::ALIGNMENT;
use crate::kernel::Stage;

/// The memory of a stage.
pub(super) struct Storage {
    pub(super) format: Format,
    pub(super) count: usize,
    pub(super) is_per_warp: bool,
    pub(super) need: Need,
    /// Whether any code uses the stage. A stage of statements that a template has replaced takes no memory.
    pub(super) is_used: bool,
}

/// The kind of memory that a stage needs. Earlier variants have the first claim on shared memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    /// The stage holds a dot's sums in the room, which no later template uses.
    Room,
    /// A primitive goes over the stage again and again.
    Hot,
    Plain,
    /// Other blocks read the stage, so it has to lie in global memory.
    Global,
    /// The blocks of a split group fill the stage together, so all use the copy in the first one's scratch memory.
    Joint,
}

/// The places of a function's stages: their C++ declarations, and the memory that they take.
pub(super) struct StageLayout {
    pub(super) declarations: String,
    pub(super) shared_bytes: usize,
    pub(super) scratch_bytes: usize,
}

impl Storage {
    pub(super) fn for_stage(stage: Stage) -> Self {
        let (format, count, need) = match stage {
            Stage::Numbers { format, count } => (format, count, Need::Plain),
            // This size follows the layout of the prelude's `Softmax`.
            Stage::Softmax { queries, key_width, value_width, .. } => {
                (Format::F32, queries * (key_width + value_width + PAGE_POSITIONS + 3), Need::Hot)
            }
            // A search gets its memory when it begins.
            Stage::Best { .. } => (Format::I32, 0, Need::Plain),
        };
        Self { format, count, is_per_warp: false, need, is_used: false }
    }

    fn copy_bytes(&self) -> usize {
        (self.count * self.format.bytes()).next_multiple_of(ALIGNMENT)
    }

    pub(super) fn bytes(&self) -> usize {
        self.copy_bytes() * if self.is_per_warp { WARPS } else { 1 }
    }
}

/// Places each used stage in shared or scratch memory. Of stages with the same need, small ones get shared memory
/// first, as long as the block has no more than `most_bytes` of it.
pub(super) fn lay_out(stages: &[Storage], room_bytes: usize, most_bytes: usize) -> StageLayout {
    let mut order: Vec<usize> = (0..stages.len()).filter(|&index| stages[index].is_used).collect();
    order.sort_by_key(|&index| (stages[index].need, stages[index].bytes()));
    let (mut lines, mut shared, mut scratch) = (vec![String::new(); stages.len()], room_bytes, 0);
    for index in order {
        let stage = &stages[index];
        let is_global = stage.need >= Need::Global || stage.need != Need::Room && shared + stage.bytes() > most_bytes;
        let (memory, used) = match stage.need {
            Need::Room => ("shared", &mut 0),
            _ if is_global => ("scratch", &mut scratch),
            _ => ("shared", &mut shared),
        };
        let memory = if stage.need == Need::Joint { "split_group.of_first(scratch)" } else { memory };
        let own = if stage.is_per_warp { format!(" + warp() * {}", stage.copy_bytes()) } else { String::new() };
        let ty = number_type(stage.format);
        lines[index] = format!("  {ty}* const stage{index} = ({ty}*)({memory} + {used}{own});\n");
        if stage.format == Format::Bf16 {
            lines[index] += &format!("  [[maybe_unused]] constexpr bool stage{index}_is_global = {is_global};\n");
        }
        // A stage in global memory takes whole cache lines, so that rows which fill sectors also start on them.
        *used += stage.bytes().next_multiple_of(if is_global { 128 } else { ALIGNMENT });
    }
    StageLayout { declarations: lines.concat(), shared_bytes: shared, scratch_bytes: scratch }
}
