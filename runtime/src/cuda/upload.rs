//! Sends the device what no step changes: weights, constants, the stacks' address tables and the page table.

use std::borrow::Cow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::context::{Span, Stream};
use super::launches::Binder;
use super::memory::{Allocation, Pinned};
use super::placement::{Place, Placement};
use crate::abi::{GROUP_ROWS, WORD_BYTES};
use crate::error::Result;
use crate::executable::{Element, Role};
use crate::weights::Weights;

const BAR: &str = "uploading weights {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}";

/// The size of each of the two staging buffers.
const STAGE_BYTES: usize = 32 << 20;

/// One thread cannot page a checkpoint in as fast as the bus takes it, so each fills this much of a stage.
const SHARE_BYTES: usize = 4 << 20;

/// The contents of an allocation, as pieces in order of address.
struct Image<'a> {
    pieces: Vec<(&'a Place, Piece<'a>)>,
    target: Span,
}

enum Piece<'a> {
    Plain(Cow<'a, [u8]>),
    /// Part of a quantised matrix, whose rows take turns every `unit` bytes. On the device they follow each other.
    Interleaved {
        bytes: &'a [u8],
        row_bytes: usize,
        unit: usize,
    },
}

impl<'a> Piece<'a> {
    fn of_weight(weights: &'a Weights, index: usize) -> Self {
        let (table, bytes) = (weights.table(), weights.bytes(index));
        let (owner, unit) = match table[index].role {
            Role::Scales(owner) => (owner, table[index].element.bits() / 8),
            _ => (index, WORD_BYTES),
        };
        match table[owner].element {
            Element::Q8 | Element::Q4 => {
                Self::Interleaved { bytes, row_bytes: bytes.len() / table[owner].shape[0], unit }
            }
            _ => Self::Plain(bytes.into()),
        }
    }

    /// Copies its bytes from `start` on.
    fn copy(&self, mut start: usize, mut target: &mut [u8]) {
        match *self {
            Self::Plain(ref bytes) => target.copy_from_slice(&bytes[start..][..target.len()]),
            Self::Interleaved { bytes, row_bytes, unit } => {
                while let Some(part) =
                    target.split_off_mut(..target.len().min(unit - start % unit)).filter(|part| !part.is_empty())
                {
                    let (row, within) = (start / row_bytes, start % row_bytes);
                    let group = (row - row % GROUP_ROWS) * row_bytes;
                    let from = group + (within / unit * GROUP_ROWS + row % GROUP_ROWS) * unit + within % unit;
                    part.copy_from_slice(&bytes[from..][..part.len()]);
                    start += part.len();
                }
            }
        }
    }
}

/// The copy of some [`Weights`] on the device, for as long as any session uses it.
#[derive(Default)]
pub(crate) struct Uploaded(Mutex<Weak<Allocation>>);

impl Uploaded {
    pub(super) fn get(&self) -> Option<Arc<Allocation>> {
        self.lock().upgrade()
    }

    fn lock(&self) -> MutexGuard<'_, Weak<Allocation>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) fn upload_weights(
    stream: &Stream,
    weights: &Weights,
    placement: &Placement,
    show_progress: bool,
) -> Result<Arc<Allocation>> {
    // The driver makes no empty allocation.
    let allocation = Arc::new(Allocation::new(stream.context(), placement.weight_bytes.max(1))?);
    let (places, target) = (&placement.weights, allocation.span());
    places.iter().for_each(|place| _ = target.part(place.start, place.len()).declared(stream));
    let pieces = places.iter().enumerate().map(|(index, place)| (place, Piece::of_weight(weights, index))).collect();
    Image { pieces, target }.upload(stream, show_progress)?;
    *weights.uploaded.lock() = Arc::downgrade(&allocation);
    Ok(allocation)
}

/// Fills the fixed allocation.
pub(super) fn upload_tables(stream: &Stream, binder: &Binder<'_>, page_table: &[u32]) -> Result<()> {
    let &Binder { executable, placement: Placement { weights, fixed, .. }, .. } = binder;
    let address = |&weight: &usize| (binder.weights.address + weights[weight].start as u64).to_le_bytes();
    let tables = (executable.constants.iter().map(|numbers| numbers.iter().flat_map(|x| x.to_le_bytes()).collect()))
        .chain(executable.stacks.iter().map(|stack| stack.iter().flat_map(address).collect()))
        .chain([page_table.iter().flat_map(|page| page.to_le_bytes()).collect()]);
    let places = fixed.constants.iter().chain(&fixed.stacks).chain([&fixed.pages]);
    Image { pieces: places.zip(tables.map(Piece::Plain)).collect(), target: binder.fixed }.upload(stream, false)
}

impl Image<'_> {
    /// Fills one pinned buffer while the device reads the other.
    fn upload(&self, stream: &Stream, show_progress: bool) -> Result<()> {
        let total = self.target.bytes as usize;
        let stage = || Pinned::<u8>::new(stream.context(), STAGE_BYTES.min(total));
        let mut stages = [stage()?, stage()?];
        let bar = progress_bar(self.target.bytes, show_progress);
        for (number, start) in (0..total).step_by(STAGE_BYTES).enumerate() {
            let stage = &mut stages[number % 2][..STAGE_BYTES.min(total - start)];
            self.fill_in_parallel(stage, start);
            stream.wait()?;
            // SAFETY: the stage is next touched, or freed, after another wait.
            unsafe { stream.upload(stage, self.target.part(start, stage.len()))? };
            bar.inc(stage.len() as u64);
        }
        stream.wait()
    }

    fn fill_in_parallel(&self, stage: &mut [u8], start: usize) {
        let all_started = thread::scope(|scope| {
            let mut shares = stage.chunks_mut(SHARE_BYTES).zip((start..).step_by(SHARE_BYTES));
            shares.all(|(share, start)| {
                thread::Builder::new().spawn_scoped(scope, move || self.fill(share, start)).is_ok()
            })
        });
        if !all_started {
            self.fill(stage, start);
        }
    }

    /// Copies the image from byte `start` on. The padding between pieces is left as it is.
    fn fill(&self, window: &mut [u8], start: usize) {
        let end = start + window.len();
        let first = self.pieces.partition_point(|(place, _)| place.end <= start);
        for (place, piece) in self.pieces[first..].iter().take_while(|(place, _)| place.start < end) {
            let (from, to) = (place.start.max(start), place.end.min(end));
            piece.copy(from - place.start, &mut window[from - start..to - start]);
        }
    }
}

/// It draws only on a terminal.
fn progress_bar(total: u64, is_shown: bool) -> ProgressBar {
    let bar = if is_shown { ProgressBar::new(total) } else { ProgressBar::hidden() };
    let style = ProgressStyle::with_template(BAR).expect("the template is valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_of_any_size_add_up_to_the_image() {
        let places = [0..3, 4..4, 4..9, 11..12];
        let contents: [&[u8]; 4] = [&[1, 2, 3], &[], &[4, 5, 6, 7, 8], &[9]];
        let image = Image {
            pieces: places.iter().zip(contents.map(|bytes| Piece::Plain(bytes.into()))).collect(),
            target: Span::number(0),
        };
        for size in 1..=12 {
            let mut bytes = [0; 12];
            bytes.chunks_mut(size).enumerate().for_each(|(number, window)| image.fill(window, number * size));
            assert_eq!(bytes, [1, 2, 3, 0, 4, 5, 6, 7, 8, 0, 0, 9]);
        }
    }
}
