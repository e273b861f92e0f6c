//! Lowers the operations that work on one row at a time, which are all but the heroes.

use std::collections::BTreeMap;
use std::mem::replace;

use dsc_ir::{BlockFloat, Format, Op, Real, Repeat, Rounding, TokenDim, Value, View};
use dsc_passes::Place;

use super::{Lowered, Lowering};
use crate::kernel::{Encoded, Field, Index, Item, Statement, Tile, TileOp, Window};

/// One iteration of a loop over the block's rows, with the values that have been lowered in it so far.
#[derive(Clone)]
pub(super) struct Row {
    /// The row's index, counted from the block's first row.
    pub(super) index: Index,
    held: BTreeMap<Value, Held>,
}

/// The form in which a lowered value is available. Windows and splats become tiles only when they must, as views of
/// them are free.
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

    /// The row's index among all rows of the step.
    pub(super) fn absolute(&self) -> Index {
        Index::from(Item::FirstRow) + self.index.clone()
    }
}

impl<'k> Lowering<'k> {
    /// Writes `value` at `place` to `to`. The operands of a concatenation or a reshape are written there directly, with
    /// no copy.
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

    /// Rounds the operand of `value` to int8, and writes it to `to` for a matmul to read.
    pub(super) fn store_int8(&mut self, row: &mut Row, value: Value, place: Place, to: &Window) -> Lowered<()> {
        let numbers = self.window_of(row, self.function[value].operands[0], place)?;
        let numbers = self.adjacent_f32(numbers);
        self.for_each_list(&[numbers, to.clone()], &|this, [numbers, to]| {
            let (len, numbers, to) = (numbers.shape[0], numbers.address.clone(), to.address.clone());
            this.out.push(Statement::RoundToInt8 { numbers, len, to });
            Ok(())
        })
    }

    fn tile_of(&mut self, row: &mut Row, value: Value, place: Place) -> Lowered<Tile> {
        Ok(match self.get(row, value, place)? {
            Held::Tile(tile) => tile,
            Held::Window(window) => self.out.load(&window),
            Held::Splat(number) => self.out.splat(number.get(), &self.shape(value, place)),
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

    /// Lowers `value` unless `row` has it already. `place` is where it is computed, or else a tile's part of that.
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
                return Ok(Held::Tile(self.out.define(TileOp::Map(*function, tiles), &shape, inst.ty.format)));
            }
            Op::Reduce(reduction, axis) => {
                let tile = self.tile_of(row, operands[0], places[0])?;
                return Ok(Held::Tile(self.out.define(TileOp::Reduce(*reduction, *axis, tile), &shape, Format::F32)));
            }
            Op::View(view) => {
                if let splat @ Held::Splat(_) = self.get(row, operands[0], places[0])? {
                    return Ok(splat);
                }
                let (source, view) = (self.window_of(row, operands[0], places[0])?, local_view(view, &shape));
                source.view(&view).unwrap_or_else(|| self.dense_copy(&source).view(&view).expect("it is dense"))
            }
            Op::Concat(_) => {
                let joined = self.out.window(inst.ty.format.widened(), &shape);
                self.store(row, value, place, &joined)?;
                joined
            }
            Op::Token(dim) => self.row_field(row, *dim, Field::Token),
            Op::Position(dim) => self.row_field(row, *dim, Field::Position),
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
                let indices = self.window_of(row, operands[1], places[1])?;
                self.gather(value, indices)?
            }
            Op::GatherRows => {
                let indices = self.window_of(row, operands[1], places[1])?;
                self.gather_rows(row, value, &indices)?
            }
            Op::Quantize(Rounding::Int8) => return Err("it rounds to int8 other than for a matmul in integers"),
            Op::Quantize(Rounding::BlockFloat(format)) => {
                let tile = self.tile_of(row, operands[0], places[0])?;
                self.quantize(tile, *format)?
            }
            Op::Repeat(repeat) => {
                let tile = self.tile_of(row, operands[0], places[0])?;
                self.repeat(tile, repeat)?
            }
            Op::Recall(_) => self.recall(row, value, &shape)?,
            Op::Restrict(dim) => {
                let from = self.function[operands[0]].ty.rows().expect("it restricts rows").dim;
                let source = self.table(*dim, Field::RowIn(from), row.absolute()).read();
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
            Op::Matmul | Op::RoutedMatmul | Op::GroupedMatmul | Op::Attend(_) | Op::AttendSets(_) | Op::Select(_) => {
                self.hero_results[&value].row(row.index.clone())
            }
            Op::Param(..) | Op::Sort(_) | Op::Write | Op::Collective(_) => {
                unreachable!("these are only ever in memory")
            }
        };
        Ok(Held::Window(window))
    }

    fn row_field(&mut self, row: &Row, dim: TokenDim, field: Field) -> Window {
        Window { address: self.table(dim, field, row.absolute()), shape: Vec::new(), strides: Vec::new() }
    }

    pub(super) fn dense_copy(&mut self, window: &Window) -> Window {
        let tile = self.out.load(window);
        self.out.spill(tile)
    }

    /// Returns `window` if its last axis has the adjacent f32 that primitives read, and otherwise such a copy of it.
    pub(super) fn adjacent_f32(&mut self, window: Window) -> Window {
        let suits = window.address.format == Format::F32 && window.is_adjacent(window.shape.len() - 1);
        if suits { window } else { self.dense_copy(&window) }
    }

    /// Rounds `tile` to a block-float format, by encoding it and decoding it again.
    fn quantize(&mut self, tile: Tile, format: BlockFloat) -> Lowered<Window> {
        let numbers = self.out.spill(tile);
        let len = numbers.shape[numbers.shape.len() - 1];
        let bytes = self.out.window(format.into(), &[format.row_bytes(len)]);
        self.for_each_list(std::array::from_ref(&numbers), &|this, [list]| {
            let packed = Encoded::whole(format, bytes.address.clone(), len);
            this.out.push(Statement::Pack { numbers: list.address.clone(), to: packed.clone() });
            this.out.push(Statement::Unpack { from: packed, numbers: list.address.clone() });
            Ok(())
        })?;
        Ok(numbers)
    }

    fn repeat(&mut self, start: Tile, Repeat { times, body }: &'k Repeat) -> Lowered<Window> {
        let state = self.out.spill(start);
        let outer =
            (replace(&mut self.function, body), replace(&mut self.places, vec![Place::Row; body.insts().len()]));
        self.for_each(*times, |this, _| {
            let mut iteration = Row::new(Index::ZERO);
            iteration.held.insert(body.params()[0], Held::Window(state.clone()));
            // The next state is computed from all of the current one, so it cannot be written in place.
            let next = this.tile_of(&mut iteration, body.results[0], Place::Row)?;
            let next = this.out.spill(next);
            this.out.copy(&state, &next);
            Ok(())
        })?;
        (self.function, self.places) = outer;
        Ok(state)
    }
}

/// Restates `view` for a tile's part of its operand. `shape` is that of the tile's part of the result.
pub(super) fn local_view(view: &View, shape: &[usize]) -> View {
    if let View::Reshape(_) = view { View::Reshape(shape.to_vec()) } else { view.clone() }
}
