//! Made-up weights, for running a model without its checkpoint.
//!
//! Each piece of a tensor has a generator of its own, so the values do not depend on which thread fills it.

use std::ops::Range;
use std::sync::Mutex;
use std::thread;

use half::{bf16, f16};
use memmap2::MmapMut;

use crate::abi::Storage;
use crate::error::{Error, Result};
use crate::executable::Weight;
use crate::{host, region};

const TENSOR_ALIGNMENT: usize = 64;

/// The elements that a thread fills at a time.
const PIECE_ELEMENTS: usize = 1 << 20;

/// All tensors of a table, in one mapping.
pub(super) struct RandomWeights {
    mapping: MmapMut,
    spans: Vec<Range<usize>>,
}

impl RandomWeights {
    pub(super) fn new(table: &[Weight], seed: u64) -> Result<Self> {
        let needed = table.iter().map(padded_bytes).fold(0, usize::saturating_add);
        if let Some(available) = host::available_memory().filter(|&available| available < needed as u64) {
            return Err(Error::WeightsDoNotFit { needed: needed as u64, available });
        }
        let mut mapping = region::map(needed, "random weights")?;
        let (mut spans, mut pieces) = (Vec::new(), Vec::new());
        let mut rest = &mut mapping[..];
        for weight in table {
            let start = needed - rest.len();
            spans.push(start..start + weight.stored_bytes());
            let padded = rest.split_off_mut(..padded_bytes(weight)).expect("the mapping has room for every tensor");
            let chunks = padded[..weight.stored_bytes()].chunks_mut(PIECE_ELEMENTS * weight.storage.bytes());
            pieces.extend(chunks.enumerate().map(|(number, bytes)| Piece { weight, number, bytes }));
        }
        fill_in_parallel(pieces, seed);
        Ok(Self { mapping, spans })
    }

    pub(super) fn bytes(&self, index: usize) -> &[u8] {
        &self.mapping[self.spans[index].clone()]
    }
}

fn padded_bytes(weight: &Weight) -> usize {
    weight.stored_bytes().checked_next_multiple_of(TENSOR_ALIGNMENT).unwrap_or(usize::MAX)
}

fn fill_in_parallel(pieces: Vec<Piece<'_>>, seed: u64) {
    let queue = Mutex::new(pieces.into_iter());
    let next = || queue.lock().expect("taking a piece does not panic").next();
    let work = || std::iter::from_fn(next).for_each(|piece| piece.fill(seed));
    thread::scope(|scope| {
        for _ in 1..host::cores() {
            // If a thread cannot start, the others take its pieces.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
}

struct Piece<'a> {
    weight: &'a Weight,
    /// Its place among the pieces of its tensor.
    number: usize,
    bytes: &'a mut [u8],
}

impl Piece<'_> {
    fn fill(self, seed: u64) {
        match self.weight.storage {
            Storage::F32 => self.fill_with(seed, f32::to_le_bytes),
            Storage::F16 => self.fill_with(seed, |value| f16::from_f32(value).to_le_bytes()),
            Storage::Bf16 => self.fill_with(seed, |value| bf16::from_f32(value).to_le_bytes()),
        }
    }

    fn fill_with<const BYTES: usize>(self, seed: u64, encode: impl Fn(f32) -> [u8; BYTES]) {
        let (centre, radius) = match self.weight.shape[..] {
            // A uniform distribution's variance is a third of its radius squared.
            [_, .., columns] => (0.0, (3.0 / columns as f32).sqrt()),
            _ => (1.0, 0.1),
        };
        let mut hasher = blake3::Hasher::new();
        hasher.update(&seed.to_le_bytes()).update(&(self.number as u64).to_le_bytes());
        let mut stream = hasher.update(self.weight.name.as_bytes()).finalize_xof();

        // Sixteen bits for each element, in batches that let BLAKE3 use its widest vectors.
        let mut noise = [[0; 2]; 2048];
        for elements in self.bytes.as_chunks_mut().0.chunks_mut(noise.len()) {
            stream.fill(noise.as_flattened_mut());
            for (element, bits) in elements.iter_mut().zip(noise) {
                let unit = (f32::from(i16::from_le_bytes(bits)) + 0.5) / 32768.0;
                *element = encode(centre + radius * unit);
            }
        }
    }
}
