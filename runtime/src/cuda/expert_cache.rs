//! A GPU's cache of experts that its host holds. It keeps the most used, and a long step streams the others through it.

use std::collections::BTreeSet;
use std::iter;
use std::sync::Arc;

use dsc_abi::executable::Routing;

use super::cache_size::{borrowed_experts, directory, must_match_replicas};
use super::context::{DeviceRange, Stream};
use super::launches::Binder;
use super::memory::Allocation;
use super::mover::Mover;
use super::placement::Place;
use super::upload::{Staging, upload_into};
use crate::cpu::Cpu;
use crate::error::Result;
use crate::experts::{Arrival, Directory, Experts, PoolStatistics, SavedDirectory, ids};
use crate::options::SessionOptions;
use crate::weights::Weights;

/// The most experts that are being copied to the cache at a time. Their slots serve no step meanwhile.
const MOST_ARRIVING: usize = 8;

/// The device memory that holds cached experts, with the record of which are there.
pub(super) struct ExpertCache {
    /// The thread that copies experts in the background. It is dropped first, as it may be writing to the cache.
    mover: Option<Mover>,
    arriving: Vec<Arrival>,
    cache: Allocation,
    /// The staging buffers for experts that a step has to wait for.
    staging: Staging,
    /// The table of addresses of each stack.
    tables: Vec<DeviceRange>,
    experts: Experts,
    saved: SavedDirectory,
    weights: Arc<Weights>,
}

impl ExpertCache {
    /// Fills a cache of up to `bytes` with the experts that earlier runs have used most.
    pub(super) fn new(
        stream: &Stream,
        binder: &Binder<'_>,
        weights: &Arc<Weights>,
        bytes: u64,
        options: &SessionOptions,
    ) -> Result<Self> {
        let Binder { executable, placement, .. } = binder;
        let experts = borrowed_experts(executable, weights.rank(), placement.device);
        let directory = directory(executable, &experts, placement.device, bytes);
        let PoolStatistics { bytes, all_bytes, .. } = directory.statistics();
        let moves = executable.experts_may_move() && (1..all_bytes).contains(&bytes);
        // The driver makes no empty allocation.
        let cache = Allocation::new(stream.context(), bytes.max(1) as usize)?;
        let mut this = Self {
            mover: moves.then(|| Mover::start(stream.context(), Arc::clone(weights), options)).transpose()?,
            arriving: Vec::new(),
            staging: Staging::new(stream, cache.range())?,
            cache,
            tables: placement.fixed.stacks.iter().map(|place| binder.fixed(place)).collect(),
            saved: SavedDirectory::open(
                directory,
                &experts,
                weights,
                (!must_match_replicas(executable)).then_some("cached"),
            ),
            experts,
            weights: Arc::clone(weights),
        };
        let first = this.saved.directory.fill();
        this.upload(stream, &first, None, options.show_progress)?;
        (0..this.experts.shapes().len()).try_for_each(|layer| this.write_tables(stream, layer))?;
        Ok(this)
    }

    pub(super) fn statistics(&self) -> PoolStatistics {
        self.saved.directory.statistics()
    }

    /// Puts the experts that have been copied into service, and starts to copy the next. It waits for nothing. The
    /// device must be idle, between two steps.
    pub(super) fn exchange(&mut self, stream: &Stream) -> Result<()> {
        self.receive(stream, false)?;
        let Some(mover) = self.mover.as_ref().filter(|_| self.arriving.is_empty()) else { return Ok(()) };
        self.arriving.extend(iter::from_fn(|| self.saved.directory.promote()).take(MOST_ARRIVING));
        if !self.arriving.is_empty() {
            let target = |(weight, place): (usize, Place)| (weight, self.cache.range().part(place.start, place.len()));
            // SAFETY: the cache outlives the mover, and no step is given an expert until it has arrived.
            unsafe { mover.order(self.places(&self.arriving).into_iter().map(target).collect()) };
        }
        Ok(())
    }

    /// Counts the top-k ids in `choices`, and returns a test of whether the cache has an expert of that layer.
    pub(super) fn consult(&mut self, routing: &Routing, choices: &[u8]) -> impl Fn(usize) -> bool + use<'_> {
        let layer = self.experts.layer_of(routing);
        self.saved.record(layer, choices);
        let directory = &self.saved.directory;
        move |expert| directory.offset(layer, expert).is_some()
    }

    /// Uploads the chosen experts that the cache lacks, for [`dsc_abi::executable::Transfer::Stream`]. The device must
    /// be idle.
    pub(super) fn stream(
        &mut self,
        stream: &Stream,
        routing: &Routing,
        choices: &[u8],
        host: Option<&mut Cpu>,
    ) -> Result<()> {
        self.receive(stream, true)?;
        let layer = self.experts.layer_of(routing);
        self.saved.record(layer, choices);
        let admitted = self.saved.directory.admit(layer, &self.experts.chosen(layer, ids(choices)));
        let arrivals: Vec<Arrival> = admitted.into_iter().map(|(arrival, _)| arrival).collect();
        // Experts that the host keeps on disk are read through its resident pool, which may have them already.
        let lacking: Vec<u8> = arrivals.iter().flat_map(|arrival| (arrival.expert as u32).to_le_bytes()).collect();
        let host = host.map(|host| host.load_chosen(routing, &lacking).map(|()| &*host)).transpose();
        let outcome = host.and_then(|host| self.upload(stream, &arrivals, host, false));
        self.settle(stream, &arrivals, outcome)
    }

    /// Puts the experts that the mover was copying into service, if it has finished. With `waits`, it waits for that.
    fn receive(&mut self, stream: &Stream, waits: bool) -> Result<()> {
        let outcome = self.mover.as_ref().filter(|_| !self.arriving.is_empty()).and_then(|mover| mover.outcome(waits));
        let Some(outcome) = outcome else { return Ok(()) };
        let arrivals = std::mem::take(&mut self.arriving);
        self.settle(stream, &arrivals, outcome)
    }

    /// Puts `arrivals` into service if the `outcome` of copying them is a success, and otherwise frees their slots.
    fn settle(&mut self, stream: &Stream, arrivals: &[Arrival], outcome: Result<()>) -> Result<()> {
        let enter = if outcome.is_ok() { Directory::arrive } else { Directory::abandon };
        arrivals.iter().for_each(|&arrival| enter(&mut self.saved.directory, arrival));
        let layers = BTreeSet::from_iter(arrivals.iter().map(|arrival| arrival.layer));
        outcome.and_then(|()| layers.into_iter().try_for_each(|layer| self.write_tables(stream, layer)))
    }

    fn upload(&mut self, stream: &Stream, arrivals: &[Arrival], host: Option<&Cpu>, show_progress: bool) -> Result<()> {
        let source =
            |weight| host.and_then(|host| host.resident(weight)).map_or_else(|| self.weights.runs(weight), Into::into);
        let pieces = self.places(arrivals).into_iter().map(|(weight, place)| (place, source(weight))).collect();
        upload_into(stream, pieces, self.cache.range(), &mut self.staging, show_progress)
    }

    /// The index of each weight of the `arrivals`, with its range of bytes in the cache.
    fn places(&self, arrivals: &[Arrival]) -> Vec<(usize, Place)> {
        let of_expert = |&Arrival { layer, expert, offset }: &Arrival| {
            self.experts.planes(layer).map(move |(_, all, place)| {
                let (start, bytes) =
                    (offset + place.start, self.weights.table()[all[expert]].held_bytes(self.weights.rank()));
                (all[expert], start..start + bytes)
            })
        };
        arrivals.iter().flat_map(of_expert).collect()
    }

    /// Points the tables of `layer` at its experts in the cache. No step reads the entries of the others.
    fn write_tables(&self, stream: &Stream, layer: usize) -> Result<()> {
        self.experts.planes(layer).filter(|(_, all, _)| !all.is_empty()).try_for_each(|(stack, all, place)| {
            let offset = |expert| self.saved.directory.offset(layer, expert).unwrap_or(0) + place.start;
            let table: Vec<u64> =
                (0..all.len()).map(|expert| self.cache.range().address + offset(expert) as u64).collect();
            // SAFETY: a copy from ordinary memory has read it when its call returns.
            unsafe { stream.upload(&table, self.tables[stack]) }
        })
    }
}
