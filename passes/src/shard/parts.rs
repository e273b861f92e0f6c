//! Finds the values of which each rank of a replica can compute a part, from its own parts of weights and with no
//! collective.

use std::collections::BTreeSet;

use dsc_abi::encoding::Geometry;
use dsc_ir::{Class, Format, Function, Op, Operand, ParallelConfig, Program, Sets, Source, Type, Value, View};

use crate::experts::users;
use crate::{Place, operand_places};

/// One call of a block, which is examined for what the ranks of `layout` can compute in parts.
#[derive(Clone, Copy)]
pub(super) struct Parts<'p> {
    pub(super) program: &'p Program,
    pub(super) block: &'p Function,
    pub(super) operands: &'p [Operand],
    pub(super) layout: ParallelConfig,
}

impl Parts<'_> {
    /// The number of weight elements that are sharded if `value` is computed in parts along `axis`, for `user` alone.
    /// It is zero if that cannot be done, or if something else would need those weights whole anyway.
    pub(super) fn gain(self, value: Value, axis: usize, user: Option<Value>) -> usize {
        let mut cut = BTreeSet::new();
        if self.derive(value, axis, &mut cut).is_none() {
            return 0;
        }
        let (mut from_weights, mut numbers) = (BTreeSet::new(), 0);
        for &member in &cut {
            let inst = &self.block[member];
            let is_weight = matches!(inst.op, Op::Param(..)) && inst.ty.keep().is_none();
            if is_weight || inst.operands.iter().any(|operand| from_weights.contains(operand)) {
                from_weights.insert(member);
                numbers += if is_weight { inst.ty.elements() } else { 0 };
            }
        }
        let is_inside = |reader: Option<Value>| reader == user || reader.is_some_and(|reader| cut.contains(&reader));
        if from_weights.iter().all(|&member| users(self.block, member).all(is_inside)) { numbers } else { 0 }
    }

    pub(super) fn can_cut(self, value: Value, axis: usize) -> bool {
        self.derive(value, axis, &mut BTreeSet::new()).is_some()
    }

    fn derive(self, value: Value, axis: usize, cut: &mut BTreeSet<Value>) -> Option<()> {
        cut.insert(value);
        let operands = self.block[value].operands.iter().zip(self.operand_axes(value, axis)?);
        operands.filter_map(|(&operand, axis)| Some((operand, axis?))).try_for_each(|(x, at)| self.derive(x, at, cut))
    }

    /// The axis along which each operand is needed in part, or `None` for one that is needed whole, to compute a part
    /// of `value` along `axis`. The result is `None` if no such part can be computed.
    pub(super) fn operand_axes(self, value: Value, axis: usize) -> Option<Vec<Option<usize>>> {
        let inst = &self.block[value];
        let (types, len) = (self.block.types(&inst.operands), inst.ty.shape[axis]);
        if !len.is_multiple_of(self.layout.tp) {
            return None;
        }
        let (same, is_last) = (Some(axis), axis + 1 == inst.ty.shape.len());
        match inst.op {
            Op::Param(index, _) => self.can_hold_part(self.operands[index], axis).then(Vec::new),
            Op::View(View::Broadcast { axis: added, .. }) if added == axis => Some(vec![None]),
            Op::Quantize(rounding) if is_last => self.keeps_blocks(len, rounding.block()).then(|| vec![same]),
            Op::Restrict(_) => Some(vec![same]),
            Op::Write => (axis == 0).then(|| vec![same; 2]),
            Op::Matmul if types[1].shape.len() == 2 => is_last.then(|| vec![None, Some(0)]),
            Op::Matmul => (axis == 0).then(|| vec![same; 2]),
            Op::RoutedMatmul => (is_last && self.layout.ep == 1).then(|| vec![None, Some(1), None]),
            Op::Attend(options) if axis == 0 && options.split.is_none() => {
                let is_shared = |nth: usize| (1..=2).contains(&nth) && types[nth].shape[0] == 1;
                Some((0..types.len()).map(|nth| same.filter(|_| !is_shared(nth))).collect())
            }
            Op::AttendSets(_) if axis == 0 => {
                Some((0..types.len()).map(|nth| same.filter(|_| nth == 0 || Sets::sink(&types) == Some(nth))).collect())
            }
            // A rank can compute a part alone wherever a tile can.
            Op::Map(_) | Op::View(_) | Op::Reduce(..) | Op::Concat(_) | Op::TopK(_) | Op::Take | Op::Quantize(_) => {
                let places = operand_places(&inst.op, &types, &inst.ty, Place::Tile(axis))?;
                Some(places.into_iter().map(Place::axis).collect())
            }
            _ => None,
        }
    }

    fn can_hold_part(self, operand: Operand, axis: usize) -> bool {
        let Operand::Global(id) = operand else { return false };
        let global = &self.program.globals[id.0];
        let Type { class, format, ref shape } = global.ty;
        match (&global.source, format) {
            (Source::Supplied(_) | Source::Constant(_) | Source::Integers(_) | Source::Input(_), _) => false,
            _ if matches!(class, Class::Stack(_)) && axis == 0 => false,
            (_, Format::Encoded(encoding)) => {
                let Geometry { block_rows, block_columns, .. } = encoding.geometry();
                self.keeps_blocks(shape[axis], if axis + 1 == shape.len() { block_columns } else { block_rows })
            }
            _ => true,
        }
    }

    fn keeps_blocks(self, len: usize, block: usize) -> bool {
        self.layout.tp == 1 || len.is_multiple_of(self.layout.tp * block)
    }
}
