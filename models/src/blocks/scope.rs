//! Names weights the way a checkpoint does, and applies them with the chosen numerics.

use dsc_ir::{Block, Format, Map, Tensor};

/// Where a model is rounded below f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Numerics {
    /// Inputs are rounded to this format before they meet weights that are stored in it.
    pub activations: Format,
    /// How caches are stored.
    pub cache: Format,
}

impl Numerics {
    /// No rounding below f32.
    pub const EXACT: Self = Self { activations: Format::F32, cache: Format::F32 };
}

/// The tensors of a checkpoint whose names start alike, as seen from one block.
#[derive(Clone)]
pub struct Scope<'f, 'b> {
    block: &'b Block<'b>,
    prefix: String,
    numerics: Numerics,
    format_of: &'f dyn Fn(&str) -> Format,
}

impl<'f, 'b> Scope<'f, 'b> {
    /// The whole checkpoint.
    pub fn new(block: &'b Block<'b>, numerics: Numerics, format_of: &'f dyn Fn(&str) -> Format) -> Self {
        Self { block, prefix: String::new(), numerics, format_of }
    }

    /// The tensors under `name`.
    pub fn at(&self, name: &str) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    pub fn block(&self) -> &'b Block<'b> {
        self.block
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Tensor<'b> {
        let name = format!("{}{name}", self.prefix);
        self.block.weight(&name, (self.format_of)(&name), shape)
    }

    /// `weight · x`.
    pub fn linear(&self, x: Tensor<'b>, out: usize) -> Tensor<'b> {
        let weight = self.tensor("weight", &[out, x.width()]);
        self.input_for(weight, x).contract(weight)
    }

    /// `weight · x`, plus the bias if there is one.
    pub fn affine(&self, x: Tensor<'b>, out: usize, bias: bool) -> Tensor<'b> {
        let y = self.linear(x, out);
        if bias { y + self.tensor("bias", &[out]) } else { y }
    }

    /// The `[out, in]` weights `0.name` to `count-1.name`, which must be stored alike.
    pub fn stack(&self, count: usize, name: &str, shape: [usize; 2]) -> Tensor<'b> {
        let names: Vec<String> = (0..count).map(|index| format!("{}{index}.{name}.weight", self.prefix)).collect();
        let format = (self.format_of)(&names[0]);
        self.block.stack(names, format, shape)
    }

    /// `x`, rounded as the numerics ask for a product with `weight`.
    pub fn input_for(&self, weight: Tensor<'b>, x: Tensor<'b>) -> Tensor<'b> {
        let format = self.numerics.activations;
        if format != Format::F32 && format == weight.ty().format { x.map(Map::Round(format)) } else { x }
    }

    /// A new cache, with this step's `rows` written to it.
    pub fn cached(&self, rows: Tensor<'b>) -> Tensor<'b> {
        self.block.cache(self.numerics.cache, rows.shape()[0], rows.width()).write(rows)
    }
}
