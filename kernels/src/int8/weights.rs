//! Loads integer weights one block of a *strip* at a time. A strip is as many rows of a matrix as a vector has lanes.

use std::marker::PhantomData;
use std::ops::Range;

use dsc_abi::Packing;
use dsc_abi::encoding::INT8_BLOCK;
use half::bf16;

use crate::decoded::{Planes, RowDecoder};
use crate::minifloat::E8M0_VALUES;
use crate::simd::{BLOCK_WORDS, Int8Vector, WORD_BYTES};

/// An encoding whose blocks are [`INT8_BLOCK`] whole numbers in one plane, and a scale in another.
pub(crate) trait IntegerCodes {
    /// The *level* that each code stands for, if the codes are nibbles. No level is beyond ±16. Without a codebook, the
    /// codes are bytes other than -128.
    const CODEBOOK: Option<[i8; 16]>;
    const SCALE: ScaleType;
    /// A constant by which every integer is multiplied, besides its scale.
    const FACTOR: f32 = 1.0;

    const HAS_NIBBLES: bool = Self::CODEBOOK.is_some();
    /// The bytes that the codes of one block of one row take.
    const BYTES: usize = if Self::HAS_NIBBLES { INT8_BLOCK / 2 } else { INT8_BLOCK };
    const SCALE_BYTES: usize = Self::SCALE as usize;
}

/// The format of a scale. Each discriminant is the size in bytes.
#[derive(Clone, Copy)]
pub(crate) enum ScaleType {
    E8M0 = 1,
    Bf16 = 2,
}

/// The addresses of the codes and the scales of one row of a matrix.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub codes: *const u8,
    pub scales: *const u8,
    /// The blocks in each row.
    pub blocks: usize,
}

impl From<Planes> for Row {
    fn from(Planes { codes, scales, row_len }: Planes) -> Self {
        Self { codes, scales, blocks: row_len.div_ceil(INT8_BLOCK) }
    }
}

/// One block of a strip, in registers. Each vector has four weights of each row.
#[derive(Clone, Copy)]
pub(crate) struct Block<V> {
    pub words: [V; BLOCK_WORDS],
    pub scales: V,
}

/// The encoding `W`, in the packing whose rows lie together in groups of `GROUP`.
pub(crate) struct Packed<W, const GROUP: usize>(PhantomData<W>);

impl<W: IntegerCodes, const GROUP: usize> Packed<W, GROUP> {
    /// The row that is `row` past the first of a matrix.
    #[inline(always)]
    pub(crate) fn row(first: Row, row: usize) -> Row {
        let (before, within) = ((row - row % GROUP) * first.blocks, row % GROUP);
        Row {
            codes: first.codes.wrapping_add(before * W::BYTES + within * WORD_BYTES),
            scales: first.scales.wrapping_add((before + within) * W::SCALE_BYTES),
            ..first
        }
    }

    /// Loads one block of a strip. `table` holds the codebook. Rows that are not stored interleaved are interleaved as
    /// they are read, and lie `lane_step` blocks apart.
    #[inline(always)]
    pub(crate) unsafe fn load<V: Int8Vector>(strip: Row, lane_step: usize, block: usize, table: V) -> Block<V> {
        // SAFETY: the caller vouches for the block.
        unsafe {
            let (codes, scales) =
                (strip.codes.add(block * GROUP * W::BYTES), strip.scales.add(block * GROUP * W::SCALE_BYTES));
            let mut words = [table; BLOCK_WORDS];
            for four in 0..W::BYTES / WORD_BYTES / 4 {
                let stored = match GROUP {
                    1 => V::load_interleaving(codes.add(four * 4 * WORD_BYTES), lane_step * W::BYTES),
                    _ => {
                        let (first, step) = (codes.add(four * 4 * GROUP * WORD_BYTES), GROUP * WORD_BYTES);
                        [
                            V::load(first),
                            V::load(first.add(step)),
                            V::load(first.add(2 * step)),
                            V::load(first.add(3 * step)),
                        ]
                    }
                };
                for (word, stored) in (4 * four..).zip(stored) {
                    match W::HAS_NIBBLES {
                        true => [words[2 * word], words[2 * word + 1]] = stored.look_up(table),
                        false => words[word] = stored.hold_bytes(),
                    }
                }
            }
            // Scales are collected in registers, as a vector cannot be loaded at once from bytes that were stored one
            // by one.
            let mut collected = [0u64; 4];
            for lane in (0..V::LANES).filter(|_| GROUP == 1) {
                let (at, scale) =
                    (lane * W::SCALE_BYTES, Self::scale_bits(scales.add(lane * lane_step * W::SCALE_BYTES)));
                collected[at / 8] |= u64::from(scale) << (at % 8 * 8);
            }
            let scales = if GROUP == 1 { collected.as_ptr().cast() } else { scales };
            let scales = match W::SCALE {
                ScaleType::E8M0 => V::load_exponents(scales),
                ScaleType::Bf16 => V::load_bf16(scales),
            };
            Block { words, scales }
        }
    }

    #[inline(always)]
    unsafe fn scale_bits(scale: *const u8) -> u16 {
        // SAFETY: the caller vouches for one scale.
        unsafe {
            match W::SCALE {
                ScaleType::E8M0 => scale.read().into(),
                ScaleType::Bf16 => scale.cast::<u16>().read_unaligned(),
            }
        }
    }
}

impl<W: IntegerCodes, const GROUP: usize> RowDecoder for Packed<W, GROUP> {
    const PACKING: Packing = Packing::with_group_rows(GROUP);

    #[inline(always)]
    unsafe fn decode(matrix: Planes, row: usize, columns: Range<usize>, mut emit: impl FnMut(f32)) {
        let row = Self::row(matrix.into(), row);
        for block in columns.start / INT8_BLOCK..columns.end.div_ceil(INT8_BLOCK) {
            // SAFETY: the caller vouches for these numbers of the row.
            let bits = unsafe { Self::scale_bits(row.scales.add(block * GROUP * W::SCALE_BYTES)) };
            let scale = match W::SCALE {
                ScaleType::E8M0 => E8M0_VALUES[usize::from(bits)],
                ScaleType::Bf16 => bf16::from_bits(bits).to_f32(),
            };
            for index in columns.start.max(block * INT8_BLOCK)..columns.end.min((block + 1) * INT8_BLOCK) {
                let byte = index * W::BYTES / INT8_BLOCK;
                // SAFETY: as above.
                let byte = unsafe { row.codes.add(byte / WORD_BYTES * GROUP * WORD_BYTES + byte % WORD_BYTES).read() };
                let nibble = usize::from(byte >> (index % 2 * 4) & 0xf);
                let code = W::CODEBOOK.map_or(byte.cast_signed(), |codebook| codebook[nibble]);
                emit(f32::from(code) * W::FACTOR * scale);
            }
        }
    }
}
