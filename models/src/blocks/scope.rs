//! Names weights the way a checkpoint does, and applies them with the chosen numerics.

use dsc_ir::{Block, Format, Keep, Map, Reduction, Scaled, Tensor};

use super::Stored;
use crate::config::Quantization;

/// Where a model is rounded below f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Numerics {
    /// Inputs are rounded to this format before they meet weights that are stored in it, or packed.
    pub activations: Format,
    /// How caches are stored. Unless that is f32, a model with packed caches of its own keeps to those.
    pub cache: Format,
    /// What the matrices of projections and embeddings are quantised to.
    pub weights: Option<Scaled>,
    /// Whether inputs are rounded to bytes before they meet weights that take those.
    pub byte_inputs: bool,
}

impl Numerics {
    /// No rounding below f32.
    pub const EXACT: Self = Self { activations: Format::F32, cache: Format::F32, weights: None, byte_inputs: false };
}

/// The tensors of a checkpoint whose names start alike, as seen from one block.
#[derive(Clone)]
pub struct Scope<'f, 'b> {
    block: &'b Block<'b>,
    prefix: String,
    numerics: Numerics,
    stored: Stored<'f>,
    /// Of its matrices.
    packing: Option<Scaled>,
}

impl<'f, 'b> Scope<'f, 'b> {
    /// The whole checkpoint.
    pub fn new(block: &'b Block<'b>, numerics: Numerics, stored: Stored<'f>) -> Self {
        Self { block, prefix: String::new(), numerics, stored, packing: None }
    }

    /// The tensors under `name`.
    pub fn at(&self, name: &str) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    /// The tensors under `name`, whose matrices a quantised checkpoint packs in its usual way.
    pub(crate) fn packed(&self, name: &str) -> Self {
        self.packed_as(name, Quantization::dense)
    }

    /// Likewise, for matrices that have a way of their own.
    pub(crate) fn packed_as(&self, name: &str, packing: impl FnOnce(Quantization) -> Scaled) -> Self {
        Self { packing: self.stored.quantization.map(packing), ..self.at(name) }
    }

    /// The same tensors, which keep eight bits where others are quantised to fewer.
    pub(crate) fn precise(self) -> Self {
        Self { numerics: Numerics { weights: self.numerics.weights.and(Some(Scaled::Q8)), ..self.numerics }, ..self }
    }

    /// The block that is being described.
    pub fn block(&self) -> &'b Block<'b> {
        self.block
    }

    /// A tensor that is never packed.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Tensor<'b> {
        self.tensor_in(self.stored.plain, name, shape)
    }

    /// A tensor that is in `format` unless the checkpoint shows otherwise.
    pub(crate) fn tensor_in(&self, format: Format, name: &str, shape: &[usize]) -> Tensor<'b> {
        let name = format!("{}{name}", self.prefix);
        let format = self.stored.format(&name, format);
        self.block.weight(self.stored.named(name, format), format, shape)
    }

    /// Its `[out, in]` weight, as it is stored.
    pub(crate) fn matrix(&self, shape: [usize; 2]) -> Tensor<'b> {
        self.tensor_in(self.matrix_format(), "weight", &shape)
    }

    /// Its `[out, in]` weight, quantised if the numerics ask for that.
    pub(crate) fn table(&self, shape: [usize; 2]) -> Tensor<'b> {
        let name = format!("{}weight", self.prefix);
        let format = self.quantized(self.stored.format(&name, self.matrix_format()));
        self.block.weight(self.stored.named(name, format), format, &shape)
    }

    /// `weight · x`.
    pub fn linear(&self, x: Tensor<'b>, out: usize) -> Tensor<'b> {
        let weight = self.table([out, x.width()]);
        if self.takes_bytes(weight) { x.quantize(Scaled::BYTES) } else { self.input_for(weight, x) }.contract(weight)
    }

    /// Like [`Self::linear`], with the outliers of `x` in a product of their own, where they coarsen no other byte.
    pub(super) fn linear_with_outliers(&self, x: Tensor<'b>, out: usize) -> Tensor<'b> {
        let weight = self.table([out, x.width()]);
        if !self.takes_bytes(weight) {
            return self.input_for(weight, x).contract(weight);
        }
        let mean = x.map(Map::Abs).reduce(Reduction::Sum, 0) / x.width() as f32;
        let limit = (mean * 2.0).spread(x.width());
        let usual = self.block.map(Map::Max, &[self.block.map(Map::Min, &[x, limit]), limit.map(Map::Neg)]);
        usual.quantize(Scaled::BYTES).contract(weight) + (x - usual).quantize(Scaled::BYTES).contract(weight)
    }

    /// Whether the numerics ask for eight bits throughout.
    pub(super) fn is_q8(&self) -> bool {
        self.numerics.weights == Some(Scaled::Q8)
    }

    /// For each of `choices`, the product of `x`, or of its own row of `x`, with the chosen matrix of `stack`.
    pub(crate) fn chosen(&self, x: Tensor<'b>, stack: Tensor<'b>, choices: Tensor<'b>) -> Tensor<'b> {
        let each = |x: Tensor<'b>| if x.last_axis() == 0 { x.broadcast(0, choices.width()) } else { x };
        let input = match self.takes_bytes(stack) {
            true => each(x).quantize(Scaled::BYTES),
            false => each(self.input_for(stack, x)),
        };
        input.contract_chosen(stack, choices)
    }

    /// `weight · x`, plus the bias if there is one.
    pub(crate) fn affine(&self, x: Tensor<'b>, out: usize, bias: bool) -> Tensor<'b> {
        let y = self.linear(x, out);
        if bias { y + self.tensor("bias", &[out]) } else { y }
    }

    /// The `[out, in]` weights `0.name` to `count-1.name`, which must be stored alike.
    pub(crate) fn stack(&self, count: usize, name: &str, shape: [usize; 2]) -> Tensor<'b> {
        let names: Vec<String> = (0..count).map(|index| format!("{}{index}.{name}.weight", self.prefix)).collect();
        let format = self.quantized(self.stored.format(&names[0], self.matrix_format()));
        self.block.stack(names.into_iter().map(|name| self.stored.named(name, format)).collect(), format, shape)
    }

    /// `x`, rounded as the numerics ask for a product in floats with `weight`.
    pub(crate) fn input_for(&self, weight: Tensor<'b>, x: Tensor<'b>) -> Tensor<'b> {
        let (format, stored) = (self.numerics.activations, weight.ty().format);
        if format != Format::F32 && (stored == format || stored.is_packed()) { x.map(Map::Round(format)) } else { x }
    }

    /// A new cache, with this step's `rows` written to it.
    pub fn cached(&self, rows: Tensor<'b>) -> Tensor<'b> {
        self.block.cache(self.numerics.cache, rows.shape()[0], rows.width()).write(rows)
    }

    /// A new cache, with this step's `[width]` rows written to it. It is `packed` if the model has such a format.
    pub(crate) fn cached_as(&self, keep: Keep, packed: Option<Scaled>, rows: Tensor<'b>) -> Tensor<'b> {
        let format = packed.filter(|_| self.packs_caches()).map_or(self.numerics.cache, Format::Scaled);
        self.block.cache_keeping(keep, format, rows.width()).write(rows.broadcast(0, 1))
    }

    /// `x`, rounded as it would be in a `packed` cache.
    pub(crate) fn as_if_cached(&self, packed: Scaled, x: Tensor<'b>) -> Tensor<'b> {
        if self.packs_caches() { x.quantize(packed) } else { x }
    }

    fn takes_bytes(&self, weight: Tensor<'b>) -> bool {
        let (Format::Scaled(scaled), &[.., rows, len]) = (weight.ty().format, &weight.shape()[..]) else {
            return false;
        };
        self.numerics.byte_inputs && scaled.takes_bytes([rows, len])
    }

    /// Weights of four bits would only lose by being rounded again.
    fn quantized(&self, stored: Format) -> Format {
        let is_small = matches!(stored, Format::Scaled(scaled) if scaled.code.bits() == 4);
        self.numerics.weights.filter(|_| !is_small).map_or(stored, Format::Scaled)
    }

    fn packs_caches(&self) -> bool {
        self.numerics.cache != Format::F32
    }

    fn matrix_format(&self) -> Format {
        self.packing.map_or(self.stored.plain, Format::Scaled)
    }
}
