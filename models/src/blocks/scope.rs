//! Names weights the way a checkpoint does, and applies them with the chosen numerics.

use dsc_ir::{Block, Format, Keep, Map, Named, Scaled, Tensor};

/// Where a model is rounded below f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Numerics {
    /// Inputs are rounded to this format before they meet weights that are stored in it, or packed.
    pub activations: Format,
    /// How caches are stored. Unless that is f32, a model with packed caches of its own keeps to those.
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
    /// The format of the tensors that `format_of` does not know.
    expected: Format,
    format_of: &'f dyn Fn(&str) -> Option<Format>,
}

impl<'f, 'b> Scope<'f, 'b> {
    /// The whole checkpoint.
    pub fn new(
        block: &'b Block<'b>,
        numerics: Numerics,
        expected: Format,
        format_of: &'f dyn Fn(&str) -> Option<Format>,
    ) -> Self {
        Self { block, prefix: String::new(), numerics, expected, format_of }
    }

    /// The same tensors, which are in `format` unless the checkpoint shows otherwise.
    pub fn expecting(&self, format: impl Into<Option<Format>>) -> Self {
        Self { expected: format.into().unwrap_or(self.expected), ..self.clone() }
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
        let format = (self.format_of)(&name).unwrap_or(self.expected);
        self.block.weight(named(name, format), format, shape)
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
        let format = (self.format_of)(&names[0]).unwrap_or(self.expected);
        self.block.stack(names.into_iter().map(|name| named(name, format)).collect(), format, shape)
    }

    /// `x`, rounded as the numerics ask for a product with `weight`.
    pub fn input_for(&self, weight: Tensor<'b>, x: Tensor<'b>) -> Tensor<'b> {
        let (format, stored) = (self.numerics.activations, weight.ty().format);
        if format != Format::F32 && (stored == format || stored.is_packed()) { x.map(Map::Round(format)) } else { x }
    }

    /// A new cache, with this step's `rows` written to it.
    pub fn cached(&self, rows: Tensor<'b>) -> Tensor<'b> {
        self.block.cache(self.numerics.cache, rows.shape()[0], rows.width()).write(rows)
    }

    /// A new cache whose own format is `packed`, with this step's `[width]` rows written to it.
    pub fn cached_as(&self, keep: Keep, packed: Scaled, rows: Tensor<'b>) -> Tensor<'b> {
        let format = if self.packs_caches() { Format::Scaled(packed) } else { Format::F32 };
        self.block.cache_keeping(keep, format, rows.width()).write(rows.broadcast(0, 1))
    }

    /// `x`, rounded as it would be in such a cache.
    pub fn as_if_cached(&self, packed: Scaled, x: Tensor<'b>) -> Tensor<'b> {
        if self.packs_caches() { x.quantize(packed) } else { x }
    }

    fn packs_caches(&self) -> bool {
        self.numerics.cache != Format::F32
    }
}

/// The scales of `X.weight` are `X.scale`.
fn named(name: String, format: Format) -> Named {
    Named { scales: format.is_packed().then(|| format!("{}scale", name.trim_end_matches("weight"))), name }
}
