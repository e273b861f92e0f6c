//! Applies RoPE, the rotary position embedding.

use dsc_ir::{Block, Format, Map, Tensor};

use crate::keys::Rope;

/// The cosine and sine of each pair's angle, at each token's position.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rotation<'b> {
    pub(crate) cos: Tensor<'b>,
    pub(crate) sin: Tensor<'b>,
}

impl<'b> Rotation<'b> {
    pub(crate) fn new(block: &'b Block<'b>, rope: &Rope) -> Self {
        Self::at(block.positions().map(Map::Round(Format::F32)), rope)
    }

    /// The rotation whose frequencies are those of `rope`, each divided by one of `factors`.
    pub(crate) fn slowed(rope: &Rope, factors: Tensor<'b>) -> Self {
        let block = factors.block();
        Self::of_angles(Self::angles(block.positions().map(Map::Round(Format::F32)), rope) / factors, rope)
    }

    /// The rotation at the start of the group of `ratio` positions that ends with each token.
    pub(crate) fn of_group(block: &'b Block<'b>, rope: &Rope, ratio: usize) -> Self {
        Self::at(block.positions().map(Map::Round(Format::F32)) - (ratio - 1) as f32, rope)
    }

    fn at(position: Tensor<'b>, rope: &Rope) -> Self {
        Self::of_angles(Self::angles(position, rope), rope)
    }

    /// The angle of each pair at `position`. It is rounded to f32, as it was in training.
    fn angles(position: Tensor<'b>, rope: &Rope) -> Tensor<'b> {
        position * position.block().constant(rope.frequencies.iter().map(|&frequency| frequency as f32))
    }

    fn of_angles(angles: Tensor<'b>, rope: &Rope) -> Self {
        let amplitude = rope.amplitude as f32;
        Self { cos: angles.map(Map::Cos) * amplitude, sin: angles.map(Map::Sin) * amplitude }
    }

    /// Rotates elements `i` and `i + d/2` of the last axis together.
    pub(crate) fn half_split(self, x: Tensor<'b>) -> Tensor<'b> {
        let (axis, half) = (x.last_axis(), x.width() / 2);
        let (u, v) = self.rotate(x.slice(axis, 0..half), x.slice(axis, half..2 * half));
        u.concat(axis, v)
    }

    /// Rotates elements `2i` and `2i + 1` of the last axis together.
    pub(crate) fn interleaved(self, x: Tensor<'b>) -> Tensor<'b> {
        let (axis, shape) = (x.last_axis(), x.shape());
        let halved = [&shape[..axis], &[x.width() / 2]].concat();
        let pairs = x.reshape(&[&halved[..], &[2]].concat());
        let element = |i| pairs.slice(axis + 1, i..i + 1).reshape(&halved);
        let (u, v) = self.rotate(element(0), element(1));
        u.spread(1).concat(axis + 1, v.spread(1)).reshape(&shape)
    }

    /// Like [`Self::interleaved`], for as much of the end of the last axis as there are angles for.
    pub(crate) fn tail(self, x: Tensor<'b>) -> Tensor<'b> {
        let (axis, kept) = (x.last_axis(), x.width() - 2 * self.cos.width());
        let rotated = self.interleaved(x.slice(axis, kept..x.width()));
        if kept == 0 { rotated } else { x.slice(axis, 0..kept).concat(axis, rotated) }
    }

    /// Like [`Self::half_split`], for as much of the start of the last axis as there are angles for.
    pub(crate) fn head(self, x: Tensor<'b>) -> Tensor<'b> {
        let (axis, turned) = (x.last_axis(), 2 * self.cos.width());
        let rotated = self.half_split(x.slice(axis, 0..turned));
        if turned == x.width() { rotated } else { rotated.concat(axis, x.slice(axis, turned..x.width())) }
    }

    pub(crate) fn inverse(self) -> Self {
        Self { cos: self.cos, sin: -self.sin }
    }

    fn rotate(self, u: Tensor<'b>, v: Tensor<'b>) -> (Tensor<'b>, Tensor<'b>) {
        (u * self.cos - v * self.sin, u * self.sin + v * self.cos)
    }
}
