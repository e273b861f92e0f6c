//! Decoders that look codes up in tables of bf16 numbers, for CPUs with AVX-512 BF16 and VBMI.

use std::arch::x86_64::*;

use dsc_abi::encoding::Code;

use super::avx512::{Avx512, Avx512Bf16};
use super::{Decoder, MAX_PARTS, Vector};
use crate::matrix::{F32, Pair};
use crate::minifloat::{E2M1_VALUES, E4M3_VALUES};

type V = Avx512Bf16;

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vbmi")]
fn with_vbmi(body: impl FnOnce()) {
    body();
}

/// The low and the high bytes of the bf16 number of each E4M3 code that has no sign.
const E4M3_BYTES: [[[u8; 64]; 2]; 2] = {
    let mut tables = [[[0; 64]; 2]; 2];
    let mut code = 0;
    while code < 128 {
        [_, _, tables[0][code / 64][code % 64], tables[1][code / 64][code % 64]] = E4M3_VALUES[code].to_le_bytes();
        code += 1;
    }
    tables
};

/// The bf16 number of each E2M1 code, twice, since a lookup also reads one bit of the next code.
const E2M1_WORDS: [u16; 32] = {
    let mut table = [0; 32];
    let mut index = 0;
    while index < 32 {
        table[index] = (E2M1_VALUES[index % 16].to_bits() >> 16) as u16;
        index += 1;
    }
    table
};

/// E4M3 codes to pairs of bf16. Of each 16 codes, the first part has the first eight.
pub(crate) struct E4M3Pairs;

impl Decoder for E4M3Pairs {
    type Vector = V;
    type Lane = Pair;
    const CODE: Code = Code::E4M3;
    const PARTS: usize = 2;

    intrinsics! {
        unsafe fn enable(body: impl FnOnce()) { with_vbmi(body) }

        unsafe fn decode(chunk: V) -> [V; MAX_PARTS] {
            let ([[a, b], [c, d]], codes) = (&E4M3_BYTES, bits(chunk));
            let low = _mm512_permutex2var_epi8(load(a), codes, load(b));
            let unsigned = _mm512_permutex2var_epi8(load(c), codes, load(d));
            let high = _mm512_or_si512(unsigned, _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN)));
            let mut parts = [chunk; MAX_PARTS];
            (parts[0], parts[1]) = (vector(_mm512_unpacklo_epi8(low, high)), vector(_mm512_unpackhi_epi8(low, high)));
            parts
        }

        unsafe fn unzip(first: V, second: V) -> [V; 2] {
            let (a, b) = (first.0, second.0);
            [Avx512(_mm512_shuffle_f32x4::<0x88>(a, b)), Avx512(_mm512_shuffle_f32x4::<0xdd>(a, b))]
        }
    }
}

/// E4M3 codes to f32, by way of pairs.
pub(crate) struct E4M3Singles;

impl Decoder for E4M3Singles {
    type Vector = V;
    type Lane = F32;
    const CODE: Code = Code::E4M3;
    const PARTS: usize = 4;

    intrinsics! {
        unsafe fn enable(body: impl FnOnce()) { with_vbmi(body) }

        unsafe fn decode(chunk: V) -> [V; MAX_PARTS] {
            let [first, second, ..] = E4M3Pairs::decode(chunk);
            let ([a, b], [c, d]) = (first.split_pairs(), second.split_pairs());
            [a, b, c, d, chunk, chunk, chunk, chunk]
        }

        unsafe fn arrange(mut parts: [V; MAX_PARTS]) -> [V; MAX_PARTS] {
            // Even and odd numbers move as the halves of pairs would.
            let ([a, b], [c, d]) = (Self::unzip(parts[0], parts[1]), Self::unzip(parts[2], parts[3]));
            ([parts[0], parts[2]], [parts[1], parts[3]]) = (E4M3Pairs::unzip(a, c), E4M3Pairs::unzip(b, d));
            parts
        }
    }
}

/// E2M1 codes to pairs of bf16. Each part has every fourth code.
pub(crate) struct E2M1Pairs;

impl Decoder for E2M1Pairs {
    type Vector = V;
    type Lane = Pair;
    const CODE: Code = Code::E2M1;
    const PARTS: usize = 4;
    const MOST_ROWS: usize = 32;

    intrinsics! {
        unsafe fn enable(body: impl FnOnce()) { with_vbmi(body) }

        unsafe fn decode(chunk: V) -> [V; MAX_PARTS] {
            let mut parts = [chunk; MAX_PARTS];
            for (place, part) in parts[..Self::PARTS].iter_mut().enumerate() {
                let codes = _mm512_srlv_epi16(bits(chunk), _mm512_set1_epi16(4 * place as i16));
                *part = vector(_mm512_permutexvar_epi16(codes, load(&E2M1_WORDS)));
            }
            parts
        }

        unsafe fn unzip(first: V, second: V) -> [V; 2] {
            let even = load(&std::array::from_fn::<u16, 32, _>(|word| 2 * word as u16));
            let odd = _mm512_add_epi16(even, _mm512_set1_epi16(1));
            let (a, b) = (bits(first), bits(second));
            [vector(_mm512_permutex2var_epi16(a, even, b)), vector(_mm512_permutex2var_epi16(a, odd, b))]
        }
    }
}

impl V {
    /// Stores the high half of each lane.
    #[inline(always)]
    pub(crate) unsafe fn store_bf16(self, target: *mut u8) {
        // SAFETY: the vector proves the instructions, and the caller vouches for the pointer.
        unsafe {
            let odd = load(&std::array::from_fn::<u16, 32, _>(|word| 2 * word as u16 + 1));
            _mm256_storeu_si256(target.cast(), _mm512_castsi512_si256(_mm512_permutexvar_epi16(odd, bits(self))));
        }
    }
}

intrinsics! {
    fn bits(vector: V) -> __m512i { _mm512_castps_si512(vector.0) }
    unsafe fn vector(bits: __m512i) -> V { Avx512(_mm512_castsi512_ps(bits)) }
}

#[inline(always)]
unsafe fn load<T>(table: &T) -> __m512i {
    const { assert!(size_of::<T>() == size_of::<__m512i>()) };
    // SAFETY: the table has the size of a register, and the caller vouches for the CPU.
    unsafe { _mm512_loadu_si512(std::ptr::from_ref(table).cast()) }
}
