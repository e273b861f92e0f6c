//! The text form. Valid IR prints as text that parses back to an equal value, if each function's name is one word.
//!
//! ```text
//! $0 = weight "norm.weight" : bf16 fixed[64]
//!
//! func norm {
//!   %0 = param 0 : f32 tokens[64]
//!   %1 = mul %0, %0 : f32 tokens[64]
//!   %2 = reduce sum 0 %1 : f32 tokens[]
//!   return %2
//! }
//!
//! call 1 = @0 0.0, $0  ; norm
//! output 1.0
//! ```
//!
//! An operation's name is followed by its attributes, then its operands. The type after the colon may be left out,
//! except for a parameter. `@N` is the Nth function, and `C.I` is result I of call C. A semicolon starts a comment.
//!
//! A drafter follows the output, as `drafter mtp` or `drafter dspark BLOCK NOISE`. Each of its entry points then gives its
//! first call and its logits: `entry draft 12 output 20.0`. A vision tower comes last, as
//! `tower PATCH CELL MAX_CELLS WIDTH` and its entry point.
//!
//! A block float names its codes, its scales and its block: `e2m1_e8m0_1x32`. An encoded weight names its two tensors,
//! `"w" * "w_scales"`, and a slice adds its first row and the shape of its tensor: `"w" from 64 of [8, 32, 16]`.

mod parse;
mod print;
mod stored;
mod tokens;

pub use tokens::ParseError;

use crate::{Collective, Map, Op, Reduction};

const REDUCTIONS: [(&str, Reduction); 3] = [("sum", Reduction::Sum), ("max", Reduction::Max), ("min", Reduction::Min)];

/// The operations that have no attributes.
const PLAIN_OPS: [(&str, Op); 30] = [
    ("neg", Op::Map(Map::Neg)),
    ("abs", Op::Map(Map::Abs)),
    ("sqrt", Op::Map(Map::Sqrt)),
    ("exp", Op::Map(Map::Exp)),
    ("log", Op::Map(Map::Log)),
    ("sin", Op::Map(Map::Sin)),
    ("cos", Op::Map(Map::Cos)),
    ("tanh", Op::Map(Map::Tanh)),
    ("add", Op::Map(Map::Add)),
    ("sub", Op::Map(Map::Sub)),
    ("mul", Op::Map(Map::Mul)),
    ("div", Op::Map(Map::Div)),
    ("max", Op::Map(Map::Max)),
    ("min", Op::Map(Map::Min)),
    ("at_least", Op::Map(Map::AtLeast)),
    ("where", Op::Map(Map::Where)),
    ("xor", Op::Map(Map::Xor)),
    ("rem", Op::Map(Map::Rem)),
    ("take", Op::Take),
    ("gather", Op::Gather),
    ("gather_rows", Op::GatherRows),
    ("matmul", Op::Matmul),
    ("routed_matmul", Op::RoutedMatmul),
    ("dispatch", Op::Dispatch),
    ("grouped_matmul", Op::GroupedMatmul),
    ("collect", Op::Collect),
    ("merge", Op::Merge),
    ("write", Op::Write),
    ("all_reduce", Op::Collective(Collective::AllReduce)),
    ("all_gather", Op::Collective(Collective::AllGather)),
];

fn name_in<T: PartialEq>(table: &[(&'static str, T)], item: &T) -> &'static str {
    table.iter().find(|(_, known)| known == item).expect("every variant has a name").0
}
