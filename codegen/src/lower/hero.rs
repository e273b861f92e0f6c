//! Lowers a kernel's heroes, which are its matmuls, attentions and selections. Their operands are first put in stages,
//! and each leaves its result in one.

use dsc_abi::cpu::int8_block_bytes;
use dsc_abi::encoding::INT8_BLOCK;
use dsc_ir::{Format, Op, Rounding, Value, View};
use dsc_passes::Place;

use super::row::local_view;
use super::{Lowered, Lowering};
use crate::kernel::{Item, Strided};

/// An operand of a hero, with the place and the format that the hero reads it in. An encoded format stands for int8
/// activations that are multiplied with weights of that format.
type Wanted = (Value, Place, Format);

impl Lowering<'_> {
    /// Stages, for all rows of the block, each operand of a hero whose place `select` accepts.
    pub(super) fn stage_operands(&mut self, select: impl Fn(Place) -> bool) -> Lowered<()> {
        let mut to_fill = Vec::new();
        for hero in self.hero_values() {
            for wanted in self.row_operands(hero)?.into_iter().filter(|&(_, place, _)| select(place)) {
                self.stage(wanted, &mut to_fill)?;
            }
        }
        if to_fill.is_empty() {
            return Ok(());
        }
        self.for_each_row(|this, row| {
            to_fill.iter().try_for_each(|&(value, place, ref stage): &(Value, Place, Strided)| {
                let to = stage.row(row.index.clone());
                let store = if to.address.format.is_encoded() { Self::store_int8 } else { Self::store };
                store(this, row, value, place, &to)
            })
        })
    }

    /// Computes each hero for the current tile.
    pub(super) fn heroes(&mut self) -> Lowered<()> {
        for hero in self.hero_values() {
            let (inst, place) = (&self.function[hero], self.place(hero));
            let staged: Vec<Strided> = self.row_operands(hero)?.iter().map(|key| self.staged[key].clone()).collect();
            let output = if self.stores_itself() {
                let all = self.result_rows(0);
                Strided { first: self.narrow(&all.row(Item::FirstRow.into()), place), ..all }
            } else {
                self.out.rows(self.fused.schedule.rows_per_block, inst.ty.format, &self.shape(hero, place))
            };
            match inst.op {
                Op::Attend(options) => self.attend(hero, options, &staged[0], &output)?,
                Op::AttendSets(options) => self.attend_sets(hero, options, &staged, &output)?,
                Op::Select(options) => self.select(hero, options, &staged, &output)?,
                Op::RoutedMatmul => self.routed_matmul(inst.operands[1], &staged[0], &staged[1], &output)?,
                Op::GroupedMatmul => {
                    self.dot_stacked(&staged[0], (inst.operands[1], Item::Group.into()), &output, Item::Rows.into())?;
                }
                Op::Matmul => {
                    let weights = self.memory(inst.operands[1])?.first;
                    let place = if weights.shape.len() == 2 { Place::Tile(0) } else { place };
                    self.matmul(&staged[0], &self.narrow(&weights, place), &output)?;
                }
                _ => unreachable!("`{}` is a hero with no lowering", inst.op),
            }
            self.hero_results.insert(hero, output);
        }
        Ok(())
    }

    /// Whether the kernel's one result is an attention, which then writes straight to it. A stage for so large a result
    /// might not fit a GPU's shared memory.
    pub(super) fn stores_itself(&self) -> bool {
        let is_attention = |result| matches!(self.function[result].op, Op::Attend(_));
        matches!(self.function.results[..], [result] if is_attention(result) && self.hero_values() == [result])
    }

    pub(super) fn hero_values(&self) -> Vec<Value> {
        self.function.insts().filter(|(_, inst)| dsc_passes::is_hero(&inst.op)).map(|(value, _)| value).collect()
    }

    /// The operands of `hero` that have rows, each as the hero wants it staged.
    fn row_operands(&mut self, hero: Value) -> Lowered<Vec<Wanted>> {
        let (inst, places) = (&self.function[hero], self.operand_places(hero));
        let format_of = |value: Value| self.function[value].ty.format;
        let with_rows = inst.operands.iter().zip(places).filter(|&(_, place)| place != Place::Memory);
        let mut wanted: Vec<Wanted> =
            with_rows.map(|(&value, place)| (value, place, format_of(value).widened())).collect();

        let is_product = matches!(inst.op, Op::Matmul | Op::RoutedMatmul | Op::GroupedMatmul);
        if is_product
            && self.function[inst.operands[0]].op == Op::Quantize(Rounding::Int8)
            && self.function.takes_int8(inst.operands[1])
        {
            wanted[0].2 = format_of(inst.operands[1]);
        }
        let takes_bf16 = |format: Format| format == Format::Bf16 || format.is_encoded();
        if is_product && format_of(inst.operands[0]) == Format::Bf16 && takes_bf16(format_of(inst.operands[1])) {
            let weights = self.memory(inst.operands[1])?.first;
            let has_pairs = weights.address.format == Format::Bf16 && weights.shape[weights.shape.len() - 1] % 2 == 0;
            if has_pairs || self.reads_along_rows(&weights) {
                wanted[0].2 = Format::Bf16;
            }
        }
        Ok(wanted)
    }

    /// Finds an operand in memory, or makes a stage for it. A new stage is added to `to_fill`, for the caller to
    /// compute.
    fn stage(&mut self, wanted: Wanted, to_fill: &mut Vec<(Value, Place, Strided)>) -> Lowered<Strided> {
        if let Some(staged) = self.staged.get(&wanted) {
            return Ok(staged.clone());
        }
        let (value, place, format) = wanted;
        let (inst, mut shape) = (&self.function[value], self.shape(value, place));
        if let (Format::Encoded(weights), Some(len)) = (format, shape.last_mut()) {
            *len = len.div_ceil(INT8_BLOCK) * int8_block_bytes(weights);
        }
        let usable = |rows: &Strided| rows.first.address.format == format && rows.first.is_adjacent(shape.len() - 1);
        let staged = match (self.in_place(value, place)?.filter(usable), &inst.op) {
            (Some(rows), _) => rows,
            // A broadcast operand is staged once, and not once for each repeat.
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

    /// The block's rows of `value`, if they can be read where they lie in a parameter.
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
