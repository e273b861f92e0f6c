//! Lowers the operations that work on one row.

use std::collections::BTreeMap;

use dsc_ir::{Format, Op, Real, Space, Value, View};
use dsc_passes::Place;

use super::{Lowered, Lowering};
use crate::kernel::{Field, Index, Item, Statement, Strided, Tile, TileOp, Window};

/// One turn of a loop over the block's rows.
pub(super) struct Row {
    /// Counted from the block's first row.
    pub(super) index: Index,
    held: BTreeMap<Value, Held>,
}

/// How a value is at hand. Windows and splats become tiles only when they must, as views of them are free.
#[derive(Clone)]
enum Held {
    Window(Window),
    Tile(Tile),
    Splat(Real),
}

impl Row {
    pub(super) fn new(index: Index) -> Self {
        Self { index, held: BTreeMap::new() }
    }

    pub(super) fn absolute(&self) -> Index {
        Index::from(Item::FirstRow) + self.index.clone()
    }
}

impl Lowering<'_> {
    /// Writes what is at hand of `value` at `place` to `to`. Joins and reshapes go straight there.
    pub(super) fn store(&mut self, row: &mut Row, value: Value, place: Place, to: &Window) -> Lowered<()> {
        let inst = &self.function[value];
        if self.place(value) == place && !row.held.contains_key(&value) {
            let places = self.operand_places(value);
            match inst.op {
                Op::Concat(axis) => {
                    let mut start = 0;
                    for &operand in &inst.operands {
                        let len = self.function[operand].ty.shape[axis];
                        self.store(row, operand, place, &to.slice(axis, start, len))?;
                        start += len;
                    }
                    return Ok(());
                }
                Op::View(View::Reshape(_) | View::Broadcast { len: 1, .. }) => {
                    if let Some(to) = to.reshape(&self.shape(inst.operands[0], places[0])) {
                        return self.store(row, inst.operands[0], places[0], &to);
                    }
                }
                _ => {}
            }
        }
        let tile = self.tile_of(row, value, place)?;
        self.out.push(Statement::Store(to.clone(), tile));
        Ok(())
    }

    fn tile_of(&mut self, row: &mut Row, value: Value, place: Place) -> Lowered<Tile> {
        Ok(match self.get(row, value, place)? {
            Held::Tile(tile) => tile,
            Held::Window(window) => self.out.load(&window),
            Held::Splat(number) => self.out.define(TileOp::Splat(number), &self.shape(value, place), false),
        })
    }

    fn window_of(&mut self, row: &mut Row, value: Value, place: Place) -> Lowered<Window> {
        if let Held::Window(window) = self.get(row, value, place)? {
            return Ok(window);
        }
        let tile = self.tile_of(row, value, place)?;
        let window = self.out.spill(tile);
        if self.place(value) == place {
            row.held.insert(value, Held::Window(window.clone()));
        }
        Ok(window)
    }

    /// `value` at `place`, which is where it is computed or else a tile's part of that.
    fn get(&mut self, row: &mut Row, value: Value, place: Place) -> Lowered<Held> {
        let own = self.place(value);
        let held = match row.held.get(&value) {
            Some(held) => held.clone(),
            None => {
                let held = self.compute(row, value)?;
                row.held.insert(value, held.clone());
                held
            }
        };
        if own.axis() == place.axis() || matches!(held, Held::Splat(_)) {
            return Ok(held);
        }
        let whole = self.window_of(row, value, own)?;
        Ok(Held::Window(self.narrow(&whole, place)))
    }

    fn compute(&mut self, row: &mut Row, value: Value) -> Lowered<Held> {
        let (inst, place) = (&self.function[value], self.place(value));
        if place == Place::Memory {
            return Ok(Held::Window(self.memory(value)?.row(row.absolute())));
        }
        let (shape, places, operands) = (self.shape(value, place), self.operand_places(value), &inst.operands);
        let window = match &inst.op {
            Op::Scalar(number) => return Ok(Held::Splat(*number)),
            Op::Map(function) => {
                let tiles =
                    operands.iter().map(|&operand| self.tile_of(row, operand, place)).collect::<Lowered<_>>()?;
                return Ok(Held::Tile(self.out.define(TileOp::Map(*function, tiles), &shape, false)));
            }
            Op::Reduce(reduction, axis) => {
                let tile = self.tile_of(row, operands[0], places[0])?;
                return Ok(Held::Tile(self.out.define(TileOp::Reduce(*reduction, *axis, tile), &shape, false)));
            }
            Op::View(view) => {
                if let splat @ Held::Splat(_) = self.get(row, operands[0], places[0])? {
                    return Ok(splat);
                }
                let (source, view) = (self.window_of(row, operands[0], places[0])?, local_view(view, &shape));
                source.view(&view).unwrap_or_else(|| self.dense_copy(&source).view(&view).expect("it is dense"))
            }
            Op::Concat(_) => {
                let joined = self.out.window(wide(inst.ty.format), &shape);
                self.store(row, value, place, &joined)?;
                joined
            }
            Op::Token(space) => self.row_field(row, *space, Field::Token),
            Op::Position(space) => self.row_field(row, *space, Field::Position),
            Op::TopK(k) => {
                let values = self.window_of(row, operands[0], places[0])?;
                self.top_k(values, *k, &shape)?
            }
            Op::Take => {
                let values = self.window_of(row, operands[0], places[0])?;
                let indices = self.window_of(row, operands[1], places[1])?;
                self.take(values, indices)?
            }
            Op::Gather => {
                let table = self.memory(operands[0])?.first;
                let index = self.window_of(row, operands[1], places[1])?.address.read();
                let entry = table.at(self.out.bind(index.min(table.shape[0] - 1)));
                self.narrow(&entry, place)
            }
            Op::Restrict(space) => {
                let source = self.table(*space, Field::RowIn(Space::Tokens), row.absolute()).read();
                let whole = self.memory(operands[0])?.row(self.out.bind(source));
                self.narrow(&whole, place)
            }
            Op::Merge => self.merge(row, value, &shape)?,
            Op::Dispatch => {
                let source = self.memory(operands[0])?;
                let (slot, choices) = (self.permutation(operands[1], row.absolute(), 0)?, source.first.shape[0]);
                self.narrow(&source.row(slot.clone() / choices).at(slot % choices), place)
            }
            Op::Collect => self.collect(row, value, &shape)?,
            Op::Contract | Op::ContractChosen | Op::ContractGroups | Op::Attend(_) => {
                self.anchored[&value].row(row.index.clone())
            }
            Op::Param(..) | Op::Sort(_) | Op::Write => unreachable!("these are only ever in memory"),
        };
        Ok(Held::Window(window))
    }

    fn row_field(&mut self, row: &Row, space: Space, field: Field) -> Window {
        Window { address: self.table(space, field, row.absolute()), shape: Vec::new(), strides: Vec::new() }
    }

    fn dense_copy(&mut self, window: &Window) -> Window {
        let tile = self.out.load(window);
        self.out.spill(tile)
    }

    fn top_k(&mut self, mut values: Window, k: usize, shape: &[usize]) -> Lowered<Window> {
        if values.address.format != Format::F32 || !values.is_adjacent(shape.len() - 1) {
            values = self.dense_copy(&values);
        }
        let indices = self.out.window(Format::I32, shape);
        self.for_each_list(&[values, indices.clone()], &|this, [values, indices]| {
            let len = values.shape[0];
            this.out.push(Statement::TopK { values: values.address.clone(), len, k, output: indices.address.clone() });
            Ok(())
        })?;
        Ok(indices)
    }

    fn take(&mut self, values: Window, indices: Window) -> Lowered<Window> {
        let taken = self.out.window(wide(values.address.format), &indices.shape);
        self.for_each_list(&[values, indices, taken.clone()], &|this, [values, indices, taken]| {
            this.for_each(indices.shape[0], |this, i| {
                let index = indices.at(i.clone()).address.read().min(values.shape[0] - 1);
                this.out.copy(&taken.at(i), &values.at(index));
                Ok(())
            })
        })?;
        Ok(taken)
    }

    /// Loops over all axes but the last, on which the windows agree.
    fn for_each_list<const N: usize>(
        &mut self,
        windows: &[Window; N],
        body: &dyn Fn(&mut Self, &[Window; N]) -> Lowered<()>,
    ) -> Lowered<()> {
        match windows[0].shape[..] {
            [len, _, ..] => {
                self.for_each(len, |this, i| this.for_each_list(&windows.each_ref().map(|w| w.at(i.clone())), body))
            }
            _ => body(self, windows),
        }
    }

    fn merge(&mut self, row: &Row, value: Value, shape: &[usize]) -> Lowered<Window> {
        let (merged, place) = (self.out.window(Format::F32, shape), self.place(value));
        let operands = &self.function[value].operands;
        let mut from = |operand: Value| {
            let space = self.function[operand].ty.rows().expect("merged values have rows").space;
            let source = self.table(Space::Tokens, Field::RowIn(space), row.absolute()).read();
            let copy = self.nested(|this| {
                let whole = this.memory(operand)?.row(source.clone());
                this.out.copy(&merged, &this.narrow(&whole, place));
                Ok(())
            });
            copy.map(|copy| (source, copy))
        };
        let ((long_row, from_long), (_, from_short)) = (from(operands[0])?, from(operands[1])?);
        self.out.push(Statement::IfLess { left: long_row, right: Index::ZERO, then: from_short, otherwise: from_long });
        Ok(merged)
    }

    fn collect(&mut self, row: &Row, value: Value, shape: &[usize]) -> Lowered<Window> {
        let inst = &self.function[value];
        let collected = self.out.window(wide(inst.ty.format), shape);
        let sorted: Strided = self.memory(inst.operands[0])?;
        let place = self.place(value).axis().map_or(Place::Row, |axis| Place::Tile(axis - 1));
        self.for_each(shape[0], |this, choice| {
            let source = this.permutation(inst.operands[1], row.absolute() * shape[0] + choice.clone(), 1)?;
            this.out.copy(&collected.at(choice), &this.narrow(&sorted.row(source), place));
            Ok(())
        })?;
        Ok(collected)
    }

    /// Entry `index` of a sort's permutation (`column` 0) or of its inverse (1).
    fn permutation(&mut self, groups: Value, index: Index, column: usize) -> Lowered<Index> {
        let sort = self.memory(groups)?.first;
        let entry = sort.shifted(index * 2 + (sort.shape[1] + 1 + column)).address.read();
        Ok(self.out.bind(entry))
    }
}

/// `view`, for a tile's part whose result has `shape`.
pub(super) fn local_view(view: &View, shape: &[usize]) -> View {
    if let View::Reshape(_) = view { View::Reshape(shape.to_vec()) } else { view.clone() }
}

/// The format that numbers of `format` are computed in.
fn wide(format: Format) -> Format {
    if format.is_real() { Format::F32 } else { Format::I32 }
}
