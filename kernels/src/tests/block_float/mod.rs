//! Tests the kernels for FP8 and FP4. This module has the reference: the formats, written out from their definitions.

mod dot;
mod packed;
mod real;

use dsc_abi::Encoding;
use dsc_abi::cpu::{DotEncoded, EncodedDot, Packed, PrimitiveFn, WORKSPACE_BYTES};
use dsc_abi::encoding::{BlockFloat, Code, Scale};

use super::*;

const FP8: BlockFloat = BlockFloat::by_row(Code::E4M3, Scale::E8M0, 32);
const FP4: BlockFloat = BlockFloat::MXFP4;

fn formats() -> impl Iterator<Item = BlockFloat> {
    let with_scales = |code| [Scale::E8M0, Scale::E4M3, Scale::F32].map(|scale| BlockFloat::by_row(code, scale, 32));
    [Code::E4M3, Code::E2M1].into_iter().flat_map(with_scales)
}

fn code_value(kind: Code, code: u8) -> f64 {
    let (is_negative, magnitude) = match (kind, code >> 3 & 15, f64::from(code & 7)) {
        (Code::E4M3, 15, 7.0) => (false, f64::NAN),
        (Code::E4M3, 0, mantissa) => (code >= 128, mantissa / 512.0),
        (Code::E4M3, exponent, mantissa) => (code >= 128, 2f64.powi(i32::from(exponent) - 7) * (1.0 + mantissa / 8.0)),
        (Code::E2M1, ..) => (code >= 8, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)]),
    };
    if is_negative { -magnitude } else { magnitude }
}

/// Each function that this CPU can run for a product.
fn implementations(primitive: Primitive) -> Vec<(Isa, PrimitiveFn)> {
    let on = |isa| {
        let in_pairs = match (isa, primitive) {
            // Plain AVX-512 runs the loops for pairs without their one instruction, so more machines can test them.
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx512, Primitive::DotEncoded(Encoding::BlockFloat(format), EncodedDot::Bf16)) => {
                crate::block_float::vbmi::dot_in_pairs::<{ crate::simd::extension::NONE }>(format)
            }
            #[cfg(target_arch = "x86_64")]
            (Isa::Portable, Primitive::DotEncoded(Encoding::BlockFloat(format), EncodedDot::Bf16)) => Some(
                crate::block_float::tiles::dot_on_tiles::<crate::simd::Portable<4>, crate::amx::emulated::Emulated>(
                    format,
                ),
            ),
            _ => None,
        };
        [Selection::from(isa).resolve(primitive)].into_iter().chain(in_pairs).map(move |function| (isa, function))
    };
    Isa::supported().into_iter().flat_map(on).collect()
}

/// The bytes of a matrix.
struct Stored {
    format: BlockFloat,
    codes: Vec<u8>,
    scales: Vec<u8>,
    row_len: usize,
    block: [usize; 2],
}

impl Stored {
    /// A random matrix that holds no NaN.
    fn random(rng: &mut ChaCha8Rng, format: BlockFloat, [rows, row_len]: [usize; 2], block: [usize; 2]) -> Self {
        let mut code = || match rng.random::<u8>() {
            0x7f | 0xff if format.code == Code::E4M3 => 0,
            byte => byte,
        };
        let codes = (0..format.code.bytes(rows * row_len)).map(|_| code()).collect();
        let scale = |_| match format.scale {
            Scale::E8M0 => vec![rng.random_range(118..124)],
            Scale::E4M3 => vec![rng.random_range(0..0x30)],
            Scale::F32 => rng.random_range(-0.1..0.1f32).to_ne_bytes().to_vec(),
        };
        let scales = (0..rows.div_ceil(block[0]) * row_len.div_ceil(block[1])).flat_map(scale).collect();
        Self { format, codes, scales, row_len, block }
    }

    fn code(&self, index: usize) -> u8 {
        match self.format.code {
            Code::E4M3 => self.codes[index],
            Code::E2M1 => self.codes[index / 2] >> (index % 2 * 4) & 15,
        }
    }

    fn scale(&self, index: usize) -> f64 {
        match (self.format.scale, self.scales[index]) {
            (Scale::E8M0, 255) => f64::NAN,
            (Scale::E8M0, byte) => 2f64.powi(i32::from(byte) - 127),
            (Scale::E4M3, byte) => code_value(Code::E4M3, byte),
            (Scale::F32, _) => f32::from_ne_bytes(self.scales.as_chunks().0[index]).into(),
        }
    }

    fn scale_index(&self, row: usize, column: usize) -> usize {
        row / self.block[0] * self.row_len.div_ceil(self.block[1]) + column / self.block[1]
    }

    fn get(&self, row: usize, column: usize) -> f64 {
        code_value(self.format.code, self.code(row * self.row_len + column)) * self.scale(self.scale_index(row, column))
    }

    /// Unpacks the matrix, which must have one row.
    fn unpack(&self, isa: Isa) -> Vec<f32> {
        let (mut codes, mut scales) = (Fenced::new(&self.codes), Fenced::new(&self.scales));
        let (len, block, mut numbers) = (self.row_len, self.block[1], Buffer::new(4 * self.row_len, 3));
        let packed =
            Packed { numbers: numbers.pointer(), codes: codes.pointer(), scales: scales.pointer(), len, block };
        // SAFETY: the buffers have these sizes.
        unsafe { call(Primitive::Unpack(self.format), isa, packed) };
        words(&mut numbers).into_iter().map(f32::from_bits).collect()
    }

    /// Each product of this format, and how its input is stored.
    fn dots(&self) -> [(Primitive, Storage); 3] {
        [(EncodedDot::F32, Storage::F32), (EncodedDot::Bf16, Storage::Bf16), (EncodedDot::Transposed, Storage::F32)]
            .map(|(dot, storage)| (Primitive::DotEncoded(Encoding::BlockFloat(self.format), dot), storage))
    }

    /// Runs a matmul with the part of the matrix that starts at `first`, which must be large enough for the input and
    /// the output.
    fn dot(&self, function: PrimitiveFn, first: [usize; 2], input: &mut Table, output: &mut Table) {
        let (mut codes, mut scales) = (Fenced::new(&self.codes), Fenced::new(&self.scales));
        let (mut inputs, mut workspace) = (Fenced::new(input.buffer.contents()), Buffer::new(WORKSPACE_BYTES, 0));
        let arguments = DotEncoded {
            input: inputs.pointer(),
            input_stride: input.stride,
            codes: codes.pointer(),
            scales: scales.pointer(),
            row_len: self.row_len,
            block_rows: self.block[0],
            block_columns: self.block[1],
            first_row: first[0],
            first_column: first[1],
            output: output.row_pointer(0),
            output_stride: output.stride,
            rows: output.rows,
            columns: output.columns,
            depth: input.columns,
            prefetch: 0,
            workspace: workspace.pointer(),
        };
        // SAFETY: the tables have these sizes, and the caller vouches for the part.
        unsafe { function((&raw const arguments).cast()) };
    }
}
