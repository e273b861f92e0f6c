//! Generates the `__global__` entry points. Each runs all the kernels of a launch, every one on its own range of the
//! grid's thread blocks.
//!
//! The grid is the same in every step, so that a step can be a graph. A block reads from the device how many rows there
//! are, and goes through its kernel's work items in strides until they run out. The ranges are parameters, and may be
//! empty, so launches that have kernels in common can use one entry point and NVRTC compiles those once.

use dsc_abi::executable::Blocks;
use dsc_ir::intern;

use super::chips::Profile;
use super::overlap::WAIT;
use super::translate::{Function, Setting, translate};
use crate::kernel::{Kernel, Label};

/// The most thread blocks of one kernel: enough to fill any chip several times over.
const MOST_BLOCKS: usize = 2048;
/// The most thread blocks of one kernel where each needs scratch memory of its own.
const MOST_BLOCKS_WITH_SCRATCH: usize = 1024;
/// The scratch memory that the parts of a launch share. Those that need any have as many blocks as this allows.
const SCRATCH_BYTES: usize = 256 << 20;
/// The most work items of a kernel whose thread blocks form split groups. No chip has twice as many multiprocessors.
const MOST_SHARED_ITEMS: usize = 128;
/// The most scratch memory that each block of a split group may need.
const MEMBER_SCRATCH_BYTES: usize = 1 << 20;
/// An entry point takes on further launches until it has this many parts, or parameters.
const MOST_PARTS: usize = 16;
const MOST_PARAMS: usize = 256;

/// One kernel of an entry point: its device function, and how its work items are found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Part {
    name: String,
    labels: Vec<Label>,
    function: Function,
    blocks: Blocks,
    rows_per_block: usize,
    tiles: usize,
}

impl Part {
    pub(super) fn new(kernel: &Kernel, blocks: Blocks, setting: Setting) -> Self {
        let mut function = translate(kernel, setting);
        if function.members > 1 && function.scratch_bytes > MEMBER_SCRATCH_BYTES {
            function = translate(kernel, Setting { most_members: 1, ..setting });
        }
        let Setting { rows_per_block, tiles, .. } = setting;
        Self { name: kernel.name.clone(), labels: kernel.params.clone(), function, blocks, rows_per_block, tiles }
    }

    /// How many of the entry point's parameters belong to this part: the kernel's own, the table of its rows' runs, its
    /// sort if it has one, and its first block, block count and scratch offset.
    pub(super) fn params(&self) -> usize {
        self.function.params.len() + 4 + usize::from(matches!(self.blocks, Blocks::Groups { .. }))
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        self.function.scratch_bytes
    }

    /// How many thread blocks the part gets for `items` work items, in a launch where `scratch_users` parts need
    /// scratch memory.
    pub(super) fn grid(&self, items: usize, scratch_users: usize) -> usize {
        match self.function {
            Function { members: members @ 2.., .. } => items * members,
            Function { scratch_bytes: 0, .. } => items.min(MOST_BLOCKS),
            Function { scratch_bytes, .. } => {
                items.min((SCRATCH_BYTES / scratch_users / scratch_bytes).clamp(1, MOST_BLOCKS_WITH_SCRATCH))
            }
        }
    }

    /// The C++ condition that finds the rows of the work item `item`, and is false if it has none. The `runs` table has
    /// the number of rows, the number of sequences, and then the first row of each sequence.
    fn find_block(&self, slot: usize) -> String {
        let (runs, rest) = (format!("k{slot}_runs"), format!("{}, item / {}, block", self.rows_per_block, self.tiles));
        match self.blocks {
            Blocks::Rows { fan_out: 1 } => format!("find_block({runs}[0], {rest})"),
            Blocks::Rows { fan_out } => format!("find_block({runs}[0] * {fan_out}, {rest})"),
            Blocks::Sequences => format!("find_block({runs} + 2, {runs}[1], {rest})"),
            // In a step with no rows the sort has not run, so its result may not be read.
            Blocks::Groups { count, .. } => format!("{runs}[0] > 0 && find_block(k{slot}_groups, {count}, {rest})"),
        }
    }
}

/// An entry point, which has a slot for each part that any of its launches runs.
#[derive(Clone, Debug)]
pub(super) struct Entry<'p> {
    pub(super) slots: Vec<&'p Part>,
    /// The thread blocks on each multiprocessor that the entry point's launches can make use of.
    wanted_blocks: usize,
    chip: Profile,
    /// Whether the entry point may start while the launch before it still runs.
    pub(super) is_dependent: bool,
}

impl<'p> Entry<'p> {
    /// The entry point for one launch, whose grid has `blocks` thread blocks.
    pub(super) fn new(slots: Vec<&'p Part>, blocks: usize, chip: Profile, is_dependent: bool) -> Self {
        let entry = Self { slots, wanted_blocks: 0, chip, is_dependent };
        // A launch that fills half the chip has to leave room beside its blocks, if another is to overlap it.
        let beside = usize::from(is_dependent && 2 * blocks > chip.multiprocessors);
        Self { wanted_blocks: entry.resident_blocks().min(blocks.div_ceil(chip.multiprocessors) + beside), ..entry }
    }

    /// An entry point that serves the launches of both, and the length of the source that this saves. It is `None` if
    /// they have no part in common, if only one is dependent, or if the registers or the shared memory of one would
    /// leave fewer of the other's blocks resident.
    pub(super) fn joined(&self, other: &Self) -> Option<(Self, usize)> {
        let wanted_blocks = self.wanted_blocks.max(other.wanted_blocks);
        let (mut both, mut saved) = (Self { wanted_blocks, ..self.clone() }, 0);
        for (slot, part) in self.find(&other.slots).into_iter().zip(&other.slots) {
            match slot {
                Some(_) => saved += part.function.text.len(),
                None => both.slots.push(part),
            }
        }
        let is_small =
            both.slots.len() <= MOST_PARTS && both.slots.iter().map(|part| part.params()).sum::<usize>() <= MOST_PARAMS;
        let fits = (is_small || both.slots.len() == self.slots.len()) && self.is_dependent == other.is_dependent;
        (saved > 0 && fits && both.resident_blocks() >= wanted_blocks).then_some((both, saved))
    }

    /// The slot of each of `parts` in this entry point, if it has one. No slot is given twice.
    pub(super) fn find(&self, parts: &[&Part]) -> Vec<Option<usize>> {
        let mut found: Vec<Option<usize>> = Vec::new();
        for &part in parts {
            found.push(
                (0..self.slots.len())
                    .find(|&slot| std::ptr::eq(self.slots[slot], part) && !found.contains(&Some(slot))),
            );
        }
        found
    }

    pub(super) fn code_len(&self) -> usize {
        self.slots.iter().map(|part| part.function.text.len()).sum()
    }

    pub(super) fn shared_bytes(&self) -> u32 {
        self.slots.iter().map(|part| part.function.shared_bytes as u32).max().unwrap_or(0)
    }

    /// An estimate of the registers that each thread needs.
    pub(super) fn registers(&self) -> u32 {
        self.slots.iter().map(|part| part.function.registers as u32).max().unwrap_or(0)
    }

    fn resident_blocks(&self) -> usize {
        self.chip.resident_blocks(self.registers() as usize, self.shared_bytes() as usize)
    }

    /// The thread blocks on each multiprocessor that the assembler has to leave registers for. Unless it is told, it
    /// takes as many as make one block fastest.
    fn least_blocks(&self) -> usize {
        let is_light = self.slots.iter().all(|part| part.function.is_light);
        if is_light { self.resident_blocks().clamp(1, 2) } else { 1 }
    }

    /// The function's name. `number` keeps it apart from other entry points, and from CUDA's own `exp` or `round`.
    pub(super) fn name(&self, number: usize) -> String {
        let mut names: Vec<&str> = Vec::new();
        self.slots.iter().for_each(|part| _ = intern(&mut names, &part.name));
        format!("k{number}_{}", names.join("_and_"))
    }

    /// The entry point's CUDA C++, which needs only [`super::PRELUDE`] before it. Each part's parameters end with its
    /// first block, its count of blocks, and where its scratch memory starts. The last parameter is the scratch memory.
    pub(super) fn source(&self, number: usize) -> String {
        let (mut functions, mut params, mut branches) = (String::new(), Vec::new(), String::new());
        for (slot, part) in self.slots.iter().enumerate() {
            let callee = format!("k{number}_part{slot}_{}", part.name);
            let Function { text, scratch_bytes, members, .. } = &part.function;
            functions += &format!("DEVICE void {callee}{text}\n");

            let arguments: Vec<String> = part.labels.iter().map(|label| format!("k{slot}_{}", label.name)).collect();
            params.extend(part.function.params.iter().zip(&arguments).map(|(ty, argument)| format!("{ty} {argument}")));
            params.push(format!("const int* k{slot}_runs"));
            if let Blocks::Groups { .. } = part.blocks {
                params.push(format!("const int* k{slot}_groups"));
            }
            params.push(format!("int64 k{slot}_start, int64 k{slot}_blocks, int64 k{slot}_scratch"));

            let (found, tiles, arguments) = (part.find_block(slot), part.tiles, arguments.join(", "));
            let call = format!(
                "{callee}({arguments}, shared, scratch + k{slot}_scratch + (int64)nth * {scratch_bytes}, block, item % {tiles}"
            );
            let work = if *members > 1 {
                functions += &format!("__device__ unsigned {callee}_arrivals[{MOST_SHARED_ITEMS}];\n\n");
                let split_group = format!("{{(int)nth % {members}, {scratch_bytes}, {callee}_arrivals + item}}");
                format!("if (const int item = nth / {members}; {found}) {{\n      {call}, {split_group});")
            } else {
                format!("for (int item = nth; {found}; item += (int)k{slot}_blocks) {{\n      {call});")
            };
            // The rows of an expert come from a sort, which the previous launch may have written, so such a part waits
            // first. Every part also waits before it returns, even with no work, so that the end of a launch implies
            // the end of all earlier ones.
            let closing = if self.is_dependent { format!("{WAIT}\n    ") } else { String::new() };
            let opening = if let Blocks::Groups { .. } = part.blocks { &closing } else { "" };
            // Later rows of a sequence attend to more. If those start first, the short ones fill the gaps at the end.
            let nth = match (part.blocks, members) {
                (Blocks::Sequences, 1) => format!("(int)(k{slot}_start + k{slot}_blocks) - 1 - blockIdx.x"),
                _ => format!("blockIdx.x - (int)k{slot}_start"),
            };
            branches += &format!(
                "  if (const unsigned nth = {nth}; nth < (unsigned)k{slot}_blocks) {{\n    \
                     {opening}Block block;\n    {work}\n    }}\n    {closing}return;\n  }}\n"
            );
        }
        format!(
            "{functions}extern \"C\" __global__ void __launch_bounds__(THREADS, {}) {}(\n    {},\n    char* scratch) {{\n  \
               extern __shared__ __align__(1024) char shared[];\n{branches}}}\n",
            self.least_blocks(),
            self.name(number),
            params.join(",\n    ")
        )
    }
}
