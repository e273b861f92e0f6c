//! Names weights the way a checkpoint does, and gives weights and KV caches the chosen formats.

use std::ops::Range;

use dsc_ir::{Block, BlockFloat, Encoding, Format, Map, Retention, Slice, Tensor, WeightRef};

use super::Stored;
use crate::gguf::GgufLayout;
use crate::keys::Quantization;

/// How a model's weights and KV caches are to be held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Formats {
    /// The format of the KV caches. Unless it is f32, a model that defines encoded caches of its own uses those
    /// instead.
    pub cache: Format,
    /// The encoding that the matrices of projections and embeddings are quantised to, if any.
    pub weights: Option<Encoding>,
}

impl Formats {
    /// Weights as the checkpoint has them, and KV caches in f32.
    pub const EXACT: Self = Self { cache: Format::F32, weights: None };
}

/// The tensors of a checkpoint whose names share a prefix, as seen from one block.
#[derive(Clone)]
pub struct Scope<'f, 'b> {
    block: &'b Block<'b>,
    prefix: String,
    formats: Formats,
    stored: Stored<'f>,
    /// The encoding that the configuration gives this scope's matrices, if they are encoded.
    encoding: Option<BlockFloat>,
}

impl<'f, 'b> Scope<'f, 'b> {
    /// The scope of the whole checkpoint.
    pub fn new(block: &'b Block<'b>, formats: Formats, stored: Stored<'f>) -> Self {
        Self { block, prefix: String::new(), formats, stored, encoding: None }
    }

    /// The scope of the tensors under `name`.
    pub fn at(&self, name: &str) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    /// Like [`Self::at`], for matrices that a quantised checkpoint stores in its encoding for dense layers.
    pub(crate) fn encoded(&self, name: &str) -> Self {
        self.encoded_as(name, Quantization::dense)
    }

    /// Like [`Self::encoded`], for matrices with an encoding of their own, which `encoding` selects.
    pub(crate) fn encoded_as(&self, name: &str, encoding: impl FnOnce(Quantization) -> BlockFloat) -> Self {
        Self { encoding: self.stored.quantization.map(encoding), ..self.at(name) }
    }

    /// Keeps the scope's matrices at eight bits where others are quantised to fewer.
    pub(crate) fn precise(self) -> Self {
        Self { formats: Formats { weights: self.formats.weights.and(Some(Encoding::Q8)), ..self.formats }, ..self }
    }

    /// The block that is being described.
    pub fn block(&self) -> &'b Block<'b> {
        self.block
    }

    /// The converter's choices, if the checkpoint is a GGUF file.
    pub(crate) fn gguf(&self) -> Option<GgufLayout> {
        self.stored.gguf.map(|(layout, _)| layout)
    }

    /// A tensor that the checkpoint never stores encoded.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Tensor<'b> {
        self.plain_tensor(self.stored.plain, name, shape)
    }

    /// The tensor `name`, which must not be encoded. If the checkpoint has it encoded all the same, that is refused
    /// when the weights are bound.
    fn plain_tensor(&self, format: Format, name: &str, shape: &[usize]) -> Tensor<'b> {
        let (reference, found) = self.refer(name, format);
        self.block.weight(reference, if found.is_encoded() { format } else { found }, shape)
    }

    /// A tensor that is in `format` unless the checkpoint shows otherwise.
    pub(crate) fn tensor_in(&self, format: Format, name: &str, shape: &[usize]) -> Tensor<'b> {
        if shape.len() != 2 {
            return self.plain_tensor(format, name, shape);
        }
        let (reference, format) = self.refer(name, format);
        self.block.weight(reference, format, shape)
    }

    /// The scope's `[out, in]` weight, as it is stored.
    pub(crate) fn matrix(&self, shape: [usize; 2]) -> Tensor<'b> {
        self.tensor_in(self.matrix_format(), "weight", &shape)
    }

    /// A range of `rows` of the scope's `[out, in]` weight, as it is stored.
    pub(crate) fn matrix_rows(&self, shape: [usize; 2], rows: Range<usize>) -> Tensor<'b> {
        let (whole, format) = self.refer("weight", self.matrix_format());
        let slice = Some(Slice { tensor_shape: shape.to_vec(), first_row: rows.start });
        self.block.weight(WeightRef { slice, ..whole }, format, &[rows.len(), shape[1]])
    }

    /// The scope's weight, which is stored with a matrix for each head.
    pub(crate) fn matrices(&self, shape @ [heads, rows, len]: [usize; 3]) -> Tensor<'b> {
        let (whole, format) = self.refer("weight", self.matrix_format());
        let slice = Some(Slice { tensor_shape: shape.to_vec(), first_row: 0 });
        self.block.weight(WeightRef { slice, ..whole }, format, &[heads * rows, len]).reshape(&shape)
    }

    /// The scope's `[out, in]` weight, quantised if the formats ask for that.
    pub(crate) fn table(&self, shape: [usize; 2]) -> Tensor<'b> {
        let (reference, stored) = self.refer("weight", self.matrix_format());
        self.block.weight(self.quantized_ref(reference, stored), self.quantized(stored), &shape)
    }

    /// The scope's weight or a `slice` of it, in its stored format, as a [`dsc_ir::Source::SparseTable`].
    pub(crate) fn sparse_table(&self, shape: [usize; 2], slice: Option<Slice>) -> Tensor<'b> {
        let (whole, format) = self.refer("weight", self.matrix_format());
        self.block.sparse_table(WeightRef { slice, ..whole }, format, &shape)
    }

    /// The matmul `weight · x`, with `out` output features.
    pub fn linear(&self, x: Tensor<'b>, out: usize) -> Tensor<'b> {
        x.matmul(self.table([out, x.width()]))
    }

    /// A routed matmul: for each of `choices`, multiplies the chosen matrix of `stack` by `x`, or by that choice's own
    /// row of `x`.
    pub(crate) fn chosen(&self, x: Tensor<'b>, stack: Tensor<'b>, choices: Tensor<'b>) -> Tensor<'b> {
        let input = if x.last_axis() == 0 { x.broadcast(0, choices.width()) } else { x };
        input.routed_matmul(stack, choices)
    }

    /// The matmul `weight · x`, plus the bias if there is one.
    pub(crate) fn affine(&self, x: Tensor<'b>, out: usize, bias: bool) -> Tensor<'b> {
        let y = self.linear(x, out);
        if bias { y + self.tensor("bias", &[out]) } else { y }
    }

    /// The stack of the `[out, in]` weights `0.name` to `count-1.name`, which must be stored alike.
    pub(crate) fn stack(&self, count: usize, name: &str, shape: [usize; 2]) -> Tensor<'b> {
        let (_, stored) = self.refer(&format!("0.{name}.weight"), self.matrix_format());
        let matrix = |index| self.stored.reference(format!("{}{index}.{name}.weight", self.prefix), stored);
        self.stack_of((0..count).map(matrix), stored, shape)
    }

    /// The stack whose matrix `e` is these `rows` of `tensor[e]`, where the tensor `name` has the shape `stored`.
    pub(crate) fn slices(&self, name: &str, stored: [usize; 3], rows: Range<usize>) -> Tensor<'b> {
        let ([count, height, width], (whole, format)) = (stored, self.refer(name, self.matrix_format()));
        let slice = |index| Slice { tensor_shape: stored.to_vec(), first_row: index * height + rows.start };
        let matrices = (0..count).map(|index| WeightRef { slice: Some(slice(index)), ..whole.clone() });
        self.stack_of(matrices, format, [rows.len(), width])
    }

    /// A new KV cache, with this step's `rows` written to it.
    pub fn cached(&self, rows: Tensor<'b>) -> Tensor<'b> {
        self.block.cache(self.formats.cache, rows.shape()[0], rows.width()).write(rows)
    }

    /// A new KV cache, with this step's `[width]` rows written to it. It uses the encoding `encoded`, if there is one,
    /// unless caches are to be f32.
    pub(crate) fn cached_as(&self, keep: Retention, encoded: Option<BlockFloat>, rows: Tensor<'b>) -> Tensor<'b> {
        self.block.cache_keeping(keep, self.cache_format(encoded), rows.width()).write(rows.broadcast(0, 1))
    }

    /// The format of a KV cache that the model defines with the encoding `encoded`, or with none.
    pub(crate) fn cache_format(&self, encoded: Option<BlockFloat>) -> Format {
        encoded.filter(|_| self.encodes_caches()).map_or(self.formats.cache, Format::from)
    }

    /// Rounds `x` to the format of a plain KV cache, for an attention that has no cache.
    pub(crate) fn as_keys(&self, x: Tensor<'b>) -> Tensor<'b> {
        x.map(Map::Round(self.formats.cache))
    }

    /// `x`, rounded as it would be in a KV cache with the encoding `encoded`.
    pub(crate) fn as_if_cached(&self, encoded: BlockFloat, x: Tensor<'b>) -> Tensor<'b> {
        if self.encodes_caches() { x.quantize(encoded) } else { x }
    }

    /// The tensor `name` and its format, which is `expected` unless the checkpoint shows otherwise.
    fn refer(&self, name: &str, expected: Format) -> (WeightRef, Format) {
        let name = format!("{}{name}", self.prefix);
        let name = if let Some((_, dialect)) = self.stored.gguf { dialect.rename(name) } else { name };
        let format = self.stored.format(&name, expected);
        (self.stored.reference(name, format), format)
    }

    fn stack_of(&self, matrices: impl Iterator<Item = WeightRef>, stored: Format, shape: [usize; 2]) -> Tensor<'b> {
        let matrices = matrices.map(|matrix| self.quantized_ref(matrix, stored)).collect();
        self.block.stack(matrices, self.quantized(stored), shape)
    }

    /// The encoding that a matrix is quantised to, if any. Weights of four bits would only lose by being rounded again,
    /// and so would any of GGUF's that got no smaller.
    fn encoding_for(&self, stored: Format) -> Option<Encoding> {
        const ROW: usize = 256;
        let bytes = |encoding: Encoding| encoding.geometry().matrix_bytes(1, ROW);
        self.formats.weights.filter(|&wanted| match stored.encoding() {
            None => true,
            Some(own @ Encoding::Ggml(_)) => bytes(own) > bytes(wanted),
            Some(own @ (Encoding::BlockFloat(_) | Encoding::Q8 | Encoding::Q4)) => own.geometry().code_bits() > 4.0,
        })
    }

    fn quantized(&self, stored: Format) -> Format {
        self.encoding_for(stored).map_or(stored, Format::Encoded)
    }

    fn quantized_ref(&self, original: WeightRef, stored: Format) -> WeightRef {
        self.encoding_for(stored).map(|encoding| original.quantized(encoding)).unwrap_or(original)
    }

    fn encodes_caches(&self) -> bool {
        self.formats.cache != Format::F32
    }

    fn matrix_format(&self) -> Format {
        self.encoding.map_or(self.stored.plain, Format::from)
    }
}
