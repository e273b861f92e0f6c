//! Generates random uses of packed formats, rings, selections, hashes and loops.

use dsc_ir::{Block, BlockFloat, Code, Format, Map, Op, Pool, Reduction, Retention, Scale, Select, Tensor, WeightRef};
use rand::Rng;

use super::Generator;

impl Generator {
    /// A random packed format that suits rows of this length.
    pub(super) fn packed_rows(&mut self, len: usize) -> BlockFloat {
        let code = if len.is_multiple_of(2) { self.any(&[Code::E4M3, Code::E2M1]) } else { Code::E4M3 };
        BlockFloat::by_row(code, self.any(&[Scale::E8M0, Scale::E4M3, Scale::F32]), self.any(&[16, 32]))
    }

    pub(super) fn matrix_format(&mut self, len: usize) -> Format {
        match self.index(3) {
            0 => Format::from(BlockFloat { rows: self.any(&[1, 3, 32]), ..self.packed_rows(len) }),
            _ => self.format(),
        }
    }

    pub(super) fn named(&mut self, format: Format) -> WeightRef {
        WeightRef { name: self.name(), scales: format.is_encoded().then(|| self.name()), slice: None }
    }

    pub(super) fn matrix<'b>(&mut self, block: &'b Block<'b>, rows: usize, len: usize) -> Tensor<'b> {
        let format = self.matrix_format(len);
        block.weight(self.named(format), format, &[rows, len])
    }

    fn cached<'b>(&mut self, source: Tensor<'b>, keep: Retention, width: usize) -> Tensor<'b> {
        let formats = [Format::F32, Format::F16, Format::from(self.packed_rows(width))];
        let format = if self.rounding { self.any(&formats) } else { Format::F32 };
        source.block().cache_keeping(keep, format, width).write(self.project(source, &[1, width]))
    }

    pub(super) fn sparse_attention<'b>(&mut self, x: Tensor<'b>, source: Tensor<'b>) -> Tensor<'b> {
        let (heads, width, window, run) = (self.size(20), self.size(40), self.size(70), self.size(5));
        let mut sets = Vec::new();
        if self.index(3) > 0 {
            sets.push(self.weight(x.block(), &[heads]));
        }
        let kinds = self.index(4);
        if kinds > 0 {
            sets.push(self.cached(source, Retention::Last(window), width));
        }
        if kinds < 3 {
            sets.push(self.cached(source, Retention::Every(run), width));
        }
        if kinds < 2 {
            sets.push(self.selection(x.block(), run));
        }
        self.project(x, &[heads, width]).map(Map::Tanh).attend_sets(&sets, 0.3)
    }

    fn selection<'b>(&mut self, block: &'b Block<'b>, run: usize) -> Tensor<'b> {
        // Rows that are alike would tie, and their order would turn on the last bit.
        let frequencies = block.constant((0..24).map(|_| self.random.random_range(0.0..3.0)));
        let source = (block.positions().map(Map::Round(Format::F32)) * frequencies).map(Map::Sin);
        let (heads, width, pool) = (self.size(5), 4 + self.size(30), Pool { older: self.size(4), size: self.size(9) });
        let (k, keys) = (self.size(pool.older * pool.size + 1), self.cached(source, Retention::Every(run), width));
        let mut select = |within, picks, pool: &[Tensor<'b>]| {
            let operands = [self.project(source, &[heads, width]), self.project(source, &[heads]), keys];
            block.apply(Op::Select(Select { k, within, picks }), &[&operands, pool].concat())
        };
        if k.is_multiple_of(3) {
            return select(None, None, &[]);
        }
        let older = select(None, Some(pool), &[]).slice(0, k..k + pool.older);
        select(Some(pool), None, &[older])
    }

    pub(super) fn recalled<'b>(&mut self, x: Tensor<'b>) -> Tensor<'b> {
        let (window, width) = (self.size(5), self.size(40));
        x.block()
            .cache_keeping(Retention::Last(window), Format::F32, width)
            .write(self.project(x, &[1, width]))
            .recall()
    }

    pub(super) fn hashed<'b>(&mut self, x: Tensor<'b>) -> Tensor<'b> {
        let (block, window, rows, width) = (x.block(), self.size(4), self.size(50), self.size(40));
        let mut integers =
            |most: i64| block.integers(&(0..window).map(|_| self.random.random_range(1..=most)).collect::<Vec<_>>());
        let ids = (block.tokens() + block.positions()).reshape(&[1, 1]);
        let ids = block.cache_keeping(Retention::Last(window), Format::I64, 1).write(ids).recall().reshape(&[window]);
        let hashes = (ids * integers(1 << 52)).zip(Map::Xor, integers(i64::MAX));
        let indices = hashes.zip(Map::Rem, integers(2 * rows as i64)) - integers(2);
        self.matrix(block, rows, width).gather(indices) * (width as f32).sqrt()
    }

    pub(super) fn repeated<'b>(&mut self, x: Tensor<'b>) -> Tensor<'b> {
        let axis = self.index(x.shape().len());
        x.map(Map::Tanh).repeat(self.index(4), |y| {
            let largest = y.map(Map::Abs).reduce(Reduction::Max, axis) + 0.5;
            y / largest.broadcast(axis, y.shape()[axis])
        })
    }
}
