//! Copies experts to a GPU's cache in the background.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use dsc_checkpoint::{Checkpoint, DIRECT_ALIGNMENT, DirectReader};

use super::context::{Context, DeviceRange, Stream};
use super::memory::Pinned;
use crate::error::{Error, Result};
use crate::options::SessionOptions;
use crate::region::{Paging, Region};
use crate::weights::Weights;

/// The size of one copy. A step's own copies may have to wait for the bus until it is over, which at this size takes
/// some tens of microseconds.
const PIECE_BYTES: usize = 1 << 20;

/// An order for the mover: the indices of some weights, each with its place on the device.
pub(super) type Load = Vec<(usize, DeviceRange)>;

/// A thread that copies weights to the device, on a stream of its own.
pub(super) struct Mover {
    orders: Option<Sender<Load>>,
    outcomes: Receiver<Result<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Mover {
    pub(super) fn start(context: &Arc<Context>, weights: Arc<Weights>, options: &SessionOptions) -> Result<Self> {
        // A host that keeps experts in a pool of its own has no page cache to spare, so they are read from disk
        // directly.
        let checkpoint = weights.checkpoint().filter(|_| options.resident_experts.is_some());
        let reader = checkpoint.map(Checkpoint::direct_reader).transpose().map_err(Error::WeightsUnreadable)?;
        let blocks = Region::new(PIECE_BYTES + DIRECT_ALIGNMENT, Paging::Small, "moving experts")?;
        let mut source = Source { weights, reader, blocks };
        let (stream, mut stage) = (Stream::new(context)?, Pinned::new(context, PIECE_BYTES)?);
        let ((orders, inbox), (outbox, outcomes)) = (mpsc::channel::<Load>(), mpsc::channel());
        let work = move || inbox.iter().for_each(|load| _ = outbox.send(copy(&stream, &mut stage, &mut source, &load)));
        let thread = thread::Builder::new().name("dsc-mover".to_owned()).spawn(work);
        let thread = thread.map_err(|cause| Error::ThreadsRefused { threads: 1, cause })?;
        Ok(Self { orders: Some(orders), outcomes, thread: Some(thread) })
    }

    /// Has the thread start to copy `load`.
    ///
    /// # Safety
    /// The targets must be alive, and read by nothing, until [`Self::outcome`] gives something or the mover is dropped.
    pub(super) unsafe fn order(&self, load: Load) {
        let _ = self.orders.as_ref().expect("it is taken only to end the thread").send(load);
    }

    /// The result of the last order, or `None` if it is still running. With `waits`, it waits for the result.
    pub(super) fn outcome(&self, waits: bool) -> Option<Result<()>> {
        if waits { self.outcomes.recv().ok() } else { self.outcomes.try_recv().ok() }
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        self.orders = None;
        self.thread.take().map(JoinHandle::join);
    }
}

/// The source of the experts' bytes: the mapped files or, if there is a `reader`, the disk directly.
struct Source {
    weights: Arc<Weights>,
    reader: Option<DirectReader>,
    /// Aligned memory for the reader.
    blocks: Region<u8>,
}

impl Source {
    fn read(&mut self, weight: usize, start: usize, piece: &mut [u8]) -> Result<()> {
        let extent = || self.weights.checkpoint()?.extent_of(&self.weights.bytes(weight)[start..][..piece.len()]);
        match self.reader.as_ref().and_then(|reader| Some((reader, extent()?))) {
            Some((reader, extent)) => {
                reader.read(&extent, &mut self.blocks).map_err(Error::WeightsUnreadable)?;
                piece.copy_from_slice(&self.blocks[extent.lead()..][..piece.len()]);
            }
            None => self.weights.runs(weight).copy(start, piece),
        }
        Ok(())
    }
}

fn copy(stream: &Stream, stage: &mut [u8], source: &mut Source, load: &Load) -> Result<()> {
    stream.context().bind()?;
    for &(weight, target) in load {
        target.declared(stream);
        for start in (0..target.bytes as usize).step_by(PIECE_BYTES) {
            let piece = &mut stage[..PIECE_BYTES.min(target.bytes as usize - start)];
            source.read(weight, start, piece)?;
            // SAFETY: the stream is waited for, and whoever gave the order keeps the target alive.
            unsafe { stream.upload(piece, target.part(start, piece.len())) }.and(stream.wait())?;
        }
    }
    Ok(())
}
