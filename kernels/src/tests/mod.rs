//! Tests every primitive, on every instruction set that this CPU has, against plain f64 arithmetic.

mod attention;
mod best;
mod block_float;
mod dot;
mod elements;
mod encodings;

use dsc_abi::cpu::{Primitive, Storage};
use half::{bf16, f16};
use memmap2::MmapMut;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Isa, Selection};

const STORAGES: [Storage; 3] = [Storage::F32, Storage::F16, Storage::Bf16];

/// Runs `check` with the same random numbers for each instruction set.
fn for_each_isa(mut check: impl FnMut(Isa, &mut ChaCha8Rng)) {
    for isa in Isa::supported() {
        check(isa, &mut ChaCha8Rng::seed_from_u64(7));
    }
}

/// Calls `primitive`. `arguments` must be its struct, and describe live memory.
unsafe fn call<T>(primitive: Primitive, isa: Isa, arguments: T) {
    // SAFETY: the caller vouches for the arguments.
    unsafe { Selection::from(isa).resolve(primitive)((&raw const arguments).cast()) }
}

/// Memory between two guards. Everything starts as all ones, which is NaN in every storage, so a stray read spoils
/// the result just as a stray write spoils a guard.
struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    len: usize,
}

impl Buffer {
    const GUARD: usize = 256;

    /// `len` bytes that start `misalignment` past a multiple of 64.
    fn new(len: usize, misalignment: usize) -> Self {
        let bytes = vec![0xff; len + 3 * Self::GUARD];
        let start = Self::GUARD + bytes.as_ptr().align_offset(64) + misalignment;
        Self { bytes, start, len }
    }

    fn pointer<T>(&mut self) -> *mut T {
        self.bytes.as_mut_ptr().wrapping_add(self.start).cast()
    }

    fn contents(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..][..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut guards = self.bytes[..self.start].iter().chain(&self.bytes[self.start + self.len..]);
        assert!(std::thread::panicking() || guards.all(|&byte| byte == 0xff), "a guard was overwritten");
    }
}

fn words(buffer: &mut Buffer) -> Vec<u32> {
    buffer.contents().as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect()
}

/// A copy of some bytes that ends where readable memory does. It catches even a read whose result is not used.
struct Fenced {
    map: MmapMut,
    start: usize,
}

impl Fenced {
    /// The size of the unreadable fence, which is a multiple of every size of page.
    const FENCE: usize = 64 << 10;

    fn new(bytes: &[u8]) -> Self {
        let end = bytes.len().next_multiple_of(Self::FENCE);
        let (mut map, start) = (MmapMut::map_anon(end + Self::FENCE).unwrap(), end - bytes.len());
        map[start..end].copy_from_slice(bytes);
        // SAFETY: the fence is whole pages of the map, which nothing should touch again.
        assert_eq!(unsafe { libc::mprotect(map.as_mut_ptr().add(end).cast(), Self::FENCE, libc::PROT_NONE) }, 0);
        Self { map, start }
    }

    fn pointer<T>(&mut self) -> *mut T {
        self.map.as_mut_ptr().wrapping_add(self.start).cast()
    }
}

/// A matrix at a random alignment, with random gaps between its rows.
struct Table {
    buffer: Buffer,
    storage: Storage,
    rows: usize,
    columns: usize,
    stride: usize,
}

impl Table {
    fn blank(rng: &mut ChaCha8Rng, storage: Storage, rows: usize, columns: usize) -> Self {
        // Strides of whole pages take paths of their own.
        let stride = columns + if columns.is_multiple_of(1024) { 0 } else { rng.random_range(0..4) };
        let buffer = Buffer::new(((rows - 1) * stride + columns) * storage.bytes(), rng.random_range(0..64));
        Self { buffer, storage, rows, columns, stride }
    }

    /// A random table, and the numbers that it holds after rounding.
    fn random(rng: &mut ChaCha8Rng, storage: Storage, rows: usize, columns: usize) -> (Self, Vec<Vec<f64>>) {
        let mut table = Self::blank(rng, storage, rows, columns);
        let numbers = (0..rows)
            .map(|row| (0..columns).map(|column| table.set(row, column, rng.random_range(-1.0..1.0))).collect())
            .collect();
        (table, numbers)
    }

    /// Stores `value`, and returns it as it was rounded.
    fn set(&mut self, row: usize, column: usize, value: f32) -> f64 {
        let size = self.storage.bytes();
        let element = &mut self.buffer.contents()[(row * self.stride + column) * size..][..size];
        match self.storage {
            Storage::F32 => {
                element.copy_from_slice(&value.to_ne_bytes());
                value.into()
            }
            Storage::F16 => {
                element.copy_from_slice(&f16::from_f32(value).to_ne_bytes());
                f16::from_f32(value).into()
            }
            Storage::Bf16 => {
                element.copy_from_slice(&bf16::from_f32(value).to_ne_bytes());
                bf16::from_f32(value).into()
            }
        }
    }

    fn row_pointer<T>(&mut self, row: usize) -> *mut T {
        self.buffer.pointer::<u8>().wrapping_add(row * self.stride * self.storage.bytes()).cast()
    }

    /// The rows of a table of f32, whose gaps must be untouched.
    fn read(&mut self) -> Vec<Vec<f32>> {
        let rows = self.buffer.contents().as_chunks::<4>().0.chunks(self.stride);
        rows.map(|row| {
            let (numbers, gap) = row.split_at(self.columns);
            assert!(gap.iter().all(|&bytes| bytes == [0xff; 4]), "a gap was overwritten");
            numbers.iter().copied().map(f32::from_ne_bytes).collect()
        })
        .collect()
    }
}

fn is_close(found: f32, expected: f64, tolerance: f64) -> bool {
    if expected.is_nan() { found.is_nan() } else { (f64::from(found) - expected).abs() <= tolerance }
}

#[test]
fn names_parse_back() {
    for isa in Isa::ALL {
        assert_eq!(isa.to_string().parse::<Isa>().unwrap(), isa);
    }
    assert_eq!("sse".parse::<Isa>().unwrap_err().to_string(), "`sse` is not a known instruction set");
    assert_eq!(Isa::supported().last(), Some(&Isa::widest()));
    assert!(Isa::supported().contains(&Isa::detect()));
}
