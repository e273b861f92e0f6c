//! Generates seeded random programs, over all the operations that a model can write, at awkward sizes.

mod sparse;

use dsc_ir::{Block, Format, Map, Program, ProgramBuilder, Reduction, Tensor, TokenDim, View};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub(crate) const VOCABULARY: usize = 101;

/// Generates a program. With `rounding`, it also rounds to 16 bits or fewer, which makes its end result too sensitive
/// to compare.
pub(crate) fn random_program(seed: u64, rounding: bool) -> Program {
    let mut generator = Generator { random: ChaCha8Rng::seed_from_u64(seed), weights: 0, rounding };
    let mut builder = ProgramBuilder::default();
    let mut state = builder.call("embed", |block| {
        let width = generator.size(12) * generator.size(8);
        let x = generator.weight(block, &[VOCABULARY, width]).gather(block.tokens()) * (width as f32).sqrt();
        [x, (block.positions().map(Map::Round(Format::F32)) * 0.37).map(Map::Sin).spread(width) + x]
    });
    for _ in 0..2 {
        state = builder.call("block", |block| {
            let mut values = state.map(|operand| block.import(operand)).to_vec();
            for _ in 0..generator.size(7) {
                let next = generator.operation(&values);
                values.push(next);
            }
            [generator.any(&values), values[values.len() - 1]]
        });
    }
    let [logits] = builder.call("head", |block| {
        let [a, b] =
            state.map(|operand| generator.project(block.import(operand).restrict(TokenDim::Outputs), &[VOCABULARY]));
        [a + b]
    });
    builder.finish(logits)
}

struct Generator {
    random: ChaCha8Rng,
    weights: usize,
    rounding: bool,
}

impl Generator {
    fn size(&mut self, most: usize) -> usize {
        self.random.random_range(1..=most)
    }

    fn index(&mut self, len: usize) -> usize {
        self.random.random_range(0..len)
    }

    fn any<T: Copy>(&mut self, items: &[T]) -> T {
        *items.choose(&mut self.random).unwrap()
    }

    fn format(&mut self) -> Format {
        self.any(&[Format::F32, Format::F16, Format::Bf16])
    }

    fn name(&mut self) -> String {
        self.weights += 1;
        format!("w{}", self.weights)
    }

    fn weight<'b>(&mut self, block: &'b Block<'b>, shape: &[usize]) -> Tensor<'b> {
        block.weight(self.name(), self.format(), shape)
    }

    /// Applies a random operation, usually to the latest of `values`. Every value has an axis, and numbers near one in
    /// size.
    fn operation<'b>(&mut self, values: &[Tensor<'b>]) -> Tensor<'b> {
        let x = if self.index(3) == 0 { self.any(values) } else { values[values.len() - 1] };
        let other = self.any(values);
        let (block, shape) = (x.block(), x.shape());
        let axis = self.index(shape.len());
        match self.index(18) {
            0 => self.unary(x),
            1 | 2 => self.binary(x, other),
            3 => {
                let reduction = self.any(&[Reduction::Sum, Reduction::Max, Reduction::Min]);
                let reduced = x.reduce(reduction, axis).map(Map::Tanh);
                if shape.len() > 1 && self.index(2) == 0 { reduced } else { x + reduced.broadcast(axis, shape[axis]) }
            }
            4 => self.view(x, axis),
            5 => {
                let start = self.index(shape[axis]);
                let part = x.slice(axis, start..start + self.size(shape[axis] - start));
                (-part).concat(axis, x * self.weight(block, &[x.width()]))
            }
            6 => {
                let shape = [self.size(6), self.size(40)];
                self.project(x, &shape)
            }
            7 => self.per_head(x),
            8 => {
                // Products have no ties, whose order would turn on the last bit.
                let scores = self.project(values[0], &shape);
                x.take(scores.top_k(self.size(x.width().min(4))))
            }
            9 => self.experts(x, values[0]),
            10 | 11 => self.sparse_attention(x, other),
            12 => self.recalled(x),
            13 => self.hashed(x),
            14 => self.repeated(x),
            _ => self.attention(x, other),
        }
    }

    fn unary<'b>(&mut self, x: Tensor<'b>) -> Tensor<'b> {
        match self.any(&[Map::Neg, Map::Sqrt, Map::Log, Map::Exp, Map::Cos, Map::Round(Format::F32)]) {
            function @ (Map::Sqrt | Map::Log) => (x.map(Map::Abs) + 1.0).map(function),
            Map::Exp => x.map(Map::Tanh).map(Map::Exp),
            Map::Neg if self.rounding => x.quantize(self.packed_rows(x.width())),
            Map::Round(_) if self.rounding => x.map(Map::Round(self.format())),
            function => x.map(function),
        }
    }

    fn binary<'b>(&mut self, x: Tensor<'b>, other: Tensor<'b>) -> Tensor<'b> {
        let y = if other.shape() == x.shape() { other } else { self.project(other, &x.shape()) };
        let block = x.block();
        match self.any(&[Map::Add, Map::Sub, Map::Mul, Map::Div, Map::Max, Map::Min, Map::Where]) {
            Map::Div => x / (y * y + 1.0),
            Map::Mul => x * y.map(Map::Tanh),
            Map::Where => block.map(Map::Where, &[block.map(Map::AtLeast, &[x, y]), y, x]),
            function => block.map(function, &[x, y]),
        }
    }

    fn view<'b>(&mut self, x: Tensor<'b>, axis: usize) -> Tensor<'b> {
        let (shape, elements) = (x.shape(), x.ty().elements());
        match self.index(3) {
            0 => x.view(View::Transpose(axis, self.index(shape.len()))),
            1 if shape.len() < 3 => x.broadcast(self.index(shape.len() + 1), self.size(3)),
            _ => {
                let divisors: Vec<usize> = (1..=elements).filter(|len| elements.is_multiple_of(*len)).collect();
                let outer = self.any(&divisors);
                x.reshape(&[outer, elements / outer])
            }
        }
    }

    fn maybe_round<'b>(&mut self, x: Tensor<'b>) -> Tensor<'b> {
        if self.rounding && self.index(2) == 0 { x.map(Map::Round(Format::Bf16)) } else { x }
    }

    fn project<'b>(&mut self, x: Tensor<'b>, shape: &[usize]) -> Tensor<'b> {
        let (depth, columns) = (x.ty().elements(), shape.iter().product());
        let weights = self.matrix(x.block(), columns, depth);
        self.maybe_round(x.reshape(&[depth])).matmul(weights).reshape(shape)
    }

    fn per_head<'b>(&mut self, x: Tensor<'b>) -> Tensor<'b> {
        let (heads, columns) = (x.shape()[0], self.size(9));
        let depth = x.ty().elements() / heads;
        let weights = match self.index(4) {
            2 => self
                .matrix(x.block(), heads * (columns + 2), depth)
                .reshape(&[heads, columns + 2, depth])
                .slice(1, 1..columns + 1),
            3 => self
                .matrix(x.block(), heads * depth, columns)
                .reshape(&[heads, depth, columns])
                .view(View::Transpose(1, 2)),
            0 => self.weight(x.block(), &[heads, columns + 2, depth]).slice(1, 1..columns + 1),
            _ => self.weight(x.block(), &[heads, depth, columns]).view(View::Transpose(1, 2)),
        };
        self.maybe_round(x.reshape(&[heads, depth])).matmul(weights).map(Map::Tanh)
    }

    fn experts<'b>(&mut self, x: Tensor<'b>, routed_by: Tensor<'b>) -> Tensor<'b> {
        let (count, depth, width, out) = (self.size(9), x.ty().elements(), self.size(70), self.size(70));
        let scores = self.project(routed_by, &[count]);
        let chosen = scores.top_k(self.size(count.min(3)));
        let mut apply = |x: Tensor<'b>, out| {
            let format = self.matrix_format(x.width());
            let stack = x.block().stack((0..count).map(|_| self.named(format)).collect(), format, [out, x.width()]);
            self.maybe_round(x).routed_matmul(stack, chosen)
        };
        let each = x.reshape(&[depth]).broadcast(0, chosen.width());
        let hidden = (apply(each, width) + 0.5).map(Map::Tanh) * apply(each, width);
        (apply(hidden, out) * scores.take(chosen).map(Map::Tanh).spread(out)).reduce(Reduction::Sum, 0)
    }

    fn attention<'b>(&mut self, x: Tensor<'b>, source: Tensor<'b>) -> Tensor<'b> {
        let (block, groups) = (x.block(), self.size(3));
        let (heads, width, value_width) = (groups * self.size(4), self.size(20), self.size(20));
        let format = if self.rounding { self.any(&[Format::F32, Format::F16]) } else { Format::F32 };
        let cached =
            |this: &mut Self, width| block.cache(format, groups, width).write(this.project(source, &[groups, width]));
        if self.index(2) == 0 {
            let (keys, values) = (cached(self, width), cached(self, value_width));
            return self.project(x, &[heads, width]).map(Map::Tanh).attend(keys, values, 0.3);
        }
        let (latent, shared) = (self.size(48), self.index(5));
        let cache = cached(self, latent + shared);
        let (key_up, value_up) =
            (self.weight(block, &[heads, width, latent]), self.weight(block, &[heads, value_width, latent]));
        self.project(x, &[heads, width + shared]).map(Map::Tanh).attend_projected(cache, key_up, value_up, 0.3)
    }
}
