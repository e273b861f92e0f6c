//! Entry points. One runs all the kernels of a launch, each on a range of the grid's blocks.
//!
//! The grid is the same in every step, so that a step can be a graph. A block reads from the device how many rows there
//! are, and goes through its kernel's work items in strides until they run out.

use dsc_runtime::executable::Blocks;

use super::translate::{Function, translate};
use super::{Style, THREADS};
use crate::kernel::Kernel;

/// Enough blocks to fill any chip several times over.
const MOST_BLOCKS: usize = 2048;
/// Fewer where each needs scratch memory of its own.
const MOST_BLOCKS_WITH_SCRATCH: usize = 256;
/// The parts of a launch that need scratch memory share this much, and have as many blocks as that allows.
const SCRATCH_BYTES: usize = 256 << 20;

/// Blocks share a work item where that brings a kernel up to so many.
const CREW_BLOCKS: usize = 128;

/// One kernel of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    pub name: &'a str,
    pub kernel: &'a Kernel,
    pub blocks: Blocks,
    pub rows_per_block: usize,
    pub tiles: usize,
    /// The most blocks of rows that any step can have.
    pub most_blocks: usize,
}

/// An entry point, and how to launch it.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Needs only [`super::PRELUDE`] before it.
    pub source: String,
    pub threads: u32,
    pub shared_bytes: u32,
    /// An estimate.
    pub registers: u32,
    /// For each part.
    pub blocks: Vec<u32>,
    pub scratch_bytes: usize,
}

/// The entry `name`. For each part it takes the kernel's parameters, the runs of its rows, and its sort if it has one.
/// Last comes the scratch memory.
pub fn entry(name: &str, parts: &[Part], style: Style) -> Entry {
    let (mut functions, mut params, mut branches) = (String::new(), Vec::new(), String::new());
    let (mut counts, mut shared_bytes, mut scratch_bytes) = (Vec::new(), 0, 0);
    let callee = |index: usize| format!("{name}_part{index}");
    let translated = |(index, part): (usize, &Part)| {
        let with = |members: usize| translate(&callee(index), part.kernel, part.rows_per_block, members, style);
        let function = with((CREW_BLOCKS / (part.most_blocks * part.tiles)).max(1));
        // Each member of a crew needs scratch memory of its own.
        let fits = function.members == 1 || CREW_BLOCKS * function.scratch_bytes <= SCRATCH_BYTES / parts.len();
        if fits { function } else { with(1) }
    };
    let translated: Vec<Function> = parts.iter().enumerate().map(translated).collect();
    let registers = translated.iter().map(|function| function.registers).max().unwrap_or(0) as u32;
    let scratch_users = translated.iter().filter(|function| function.scratch_bytes > 0).count();
    for (index, (part, function)) in parts.iter().zip(translated).enumerate() {
        let (callee, blocks) = (callee(index), counts.iter().sum::<u32>());
        functions += &format!("// {}\n{}\n", part.name, function.source);

        let arguments: Vec<String> = (0..function.params.len()).map(|param| format!("k{index}_param{param}")).collect();
        params.extend(function.params.iter().zip(&arguments).map(|(ty, argument)| format!("{ty} {argument}")));
        params.push(format!("const int* __restrict__ k{index}_runs"));
        if let Blocks::Groups { .. } = part.blocks {
            params.push(format!("const int* __restrict__ k{index}_groups"));
        }

        let most = match function.scratch_bytes {
            0 => MOST_BLOCKS,
            bytes => (SCRATCH_BYTES / scratch_users / bytes).clamp(1, MOST_BLOCKS_WITH_SCRATCH),
        };
        let count = (part.most_blocks * part.tiles * function.members).min(most);
        // The last part takes the rest of the grid, so that plans which differ only in that can share the entry.
        let stride = if index + 1 == parts.len() { format!("(int)gridDim.x - {blocks}") } else { count.to_string() };
        let (tiles, found) = (part.tiles, find_block(index, part));
        let own_scratch = format!("scratch + {scratch_bytes} + (i64)first * {}", function.scratch_bytes);
        let (mut item, mut crew) = ("first".to_owned(), String::new());
        if let members @ 2.. = function.members {
            functions += &format!("__device__ unsigned {callee}_arrivals[{CREW_BLOCKS}];\n\n");
            item = format!("first / {members}");
            crew = format!(", {{first % {members}, {}, {callee}_arrivals + item}}", function.scratch_bytes);
        }
        branches += &format!(
            "  if (const int first = blockIdx.x - {blocks}; first < {stride}) {{\n    \
                 Block block;\n    \
                 for (int item = {item}; {found}; item += {stride}) {{\n      \
                   {callee}({}, shared, {own_scratch}, block, item % {tiles}{crew});\n    \
                 }}\n    \
                 return;\n  \
               }}\n",
            arguments.join(", ")
        );
        counts.push(count as u32);
        shared_bytes = shared_bytes.max(function.shared_bytes);
        scratch_bytes += count * function.scratch_bytes;
    }
    params.push("char* scratch".to_owned());
    let source = format!(
        "{functions}extern \"C\" __global__ void __launch_bounds__(THREADS, 1) {name}(\n    {}) {{\n  \
           extern __shared__ __align__(1024) char shared[];\n{branches}}}\n",
        params.join(",\n    ")
    );
    Entry {
        source,
        threads: THREADS as u32,
        shared_bytes: shared_bytes as u32,
        registers,
        blocks: counts,
        scratch_bytes,
    }
}

/// The condition that finds the rows of `item`. Runs open with the number of rows and the number of sequences.
fn find_block(index: usize, part: &Part) -> String {
    let (runs, rest) = (format!("k{index}_runs"), format!("{}, item / {}, block", part.rows_per_block, part.tiles));
    match part.blocks {
        Blocks::Rows { fan_out: 1 } => format!("find_block({runs}[0], {rest})"),
        Blocks::Rows { fan_out } => format!("find_block({runs}[0] * {fan_out}, {rest})"),
        Blocks::Sequences => format!("find_block({runs} + 2, {runs}[1], {rest})"),
        // With no rows, nothing was sorted.
        Blocks::Groups { count, .. } => format!("{runs}[0] > 0 && find_block(k{index}_groups, {count}, {rest})"),
    }
}
