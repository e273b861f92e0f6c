//! Uploads what no step changes: weights, constants, the stacks' address tables and the page table.

use std::io;
use std::sync::{Arc, PoisonError};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::iter::{IndexedParallelIterator, ParallelIterator};
use rayon::slice::ParallelSliceMut;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::context::{DeviceRange, Stream};
use super::launches::Binder;
use super::memory::{ALIGNMENT, Allocation, Pinned};
use super::placement::{MemoryPlan, Place};
use crate::error::{Error, Result};
use crate::weights::{Runs, Weights};

const BAR: &str = "uploading weights {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}";

/// The size of each of the two staging buffers.
const STAGE_BYTES: usize = 32 << 20;

/// The bytes of a staging buffer that each thread fills. One thread alone cannot page a checkpoint in as fast as the
/// bus takes it.
const SHARE_BYTES: usize = 4 << 20;

/// The bytes to upload to an allocation, as pieces in order of address.
struct Upload<'a> {
    pieces: Vec<(Place, Runs<'a>)>,
    target: DeviceRange,
}

/// The copy of `weights` that another session has on the device, if it has the size that `placement` needs.
pub(super) fn uploaded(weights: &Weights, placement: &MemoryPlan) -> Option<Arc<Allocation>> {
    let known = weights.uploaded.lock().unwrap_or_else(PoisonError::into_inner).get(&placement.device)?.upgrade()?;
    known.downcast::<Allocation>().ok().filter(|known| known.range().bytes == placement.weight_bytes.max(1) as u64)
}

pub(super) fn upload_weights(
    stream: &Stream,
    weights: &Weights,
    placement: &MemoryPlan,
    show_progress: bool,
) -> Result<Arc<Allocation>> {
    // The driver makes no empty allocation.
    let allocation = Arc::new(Allocation::new(stream.context(), placement.weight_bytes.max(1))?);
    let places = placement.weights.iter().cloned().enumerate().filter(|(_, place)| !place.is_empty());
    let (pieces, target) = (places.map(|(index, place)| (place, weights.runs(index))).collect(), allocation.range());
    upload_into(stream, pieces, target, &mut Staging::new(stream, target)?, show_progress)?;
    let known = Arc::<Allocation>::downgrade(&allocation);
    weights.uploaded.lock().unwrap_or_else(PoisonError::into_inner).insert(placement.device, known);
    Ok(allocation)
}

/// Copies weights to their places in `target`, which nothing may be reading.
pub(super) fn upload_into(
    stream: &Stream,
    mut pieces: Vec<(Place, Runs<'_>)>,
    target: DeviceRange,
    staging: &mut Staging,
    show_progress: bool,
) -> Result<()> {
    pieces.sort_by_key(|(place, _)| place.start);
    pieces.iter().for_each(|(place, _)| _ = target.part(place.start, place.len()).declared(stream));
    Upload { pieces, target }.upload(stream, staging, show_progress)
}

/// Fills the allocation that kernels only read: the constants, the stacks' address tables and the page table.
pub(super) fn upload_tables(stream: &Stream, binder: &Binder<'_>, held: &Weights, page_table: &[u32]) -> Result<()> {
    let &Binder { executable, placement: MemoryPlan { weights, fixed, .. }, .. } = binder;
    let address = |weight: usize| binder.weights.address + weights[weight].start as u64;
    let stack = |stack: &Vec<usize>| {
        let mut table: Vec<u8> = held.held(stack).map(address).flat_map(u64::to_le_bytes).collect();
        table.resize(stack.len() * size_of::<u64>(), 0);
        table
    };
    let tables = (executable.constants.iter().map(|numbers| numbers.iter().flat_map(|x| x.to_le_bytes()).collect()))
        .chain(executable.stacks.iter().map(stack))
        .chain([page_table.iter().flat_map(|page| page.to_le_bytes()).collect()]);
    let (tables, places): (Vec<Vec<u8>>, _) =
        (tables.collect(), fixed.constants.iter().chain(&fixed.stacks).chain([&fixed.pages]));
    let pieces = places.cloned().zip(tables.iter().map(|table| table[..].into())).collect();
    Upload { pieces, target: binder.fixed }.upload(stream, &mut Staging::new(stream, binder.fixed)?, false)
}

/// The two pinned staging buffers through which an upload goes, and the threads that fill them.
pub(super) struct Staging {
    buffers: [Pinned<u8>; 2],
    threads: ThreadPool,
}

impl Staging {
    /// Allocates staging buffers for uploads to `target`, or to any part of it.
    pub(super) fn new(stream: &Stream, target: DeviceRange) -> Result<Self> {
        let bytes = STAGE_BYTES.min(target.bytes as usize);
        let (buffer, threads) = (|| Pinned::new(stream.context(), bytes), bytes.div_ceil(SHARE_BYTES).max(1));
        let refused = |cause| Error::ThreadsRefused { threads, cause: io::Error::other(cause) };
        Ok(Self {
            buffers: [buffer()?, buffer()?],
            threads: ThreadPoolBuilder::new().num_threads(threads).build().map_err(refused)?,
        })
    }
}

impl Upload<'_> {
    /// Uploads the pieces, filling one staging buffer while the device reads the other. A gap between two pieces is
    /// overwritten only if it is mere padding.
    fn upload(&self, stream: &Stream, staging: &mut Staging, show_progress: bool) -> Result<()> {
        let runs = self.pieces.chunk_by(|(one, _), (next, _)| next.start < one.end + ALIGNMENT);
        let runs = runs.map(|run| run[0].0.start..run[run.len() - 1].0.end);
        let bar = progress_bar(runs.clone().map(|run| run.len() as u64).sum(), show_progress);
        let windows = runs.flat_map(|run| run.clone().step_by(STAGE_BYTES).map(move |start| (start, run.end - start)));
        for (number, (start, rest)) in windows.enumerate() {
            let stage = &mut staging.buffers[number % 2][..STAGE_BYTES.min(rest)];
            let shares = stage.par_chunks_mut(SHARE_BYTES).enumerate();
            staging.threads.install(|| shares.for_each(|(nth, share)| self.fill(share, start + nth * SHARE_BYTES)));
            stream.wait()?;
            // SAFETY: the staging buffer is next touched, or freed, after another wait.
            unsafe { stream.upload(stage, self.target.part(start, stage.len()))? };
            bar.inc(stage.len() as u64);
        }
        stream.wait()
    }

    /// Copies the allocation's contents from byte `start` on into `window`. The padding between pieces is left as it
    /// is.
    fn fill(&self, window: &mut [u8], start: usize) {
        let end = start + window.len();
        let first = self.pieces.partition_point(|(place, _)| place.end <= start);
        for (place, piece) in self.pieces[first..].iter().take_while(|(place, _)| place.start < end) {
            let (from, to) = (place.start.max(start), place.end.min(end));
            piece.copy(from - place.start, &mut window[from - start..to - start]);
        }
    }
}

/// A progress bar, which is drawn only on a terminal.
fn progress_bar(total: u64, is_shown: bool) -> ProgressBar {
    let bar = if is_shown { ProgressBar::new(total) } else { ProgressBar::hidden() };
    let style = ProgressStyle::with_template(BAR).expect("the template is valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_of_any_size_add_up_to_the_whole() {
        let places = [0..3, 4..4, 4..9, 11..12];
        let contents: [&[u8]; 4] = [&[1, 2, 3], &[], &[4, 5, 6, 7, 8], &[9]];
        let upload = Upload {
            pieces: places.into_iter().zip(contents.map(|bytes| bytes.into())).collect(),
            target: DeviceRange::number(0),
        };
        for size in 1..=12 {
            let mut bytes = [0; 12];
            bytes.chunks_mut(size).enumerate().for_each(|(number, window)| upload.fill(window, number * size));
            assert_eq!(bytes, [1, 2, 3, 0, 4, 5, 6, 7, 8, 0, 0, 9]);
        }
    }
}
