//! Lowers matmuls to dots with the current tile of their weights.

use dsc_ir::{Class, Format, Value};
use dsc_passes::Place;

use super::{Lowered, Lowering};
use crate::kernel::{Dot, DotEncoded, Index, Item, Statement, Strided, Window};

impl Lowering<'_> {
    /// Lowers a matmul with one matrix, or with one for each head.
    pub(super) fn matmul(&mut self, input: &Strided, weights: &Window, output: &Strided) -> Lowered<()> {
        let [vectors, _] = input.first.shape[..] else { return self.dot(input, weights, output, Item::Rows.into()) };
        let is_shared = weights.shape.len() == 2;
        // The vectors of a single row are the rows of one dot, so the weights stream past all of them at once.
        if is_shared && self.fused.schedule.rows_per_block == 1 {
            let as_rows =
                |all: &Strided| Strided { first: all.first.at(Index::ZERO), row_stride: all.first.strides[0] };
            return self.dot(&as_rows(input), weights, &as_rows(output), vectors.into());
        }
        self.for_each(vectors, |this, nth| {
            let own = |window: &Window| window.at(nth.clone());
            let weights = if is_shared { weights.clone() } else { own(weights) };
            this.dot(&input.map(own), &weights, &output.map(own), Item::Rows.into())
        })
    }

    /// Lowers a routed matmul to a dot of one row for each top-k id.
    pub(super) fn routed_matmul(
        &mut self,
        stack: Value,
        input: &Strided,
        indices: &Strided,
        output: &Strided,
    ) -> Lowered<()> {
        let last = self.function[stack].ty.groups() - 1;
        self.for_each(Item::Rows, |this, row| {
            this.for_each(indices.first.shape[0], |this, choice| {
                let entry = |rows: &Strided| Strided { first: rows.row(row.clone()).at(choice.clone()), ..*rows };
                let matrix = entry(indices).first.address.read().min(last);
                this.dot_stacked(&entry(input), (stack, matrix), &entry(output), 1.into())
            })
        })
    }

    /// Emits a dot with the current tile of one matrix of a stack. The result is zeros if this rank or side lacks that
    /// matrix.
    pub(super) fn dot_stacked(
        &mut self,
        input: &Strided,
        (stack, matrix): (Value, Index),
        output: &Strided,
        rows: Index,
    ) -> Lowered<()> {
        let dot = |this: &mut Self| {
            let weights = this.stacked(stack, matrix.clone())?;
            this.dot(input, &this.narrow(&weights, Place::Tile(0)), output, rows.clone())
        };
        let ty = &self.function[stack].ty;
        if ty.class == Class::Stack(None) {
            return dot(self);
        }
        let clear = |this: &mut Self, row| {
            this.out.clear(output.row(row));
            Ok(())
        };
        let (then, otherwise) = (self.nested(dot)?, self.nested(|this| this.in_parallel(rows.clone(), clear))?);
        self.out.push(Statement::IfLess { left: matrix, right: ty.shape[0].into(), then, otherwise });
        Ok(())
    }

    /// Whether a sum over the last axis of `weights` stays within a stored row.
    pub(super) fn reads_along_rows(&mut self, weights: &Window) -> bool {
        match weights.address.format {
            Format::Encoded(format) => {
                let row_len = self.encoded_matrix(weights, format).len;
                steps_by(weights, [row_len, 1]) && weights.shape[weights.shape.len() - 1] <= row_len
            }
            _ => weights.is_adjacent(weights.shape.len() - 1),
        }
    }

    pub(super) fn dot(&mut self, input: &Strided, weights: &Window, output: &Strided, rows: Index) -> Lowered<()> {
        if !weights.is_adjacent(0) && !weights.is_adjacent(1) {
            return Err("neither axis of a matrix is adjacent in memory");
        }
        let (input, output) = (input.clone(), output.clone());
        let Format::Encoded(format) = weights.address.format else {
            self.out.push(Statement::Dot(Dot { input, weights: weights.clone(), output, rows }));
            return Ok(());
        };
        // Views have moved the window's offset, which counts numbers, so it tells where in the matrix the window
        // starts.
        let (matrix, start) = (self.encoded_matrix(weights, format), &weights.address.offset);
        let row_len = matrix.len;
        let is_transposed = !self.reads_along_rows(weights);
        if is_transposed && !(steps_by(weights, [1, row_len]) && weights.shape[0] <= row_len) {
            return Err("it reshapes the rows of an encoded matrix");
        }
        let (first_row, first_column) = match start.divided_exactly(row_len) {
            Some(row) => (row, Index::ZERO),
            None => (start.clone() / row_len, start.clone() % row_len),
        };
        self.out.push(Statement::DotEncoded(DotEncoded {
            input,
            matrix,
            first_row,
            first_column,
            is_transposed,
            output,
            rows,
        }));
        Ok(())
    }
}

/// Whether the last two axes of `window` have these strides. An axis of length one may have any.
fn steps_by(window: &Window, strides: [usize; 2]) -> bool {
    (window.shape.len() - 2..)
        .zip(strides)
        .all(|(axis, stride)| window.strides[axis] == stride || window.shape[axis] == 1)
}
