//! Lowers the operations that find indices, or that move numbers by them.

use dsc_ir::{Format, Op, TokenDim, Value};
use dsc_passes::Place;

use super::row::Row;
use super::{Lowered, Lowering};
use crate::kernel::{Field, Index, Statement, Strided, Window};

impl Lowering<'_> {
    /// Looks up rows of a table. An index that is out of range gets the last row.
    pub(super) fn gather(&mut self, value: Value, mut indices: Window) -> Lowered<Window> {
        let inst = &self.function[value];
        let table = self.memory(inst.operands[0])?.first;
        let last = table.shape[0] - 1;
        if indices.shape.is_empty() && !table.address.format.is_encoded() {
            let entry = table.at(self.out.bind(indices.address.read().min(last)));
            return Ok(self.narrow(&entry, self.place(value)));
        }
        if table.address.format.is_encoded() && !matches!(self.function[inst.operands[0]].op, Op::Param(..)) {
            return Err("it gathers from a view of an encoded table");
        }
        let count = indices.shape.iter().product();
        indices = indices
            .reshape(&[count])
            .unwrap_or_else(|| self.dense_copy(&indices).reshape(&[count]).expect("it is dense"));
        let gathered = self.out.window(inst.ty.format.widened(), &[&[count], &table.shape[1..]].concat());
        self.for_each(count, |this, nth| {
            let (index, to) = (this.out.bind(indices.at(nth.clone()).address.read().min(last)), gathered.at(nth));
            if let Format::Encoded(format) = table.address.format {
                let matrix = this.encoded_matrix(&table, format);
                this.out.push(Statement::DecodeRow { matrix, row: index, numbers: to.address });
            } else {
                this.out.copy(&to, &table.at(index));
            }
            Ok(())
        })?;
        Ok(gathered.reshape(&inst.ty.shape).expect("it is dense"))
    }

    /// Collects rows of the same sequence by their `indices`. An index that is out of range gets zeros.
    pub(super) fn gather_rows(&mut self, row: &Row, value: Value, indices: &Window) -> Lowered<Window> {
        let inst = &self.function[value];
        let (source, gathered) = (self.memory(inst.operands[0])?, self.out.window(Format::F32, &inst.ty.shape));
        let [first, count] = self.own_tokens(row.absolute());
        self.for_each(indices.shape[0], |this, nth| {
            // Indices are compared as unsigned numbers, so a negative one is too large.
            let (index, to) =
                (this.out.bind(indices.at(nth.clone()).address.read().min(count.clone())), gathered.at(nth));
            let then = this.nested(|this| {
                this.out.copy(&to, &source.row(first + index.clone()));
                Ok(())
            })?;
            let otherwise = this.nested(|this| {
                this.out.clear(to.clone());
                Ok(())
            })?;
            this.out.push(Statement::IfLess { left: index, right: count, then, otherwise });
            Ok(())
        })?;
        Ok(gathered)
    }

    /// The first row of the tokens that the sequence of `row` brings to the step, and their number.
    pub(super) fn own_tokens(&mut self, row: Index) -> [Index; 2] {
        [Field::FirstRow, Field::Length].map(|field| {
            let entry = self.table(self.fused.rows.dim, field, row.clone()).read();
            self.out.bind(entry)
        })
    }

    pub(super) fn top_k(&mut self, values: Window, k: usize, shape: &[usize]) -> Lowered<Window> {
        let values = self.adjacent_f32(values);
        let indices = self.out.window(Format::I32, shape);
        self.for_each_list(&[values, indices.clone()], &|this, [values, indices]| {
            let len = values.shape[0];
            this.out.push(Statement::TopK { values: values.address.clone(), len, k, output: indices.address.clone() });
            Ok(())
        })?;
        Ok(indices)
    }

    pub(super) fn take(&mut self, values: Window, indices: Window) -> Lowered<Window> {
        let taken = self.out.window(values.address.format.widened(), &indices.shape);
        self.for_each_list(&[values, indices, taken.clone()], &|this, [values, indices, taken]| {
            this.for_each(indices.shape[0], |this, i| {
                let index = indices.at(i.clone()).address.read().min(values.shape[0] - 1);
                this.out.copy(&taken.at(i), &values.at(index));
                Ok(())
            })
        })?;
        Ok(taken)
    }

    /// Calls `body` with each vector along the last axis of `windows`, which agree in all their other axes.
    pub(super) fn for_each_list<const N: usize>(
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

    /// Copies `row` from whichever operand has it: that of long sequences, or that of short ones.
    pub(super) fn merge(&mut self, row: &Row, value: Value, shape: &[usize]) -> Lowered<Window> {
        let (merged, place) = (self.out.window(Format::F32, shape), self.place(value));
        let operands = &self.function[value].operands;
        let mut from = |operand: Value| {
            let dim = self.function[operand].ty.rows().expect("merged values have rows").dim;
            let source = self.table(TokenDim::Tokens, Field::RowIn(dim), row.absolute()).read();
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

    /// Gathers the results of a row's chosen experts from the rows that were sorted by expert.
    pub(super) fn collect(&mut self, row: &Row, value: Value, shape: &[usize]) -> Lowered<Window> {
        let inst = &self.function[value];
        let collected = self.out.window(inst.ty.format.widened(), shape);
        let sorted: Strided = self.memory(inst.operands[0])?;
        let place = self.place(value).axis().map_or(Place::Row, |axis| Place::Tile(axis - 1));
        self.in_parallel(shape[0].into(), |this, choice| {
            let source = this.permutation(inst.operands[1], row.absolute() * shape[0] + choice.clone(), 1)?;
            this.out.copy(&collected.at(choice), &this.narrow(&sorted.row(source), place));
            Ok(())
        })?;
        Ok(collected)
    }

    /// Reads the entry `index` of a sort's permutation if `column` is 0, or of its inverse if it is 1.
    pub(super) fn permutation(&mut self, groups: Value, index: Index, column: usize) -> Lowered<Index> {
        let sort = self.memory(groups)?.first;
        let entry = sort.shifted(index * 2 + (sort.shape[1] + 1 + column)).address.read();
        Ok(self.out.bind(entry))
    }
}
