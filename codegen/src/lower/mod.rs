//! Lowers a fused kernel to the kernel IR.
//!
//! Every kernel has the same three steps. The prologue stages the whole rows that its heroes (matmuls, attentions and
//! selections) read. For each tile, every hero then leaves its result in a stage. A last loop over the rows, the
//! epilogue, computes the rest and stores it. A row kernel is that last loop alone.
//!
//! A tiled kernel's results divide into **units**, such as columns or heads, and a tile has some of them. A value's
//! [`Place`] says whether a work item has all of it or only the tile's part.

mod attend;
mod cache;
mod emit;
mod hero;
mod labels;
mod lookup;
mod matmul;
mod row;
mod select;
mod sets;

use std::collections::BTreeMap;

use dsc_ir::{Class, Encoding, Format, Function, Op, TokenDim, Value};
use dsc_passes::{Place, Schedule, operand_places};

use crate::Error;
use crate::kernel::{
    Address, Composite, Encoded, Field, Index, Item, Kernel, Memory, Param, Routine, StageId, Statement, Strided,
    Whole, Window,
};
pub(crate) use cache::cache_layout;
use emit::Emitter;
use row::Row;

/// The outcome of lowering. An error says what is not supported.
type Lowered<T> = Result<T, &'static str>;

/// The kernel IR of `fused`, for an executable whose largest step has `max_rows` tokens.
pub fn lower(fused: &dsc_passes::Kernel, max_rows: usize) -> Result<Kernel, Error> {
    let name = fused.name.clone();
    let mut lowering = Lowering {
        fused,
        function: &fused.body,
        places: fused.places.clone(),
        max_rows,
        out: Emitter::default(),
        tile_units: TileUnits { first: Index::ZERO, count: fused.schedule.units },
        staged: BTreeMap::new(),
        hero_results: BTreeMap::new(),
    };
    match lowering.sections() {
        Ok((prologue, body)) => {
            let Schedule { prefetch, without, .. } = fused.schedule;
            let routine = Routine { prologue, body, prefetch, without, ..lowering.out.finish() };
            Ok(Kernel { name, params: labels::of(fused, &routine.params), routine })
        }
        Err(reason) => Err(Error::Unsupported { kernel: name, reason }),
    }
}

/// The state of lowering one fused kernel. Each submodule adds the methods for its operations.
struct Lowering<'k> {
    fused: &'k dsc_passes::Kernel,
    /// The kernel's body, or that of the loop in it that is being lowered.
    function: &'k Function,
    places: Vec<Place>,
    max_rows: usize,
    out: Emitter,
    tile_units: TileUnits,
    /// The heroes' operands that are ready, for the block's rows.
    staged: BTreeMap<(Value, Place, Format), Strided>,
    /// The heroes' results, for the block's rows and the current tile.
    hero_results: BTreeMap<Value, Strided>,
}

/// The range of units that the current tile covers.
struct TileUnits {
    first: Index,
    count: usize,
}

impl Lowering<'_> {
    /// Lowers the kernel to its prologue and its body.
    fn sections(&mut self) -> Lowered<(Vec<Statement>, Vec<Statement>)> {
        let prologue = self.nested(|this| this.stage_operands(|place| place == Place::Whole))?;

        // Tiles have constant shapes, so a short last tile gets code of its own.
        let (units, per_tile) = (self.fused.schedule.units, self.fused.schedule.units_per_tile);
        let whole_tiles = self.nested(|this| this.tile(per_tile))?;
        if units % per_tile == 0 {
            return Ok((prologue, whole_tiles));
        }
        let last_tile = self.nested(|this| this.tile(units % per_tile))?;
        let (left, right) = (Item::Tile.into(), (units / per_tile).into());
        Ok((prologue, vec![Statement::IfLess { left, right, then: whole_tiles, otherwise: last_tile }]))
    }

    /// Emits the work of a tile that has `count` units.
    fn tile(&mut self, count: usize) -> Lowered<()> {
        self.tile_units = TileUnits { first: Index::from(Item::Tile) * self.fused.schedule.units_per_tile, count };
        self.staged.retain(|&(_, place, _), _| place == Place::Whole);
        self.stage_operands(|place| place != Place::Whole)?;
        self.heroes()?;

        let results = &self.function.results;
        if let Op::Sort(groups) = self.function[results[0]].op {
            return self.sort(results[0], groups);
        }
        if self.stores_itself() {
            return Ok(());
        }
        self.for_each_row(|this, row| {
            results.iter().enumerate().try_for_each(|(index, &result)| this.store_result(row, index, result))
        })
    }

    fn sort(&mut self, result: Value, groups: usize) -> Lowered<()> {
        let choices = self.memory(self.function[result].operands[0])?;
        let slots = Index::from(Item::Rows) * choices.row_stride;
        let output = self.out.address(Param::Output(0), Index::ZERO);
        self.out.push(Statement::Sort { choices: choices.first.address, slots, groups, output });
        Ok(())
    }

    fn store_result(&mut self, row: &mut Row, index: usize, result: Value) -> Lowered<()> {
        let (inst, place) = (&self.function[result], self.place(result));
        if inst.op == Op::Write {
            return self.write(row, result);
        }
        let output = self.result_rows(index).row(row.absolute());
        self.store(row, result, place, &self.narrow(&output, place))
    }

    /// All rows of one of the kernel's results.
    fn result_rows(&mut self, index: usize) -> Strided {
        let ty = &self.function[self.function.results[index]].ty;
        let first = Window::dense(self.out.param(Param::Output(index)), ty.format, &ty.shape);
        Strided { first, row_stride: ty.elements() }
    }

    fn place(&self, value: Value) -> Place {
        self.places[value.0]
    }

    /// The places at which the operands of `value` are needed.
    fn operand_places(&self, value: Value) -> Vec<Place> {
        let inst = &self.function[value];
        operand_places(&inst.op, &self.function.types(&inst.operands), &inst.ty, self.place(value))
            .expect("fusion placed the value where it can be computed")
    }

    /// Where the current tile starts on an axis of this length, and how much of it the tile has.
    fn span(&self, len: usize) -> (Index, usize) {
        let per_unit = len / self.fused.schedule.units;
        (self.tile_units.first.clone() * per_unit, self.tile_units.count * per_unit)
    }

    /// The shape of the part of `value` that a work item has at `place`.
    fn shape(&self, value: Value, place: Place) -> Vec<usize> {
        let mut shape = self.function[value].ty.shape.clone();
        if let Some(axis) = place.axis() {
            shape[axis] = self.span(shape[axis]).1;
        }
        shape
    }

    /// The part of the window `whole` that a work item has at `place`.
    fn narrow(&self, whole: &Window, place: Place) -> Window {
        let Some(axis) = place.axis() else { return whole.clone() };
        let (start, len) = self.span(whole.shape[axis]);
        whole.slice(axis, start, len)
    }

    /// All rows of a parameter, or of a view of one.
    fn memory(&mut self, value: Value) -> Lowered<Strided> {
        let inst = &self.function[value];
        match &inst.op {
            Op::Param(index, ty) => Ok(Strided {
                first: Window::dense(self.out.param(Param::Input(*index)), ty.format, &ty.shape),
                row_stride: if ty.class == Class::Fixed { 0 } else { ty.elements() },
            }),
            Op::View(view) => {
                let source = self.memory(inst.operands[0])?;
                let first = source.first.view(view).ok_or("it reshapes a weight across uneven strides")?;
                Ok(Strided { first, ..source })
            }
            _ => unreachable!("only parameters and their views are in memory"),
        }
    }

    /// One matrix of a stack.
    fn stacked(&mut self, stack: Value, entry: Index) -> Lowered<Window> {
        let whole = self.memory(stack)?.first;
        let Memory::Param(param) = whole.address.memory else { unreachable!("a stack is a parameter") };
        Ok(Window::dense(Memory::Stacked(param, Box::new(entry)), whole.address.format, &whole.shape[1..]))
    }

    /// The whole encoded matrix that `window` lies in.
    fn encoded_matrix(&mut self, window: &Window, format: Encoding) -> Encoded {
        let (Memory::Param(param) | Memory::Stacked(param, _)) = window.address.memory else {
            unreachable!("an encoded matrix is a parameter")
        };
        let input = self.out.input_of(param);
        let scales = match format.geometry().scales {
            Some(_) => match (self.out.param(Param::Scales(input)), &window.address.memory) {
                (Memory::Param(stack), Memory::Stacked(_, entry)) => Memory::Stacked(stack, entry.clone()),
                (scales, _) => scales,
            },
            None => window.address.memory.clone(),
        };
        let shape = &self.function[self.function.params()[input]].ty.shape;
        Encoded::matrix(format, [window.address.memory.clone(), scales], shape[shape.len() - 1])
    }

    /// The address of the `field` of `row` in the step's metadata.
    fn table(&mut self, dim: TokenDim, field: Field, row: Index) -> Address {
        self.out.address(Param::Table(dim, field), row)
    }

    /// The statements that `body` emits.
    fn nested(&mut self, body: impl FnOnce(&mut Self) -> Lowered<()>) -> Lowered<Vec<Statement>> {
        let outer = self.out.swap(Vec::new());
        body(self)?;
        Ok(self.out.swap(outer))
    }

    /// Emits a [`Composite`], whose two forms come from `parts` and `whole`. A work item runs it `times` times.
    fn composite(
        &mut self,
        times: usize,
        parts: impl FnOnce(&mut Self) -> Lowered<()>,
        whole: impl FnOnce(&mut Self) -> Lowered<Whole>,
    ) -> Lowered<()> {
        let (parts, outer) = (self.nested(parts)?, self.out.swap(Vec::new()));
        let whole = whole(self)?;
        let (setup, is_alone) = (self.out.swap(outer), times == 1 && self.hero_values().len() == 1);
        self.out.push(Statement::Composite(Composite { setup, whole, parts, is_alone }));
        Ok(())
    }

    fn for_range(
        &mut self,
        (start, end, step): (Index, Index, usize),
        body: impl FnOnce(&mut Self, Index) -> Lowered<()>,
    ) -> Lowered<()> {
        if (&start, &end) == (&Index::ZERO, &Index::Constant(1)) {
            return body(self, Index::ZERO);
        }
        let var = self.out.var();
        let body = self.nested(|this| body(this, var.into()))?;
        self.out.push(Statement::Loop { var, start, end, step, body });
        Ok(())
    }

    fn for_each(&mut self, count: impl Into<Index>, body: impl FnOnce(&mut Self, Index) -> Lowered<()>) -> Lowered<()> {
        self.for_range((Index::ZERO, count.into(), 1), body)
    }

    fn for_each_row(&mut self, body: impl FnOnce(&mut Self, &mut Row) -> Lowered<()>) -> Lowered<()> {
        self.in_parallel(Item::Rows.into(), |this, index| body(this, &mut Row::new(index)))
    }

    /// Emits a loop whose iterations are independent. `body` may not emit a hero.
    fn in_parallel(&mut self, count: Index, body: impl FnOnce(&mut Self, Index) -> Lowered<()>) -> Lowered<()> {
        let (var, shared) = (self.out.var(), self.out.stage_count());
        let body = self.nested(|this| body(this, var.into()))?;
        let private = (shared..self.out.stage_count()).map(StageId).collect();
        self.out.push(Statement::Parallel { var, count, private, body });
        Ok(())
    }
}
