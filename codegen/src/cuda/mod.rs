//! The CUDA back end, which translates the kernel IR to CUDA C++ that needs no header, and has NVRTC compile that.
//!
//! A thread block does one work item after another. Its threads share out the elements of each tile and synchronise
//! after each statement that writes. In a loop over many rows, each warp takes rows of its own instead. Stages lie in
//! shared memory, and those that do not fit there lie in a scratch buffer. Dots, the encoding of cache rows, attention,
//! top-k and sorts are templates of the prelude.
//!
//! The back end and its prelude use these words:
//!
//! - A **team** is the threads that carry out a statement together: a thread block, or one warp. Within a dot, it is
//!   the warps that cover a tile's columns once.
//! - The **room** is the start of a block's shared memory, which a template uses for the length of one call.
//! - A **split group** is several thread blocks, its **members**, that share one work item.
//! - A dot goes along its reduction dimension in **steps**, each of which fills one stage of its pipeline. A step has
//!   **bands** of 64 numbers, and a **span** is the part of a band that is summed before a scale is applied.
//! - A **line** is a row of a dot's inputs or a column of its results, and an **octet** is eight lines or numbers.
//! - Tensor cores take a wide number as a sum of **terms** in bf16 or f16.

mod calls;
mod chips;
mod dots;
mod encoded;
mod entry;
mod epilogues;
mod flash;
mod integer_dots;
mod lanes;
mod launches;
mod link;
mod loops;
mod numbers;
mod nvrtc;
mod operands;
mod overlap;
mod prefetch;
mod split_columns;
mod split_matrices;
mod split_rows;
mod stages;
mod standalone;
mod streams;
mod tiles;
mod translate;

pub use chips::{resident_blocks, target};
pub use link::{Generated, generate, link};
pub use nvrtc::{CHIPS, Cause, NoNvrtc, Nvrtc, Slowdown, chip_for, nvrtc_options};

use dsc_abi::PAGE_POSITIONS;

/// The CUDA C++ templates that entry points call. It goes before them in a translation unit.
pub const PRELUDE: &str = concat!(
    include_str!("prelude/basics.cuh"),
    include_str!("prelude/overlap.cuh"),
    include_str!("prelude/packed.cuh"),
    include_str!("prelude/ggml.cuh"),
    include_str!("prelude/tensor.cuh"),
    include_str!("prelude/wgmma.cuh"),
    include_str!("prelude/operands.cuh"),
    include_str!("prelude/pipeline.cuh"),
    include_str!("prelude/dot.cuh"),
    include_str!("prelude/split_dot.cuh"),
    include_str!("prelude/integer_dot.cuh"),
    include_str!("prelude/softmax.cuh"),
    include_str!("prelude/flash.cuh"),
    include_str!("prelude/latent.cuh"),
    include_str!("prelude/split_kv.cuh"),
    include_str!("prelude/attend.cuh"),
    include_str!("prelude/best.cuh"),
    include_str!("prelude/search.cuh"),
    include_str!("prelude/route.cuh")
);

/// The threads of a block. `prelude/basics.cuh` defines this, `WARP` and `WARPS` as well, and has to agree.
const THREADS: usize = 256;
const WARP: usize = 32;
const WARPS: usize = THREADS / WARP;

// The prelude's `Softmax` gives each lane two positions of a page.
const _: () = assert!(PAGE_POSITIONS == 2 * WARP);

/// The shared memory that every supported chip can give one block.
const SHARED_BYTES: usize = 99 << 10;
/// The most shared memory that a template may use, so that some is left for small stages.
const ROOM_BYTES: usize = 96 << 10;
/// The most shared memory for one step of a dot along its reduction dimension. A schedule's prefetch says how many
/// steps are in flight.
const STAGE_BYTES: usize = 24 << 10;

#[cfg(test)]
mod tests {
    /// Generated code numbers its indices from `i0` and its tiles from `t0`, with no limit.
    #[test]
    fn the_prelude_has_no_name_that_a_variable_may_get() {
        let is_numbered = |word: &&str| word.strip_prefix(['i', 't']).is_some_and(|rest| rest.parse::<u32>().is_ok());
        assert_eq!(super::PRELUDE.split(|letter: char| !letter.is_ascii_alphanumeric()).find(is_numbered), None);
    }
}
