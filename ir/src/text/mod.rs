//! The text form. Valid IR prints as text that parses back to an equal value, if each function's name is one word.
//!
//! `docs/ir.md` is its reference. The printer numbers all values, globals and calls, where a person may name them.

mod function;
mod limits;
mod print;
mod program;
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
