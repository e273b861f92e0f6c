//! Records a plan as CUDA graphs.
//!
//! Each graph segment is recorded once: its launches never change, as kernels read row counts and positions from the
//! tables.

use std::ops::Range;

use dsc_abi::executable::{CudaCode, GraphSegment};
use dsc_abi::{Entry, Side};

use super::context::{DeviceRange, Graph, Stream};
use super::launches::{Binder, BoundLaunch};
use super::stopwatch::Stopwatch;
use crate::error::Result;

/// The launches and graphs of one plan on one GPU.
pub(super) struct RecordedPlan {
    pub(super) launches: Vec<BoundLaunch>,
    pub(super) logits: DeviceRange,
    pub(super) segments: Vec<RecordedSegment>,
    /// The graph that samples tokens and copies them to the host, if the plan gives logits.
    pub(super) sampling: Option<Graph>,
    /// One graph of all the launches and then `sampling`, if the plan has no transfers and no launches elsewhere.
    pub(super) with_sampling: Option<Graph>,
}

/// A graph segment: consecutive launches with no transfer between them, recorded as one graph.
pub(super) struct RecordedSegment {
    pub(super) launches: Range<usize>,
    pub(super) graph: Graph,
    pub(super) stopwatch: Option<Stopwatch>,
}

impl RecordedPlan {
    pub(super) fn new(
        stream: &Stream,
        binder: &Binder<'_>,
        code: &CudaCode,
        plan: usize,
        tokens: &mut [u32],
    ) -> Result<Self> {
        let launches: Vec<BoundLaunch> = code.launches[plan].iter().map(|launch| binder.launch(plan, launch)).collect();
        // SAFETY: nothing runs during a capture.
        let enqueue = |launches: &[BoundLaunch]| unsafe { BoundLaunch::enqueue_all(launches, stream) };
        let mut sample = || {
            enqueue(&[binder.sampling(plan)])?;
            let source = binder.working(&binder.placement.working.sampling.tokens);
            // SAFETY: nothing runs during a capture.
            unsafe { stream.download(source, &mut tokens[..binder.most_outputs(plan)]) }
        };
        let whole = &binder.executable.plans[plan];
        let record = |segment: GraphSegment| {
            let own = whole.device_launch(segment.launches.start)..whole.device_launch(segment.launches.end);
            let graph = stream.capture(|| enqueue(&launches[own.clone()]))?;
            Ok(RecordedSegment { launches: own, graph, stopwatch: None })
        };
        let is_own = |launch| whole.side_of(launch) == Side::Device(binder.placement.device);
        let segments = whole.segments().into_iter().filter(|segment| is_own(segment.launches.start));
        let segments = segments.map(record).collect::<Result<_>>()?;
        let sampling = (whole.entry != Entry::Vision).then(|| stream.capture(&mut sample)).transpose()?;
        let is_unbroken = sampling.is_some() && whole.transfers.is_empty() && (0..whole.launches.len()).all(is_own);
        let with_sampling =
            is_unbroken.then(|| stream.capture(|| enqueue(&launches).and_then(|()| sample()))).transpose()?;
        Ok(Self { launches, logits: binder.logits(plan), segments, sampling, with_sampling })
    }
}
