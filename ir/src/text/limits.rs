//! The limits on a user's `.ir` file. They bound the time of compiling, and keep offsets within a row in 32 bits.

use crate::{
    Attend, Cache, Class, GlobalId, Inst, Op, Operand, Program, Retention, Rows, Source, TokenDim, Type, View,
    VisionTower,
};

pub(super) const FUNCTION_OPERATIONS: usize = 512;
pub(super) const FILE_OPERATIONS: usize = 16_384;
/// The most operations in a whole step, in which a function counts once for each call.
pub(super) const STEP_OPERATIONS: usize = 131_072;
const AXES: usize = 8;
/// The most elements in one row of an activation, or in one entry of a cache.
const ROW_ELEMENTS: usize = 1 << 21;
/// The most elements in a `fixed` value that is computed, as opposed to a weight or a view of one.
const FIXED_ELEMENTS: usize = 1 << 24;
const AXIS: usize = 1 << 30;
pub(super) const MATRICES: usize = 4096;
const ITERATIONS: usize = 10_000;
const SIZES: usize = 256;

/// Whether only the passes may write `op`. Its indices stay in range only in the patterns that they generate.
fn is_internal(op: &Op) -> bool {
    match op {
        Op::Attend(Attend { split, joined, .. }) => split.or(*joined).is_some(),
        _ => matches!(op, Op::Sort(_) | Op::Dispatch | Op::GroupedMatmul | Op::Collect | Op::Merge),
    }
}

fn at_most(what: &str, found: usize, most: usize) -> Result<(), String> {
    if found <= most { Ok(()) } else { Err(format!("{what} is {found}, and the limit is {most}")) }
}

pub(super) fn check_count(what: &str, found: usize, most: usize) -> Result<(), String> {
    at_most(&format!("the number of operations in {what}"), found, most)
}

pub(super) fn check_sizes(found: usize) -> Result<(), String> {
    at_most("the number of sizes", found, SIZES)
}

pub(super) fn check_tower(tower: VisionTower) -> Result<(), String> {
    match tower.limits().max_rows {
        0 => Err("the tower takes no patch".to_owned()),
        patches => at_most("the number of patches", patches, ROW_ELEMENTS),
    }
}

pub(super) fn check_inst(Inst { op, ty, .. }: &Inst) -> Result<(), String> {
    match op {
        op if is_internal(op) => return Err(format!("only the compiler may write `{op}`")),
        Op::Repeat(repeat) => at_most("the number of turns", repeat.times, ITERATIONS)?,
        Op::Select(select) => {
            for pool in [select.within, select.picks].into_iter().flatten() {
                at_most("the size of a pool", pool.older.max(1).saturating_mul(pool.size), ROW_ELEMENTS)?;
            }
        }
        _ => {}
    }
    let is_stored = matches!(op, Op::Param(..) | Op::View(View::Reshape(_) | View::Slice { .. } | View::Transpose(..)));
    if ty.class == Class::Fixed && !is_stored {
        at_most("the size of a computed constant", ty.elements(), FIXED_ELEMENTS)?;
    }
    check_type(ty)
}

/// Refuses a cache that is read and never written, since it would hold uninitialised memory.
pub(super) fn check_written(program: &Program, id: GlobalId) -> Result<(), String> {
    if !matches!(program.globals[id.0].source, Source::Cache(_)) {
        return Ok(());
    }
    let mut is_used = false;
    for call in &program.calls {
        let block = &program.blocks[call.block.0];
        for (_, param) in call.operands.iter().zip(block.params()).filter(|(it, _)| **it == Operand::Global(id)) {
            if block.overwritten().any(|version| version == *param) {
                return Ok(());
            }
            is_used = true;
        }
    }
    if is_used { Err("nothing writes to this cache; read the version that a `write` gives".to_owned()) } else { Ok(()) }
}

pub(super) fn check_type(ty: &Type) -> Result<(), String> {
    at_most("the number of axes", ty.shape.len(), AXES)?;
    ty.shape.iter().try_for_each(|&len| at_most("the length of an axis", len, AXIS))?;
    let dim = match ty.class {
        Class::Fixed => return Ok(()),
        Class::Stack(all) => return at_most("the number of matrices", all.unwrap_or(0).max(ty.shape[0]), MATRICES),
        Class::Rows(Rows { dim, choices: None }) => Some(dim),
        Class::Cache(Cache { keep, written }) => {
            if let Retention::Every(count) | Retention::Last(count) | Retention::Handover(Some(count)) = keep {
                at_most("the number of positions", count, ROW_ELEMENTS)?;
            }
            Some(written)
        }
        Class::Rows(_) | Class::Groups(_) => None,
    };
    if !matches!(dim.map(TokenDim::own), Some(TokenDim::Tokens | TokenDim::Outputs)) {
        return Err(format!("only the compiler may write the type {ty}"));
    }
    at_most("the size of a row", ty.elements(), ROW_ELEMENTS)
}
