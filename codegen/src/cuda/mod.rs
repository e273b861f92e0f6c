//! The CUDA back end: the kernel IR as header-free CUDA C++, compiled by NVRTC.
//!
//! A thread block does one work item after another. Its threads share out the elements of each tile and meet after each
//! statement that writes. In a loop over many rows, each warp takes rows of its own instead. Stages lie in shared
//! memory, and those that do not fit there lie in a scratch buffer. Dots, packing, attention, top-k and sorts are
//! templates of the prelude.

mod calls;
mod dots;
mod entry;
mod link;
mod nvrtc;
mod packed;
mod tiles;
mod translate;

pub use entry::{Entry, Part, entry};
pub use link::*;
pub use nvrtc::*;

use dsc_passes::Target;
use dsc_runtime::abi::PAGE_POSITIONS;

/// The primitives that entries call. It goes before them in a translation unit.
pub const PRELUDE: &str = concat!(
    include_str!("prelude/basics.cuh"),
    include_str!("prelude/packed.cuh"),
    include_str!("prelude/dot.cuh"),
    include_str!("prelude/attend.cuh"),
    include_str!("prelude/best.cuh"),
    include_str!("prelude/route.cuh")
);

/// These two stand in `prelude/basics.cuh` as well.
const THREADS: usize = 256;
const WARP: usize = 32;

/// A data-centre GPU without its tensor cores. The figures are nominal, and the same for every chip.
pub fn target() -> Target {
    Target {
        workers: 128,
        launch_seconds: 2e-6,
        bytes_per_second: 2e12,
        multiply_adds_per_second: 10e12,
        maps_per_second: 4e12,
        keeps_prologue: false,
        row_kernel_rows: 1,
        attention_parts: 32,
        page_positions: PAGE_POSITIONS,
        block_rows: 64,
        tile_columns: [16, 64],
        attention_bytes: 40 << 10,
        prefetch: 0,
    }
}
