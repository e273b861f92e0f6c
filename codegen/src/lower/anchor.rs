//! Stages the operands of anchors, and has each anchor leave its result in a stage.

use dsc_ir::{Format, Inst, Op, Scaled, Value, View};
use dsc_passes::Place;
use dsc_runtime::abi::{BLOCK, INPUT_BLOCK_BYTES};

use super::row::local_view;
use super::{Lowered, Lowering};
use crate::kernel::{Item, Strided};

/// An operand of an anchor, with the place and the format that the anchor reads it in. A packed format stands for bytes
/// that meet such weights.
type Wanted = (Value, Place, Format);

impl Lowering<'_> {
    /// Makes the anchors' operands at the places that `select` accepts addressable for all rows of the block.
    pub(super) fn stage_operands(&mut self, select: impl Fn(Place) -> bool) -> Lowered<()> {
        let mut to_fill = Vec::new();
        for anchor in self.anchor_values() {
            for wanted in self.row_operands(anchor)?.into_iter().filter(|&(_, place, _)| select(place)) {
                self.stage(wanted, &mut to_fill)?;
            }
        }
        if to_fill.is_empty() {
            return Ok(());
        }
        self.for_each_row(|this, row| {
            to_fill.iter().try_for_each(|&(value, place, ref stage): &(Value, Place, Strided)| {
                let to = stage.row(row.index.clone());
                let store = if to.address.format.is_packed() { Self::store_bytes } else { Self::store };
                store(this, row, value, place, &to)
            })
        })
    }

    /// Computes each anchor for the current tile.
    pub(super) fn anchors(&mut self) -> Lowered<()> {
        for anchor in self.anchor_values() {
            let (inst, place) = (&self.function[anchor], self.place(anchor));
            let staged: Vec<Strided> = self.row_operands(anchor)?.iter().map(|key| self.staged[key].clone()).collect();
            let output = self.out.rows(self.fused.schedule.rows_per_block, inst.ty.format, &self.shape(anchor, place));
            match inst.op {
                Op::Attend(options) => self.attend(anchor, options, &staged[0], &output)?,
                Op::AttendSets(options) => self.attend_sets(anchor, options, &staged, &output)?,
                Op::Select(options) => self.select(anchor, options, &staged, &output)?,
                Op::ContractChosen => self.contract_chosen(inst.operands[1], &staged[0], &staged[1], &output)?,
                Op::ContractGroups => {
                    self.dot_stacked(&staged[0], (inst.operands[1], Item::Group.into()), &output, Item::Rows.into())?;
                }
                Op::Contract => {
                    let weights = self.memory(inst.operands[1])?.first;
                    self.contract(&staged[0], &self.narrow(&weights, place), &output)?;
                }
                _ => unreachable!("`{}` is an anchor with no lowering", inst.op),
            }
            self.anchored.insert(anchor, output);
        }
        Ok(())
    }

    pub(super) fn anchor_values(&self) -> Vec<Value> {
        self.function.insts().filter(|(_, inst)| dsc_passes::is_anchor(&inst.op)).map(|(value, _)| value).collect()
    }

    fn row_operands(&mut self, anchor: Value) -> Lowered<Vec<Wanted>> {
        let (inst, places) = (&self.function[anchor], self.operand_places(anchor));
        let format_of = |value: Value| self.function[value].ty.format;
        let with_rows = inst.operands.iter().zip(places).filter(|&(_, place)| place != Place::Memory);
        let mut wanted: Vec<Wanted> =
            with_rows.map(|(&value, place)| (value, place, format_of(value).widened())).collect();

        let is_product = matches!(inst.op, Op::Contract | Op::ContractChosen | Op::ContractGroups);
        if is_product
            && self.function[inst.operands[0]].op == Op::Quantize(Scaled::BYTES)
            && let weights @ Inst { op: Op::Param(..), .. } = &self.function[inst.operands[1]]
            && let (Format::Scaled(scaled), &[.., rows, len]) = (weights.ty.format, &weights.ty.shape[..])
            && scaled.takes_bytes([rows, len])
        {
            wanted[0].2 = weights.ty.format;
        }
        let takes_bf16 = |format: Format| format == Format::Bf16 || format.is_packed();
        if is_product && format_of(inst.operands[0]) == Format::Bf16 && takes_bf16(format_of(inst.operands[1])) {
            let weights = self.memory(inst.operands[1])?.first;
            if self.reads_along_rows(&weights) {
                wanted[0].2 = Format::Bf16;
            }
        }
        Ok(wanted)
    }

    /// Finds or makes room for an operand. What still has to be computed is added to `to_fill`.
    fn stage(&mut self, wanted: Wanted, to_fill: &mut Vec<(Value, Place, Strided)>) -> Lowered<Strided> {
        if let Some(staged) = self.staged.get(&wanted) {
            return Ok(staged.clone());
        }
        let (value, place, format) = wanted;
        let (inst, mut shape) = (&self.function[value], self.shape(value, place));
        if let (Format::Scaled(_), Some(len)) = (format, shape.last_mut()) {
            *len = len.div_ceil(BLOCK) * INPUT_BLOCK_BYTES;
        }
        let usable = |rows: &Strided| rows.first.address.format == format && rows.first.is_adjacent(shape.len() - 1);
        let staged = match (self.in_place(value, place)?.filter(usable), &inst.op) {
            (Some(rows), _) => rows,
            // What is repeated is staged once.
            (None, Op::View(view @ View::Broadcast { axis, .. }))
                if axis + 1 < shape.len() && place == Place::Whole =>
            {
                let source = self.stage((inst.operands[0], place, format), to_fill)?;
                source.map(|window| window.view(view).expect("a broadcast moves nothing"))
            }
            (None, _) => {
                let stage = self.out.rows(self.fused.schedule.rows_per_block, format, &shape);
                to_fill.push((value, place, stage.clone()));
                stage
            }
        };
        self.staged.insert(wanted, staged.clone());
        Ok(staged)
    }

    /// The block's rows of `value`, if they lie in a parameter.
    fn in_place(&mut self, value: Value, place: Place) -> Lowered<Option<Strided>> {
        let (inst, own) = (&self.function[value], self.place(value));
        let rows = match &inst.op {
            _ if own == Place::Memory => {
                let all = self.memory(value)?;
                Some(Strided { first: all.row(Item::FirstRow.into()), ..all })
            }
            Op::View(view) => self.in_place(inst.operands[0], self.operand_places(value)[0])?.and_then(|source| {
                Some(Strided { first: source.first.view(&local_view(view, &self.shape(value, own)))?, ..source })
            }),
            _ => None,
        };
        let is_whole = own.axis().is_none();
        Ok(rows.map(|rows| if is_whole { rows.map(|window| self.narrow(window, place)) } else { rows }))
    }
}
