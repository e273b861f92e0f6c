//! The tensor IR of dsc, and the interpreter that defines it.
//!
//! A [`Program`] is one step of a model: a list of calls to [`Function`]s, one function for each kind of block. A
//! function is straight-line SSA over the coarse operations in [`Op`]. Only the number of rows varies at run time;
//! every other size is a constant of the [`Type`].
//!
//! This crate knows no model and no device.
//!
//! ```
//! use dsc_ir::{Format, Function, ProgramBuilder};
//!
//! let mut model = ProgramBuilder::default();
//! let [logits] = model.call("bigram", |block| {
//!     let table = block.weight("table", Format::Bf16, &[100, 100]);
//!     [table.gather(block.tokens()) * 0.5]
//! });
//! let program = model.finish(logits);
//!
//! let block = &program.blocks[0];
//! assert_eq!(&block.to_string().parse::<Function>().unwrap(), block);
//! ```

mod builder;
mod entries;
mod excerpt;
mod function;
pub mod interp;
mod op;
mod products;
mod program;
mod rounding;
mod shape;
mod text;
mod types;
mod verify;

pub use builder::{Block, ProgramBuilder, Tensor};
pub use dsc_abi::encoding::{BlockFloat, Code, Ggml, Scale};
pub use dsc_abi::vision::{CHANNELS, Input, Slot, VisionTower};
pub use dsc_abi::{
    Collective, Encoding, Entry, Format, LocalDim, MAX_GUESSES, NativeDrafter, ParallelConfig, Slice, TokenDim,
    WeightRef,
};
pub use function::{Function, Inst, Value};
pub use op::{Attend, KvSplit, Map, Mask, Op, Pool, Real, Reduction, Repeat, Select, Set, Sets, View};
pub use products::Products;
pub use program::{BlockId, Call, Drafter, EntryPoint, Global, GlobalId, Operand, Program, RANK, Source, Vision};
pub use rounding::Rounding;
pub use shape::ShapeError;
pub use text::ParseError;
pub use types::{Cache, Class, Retention, Rows, Type};
pub use verify::VerifyError;

/// Declares a typed index into a list.
#[macro_export]
macro_rules! entity {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub struct $name(pub usize);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, concat!($prefix, "{}"), self.0)
            }
        }
    };
}

/// The index of `item` in `list`, to which it is added if it is new.
pub fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
