//! The legality of fusion: which operations can be computed at which place in a kernel. That alone decides what may
//! fuse, and the cost model decides what does.

use dsc_ir::{Class, Op, Type, View};

use crate::Place::{self, Memory, Operand, Row, Tile, Whole};

/// The place at which `op` needs each operand in order to give `result` at `place`, or `None` if it cannot give it
/// there.
pub fn operand_places(op: &Op, operands: &[&Type], result: &Type, place: Place) -> Option<Vec<Place>> {
    let all = |place| Some(vec![place; operands.len()]);
    let is_tiled_on = |axis| place.axis() == Some(axis);
    // The operands take the same kind of place, along their axis that corresponds to the result's.
    let along = |corresponding: &dyn Fn(usize) -> Option<usize>| match place {
        Memory | Row | Whole => all(place),
        Operand(axis) => all(Operand(corresponding(axis)?)),
        Tile(axis) => all(Tile(corresponding(axis)?)),
    };
    match op {
        Op::View(view) if place == Memory => {
            // A sort reads its indices as one run, and only a weight's layout is known well enough to reshape it.
            let keeps_addresses = result.format.is_real() && !matches!(view, View::Reshape(_));
            (result.class == Class::Fixed || keeps_addresses).then(|| vec![Memory])
        }
        _ if place == Memory => None,
        Op::Param(..) | Op::Collective(_) => None,
        Op::Token(_) | Op::Position(_) | Op::Scalar(_) | Op::Map(_) => all(place),
        Op::View(view) => along(&|axis| source_axis(view, &operands[0].shape, &result.shape, axis)),
        Op::Reduce(_, reduced) => along(&|axis| Some(axis + usize::from(axis >= *reduced))),
        Op::Concat(joined) => along(&|axis| (axis != *joined).then_some(axis)),
        Op::TopK(_) | Op::Take | Op::Quantize(_) => along(&|axis| (axis + 1 < result.shape.len()).then_some(axis)),
        Op::Repeat(_) => along(&|_| None),
        Op::Gather if place.axis().is_some() && (operands[0].format.is_encoded() || !operands[1].shape.is_empty()) => {
            None
        }
        Op::Gather => Some(vec![Memory, if place == Row { Row } else { Whole }]),
        Op::GatherRows => place.axis().is_none().then(|| vec![Memory, place]),
        Op::Collect | Op::Recall(_) if is_tiled_on(0) => None,
        Op::Dispatch | Op::Collect | Op::Restrict(_) | Op::Merge | Op::Recall(_) => all(Memory),
        Op::Sort(_) => (place == Row).then(|| vec![Memory]),
        Op::Write if result.format.is_encoded() && place != Row => None,
        Op::Write => Some(vec![Memory, place]),
        Op::Matmul if place == Tile(result.shape.len() - 1) => Some(vec![Whole, Memory]),
        Op::Matmul => (place == Tile(0) && operands[1].shape.len() == 3).then(|| vec![Operand(0), Memory]),
        Op::RoutedMatmul => (place == Tile(1)).then(|| vec![Whole, Memory, Whole]),
        Op::GroupedMatmul => (place == Tile(0)).then(|| vec![Whole, Memory, Memory]),
        Op::Attend(options) => {
            let queries = if options.split.is_some() { Whole } else { Operand(0) };
            (place == Tile(0)).then(|| std::iter::once(queries).chain(vec![Memory; operands.len() - 1]).collect())
        }
        Op::AttendSets(_) | Op::Select(_) => {
            let queries = if let Op::Select(_) = op { Whole } else { Operand(0) };
            let others = operands[1..].iter().map(|ty| if ty.rows().is_some() { Whole } else { Memory });
            (place == Tile(0)).then(|| std::iter::once(queries).chain(others).collect())
        }
    }
}

/// The operand's axis such that a fraction of it holds exactly the same fraction of the view's `axis`.
fn source_axis(view: &View, from: &[usize], to: &[usize], axis: usize) -> Option<usize> {
    match *view {
        View::Reshape(_) => {
            let outer: usize = to[..axis].iter().product();
            (0..from.len()).rfind(|&source| from[..source].iter().product::<usize>() == outer)
        }
        View::Slice { axis: sliced, .. } => (axis != sliced).then_some(axis),
        View::Broadcast { axis: added, .. } => (axis != added).then(|| axis - usize::from(axis > added)),
        View::Transpose(a, b) if axis == a || axis == b => Some(a + b - axis),
        View::Transpose(..) => Some(axis),
    }
}
