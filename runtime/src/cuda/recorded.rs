//! A plan as CUDA graphs.
//!
//! Each stretch is recorded once: its launches never change, as kernels read row counts and positions from the tables.

use std::ops::Range;

use super::context::{Graph, Span, Stream};
use super::launches::{Binder, Launch};
use super::stopwatch::Stopwatch;
use crate::error::Result;
use crate::executable::CudaCode;
use crate::transfer::Stretch;

pub(super) struct RecordedPlan {
    pub(super) launches: Vec<Launch>,
    pub(super) logits: Span,
    pub(super) stretches: Vec<RecordedStretch>,
    /// Chooses tokens, and copies them to the host.
    pub(super) choice: Graph,
    /// The launches and then `choice`, if the device runs them all with nothing between.
    pub(super) choosing: Option<Graph>,
}

/// Launches with no transfer between them.
pub(super) struct RecordedStretch {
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
        chosen: &mut [u32],
    ) -> Result<Self> {
        let launches: Vec<Launch> = code.launches[plan].iter().map(|launch| binder.launch(plan, launch)).collect();
        // SAFETY: nothing runs during a capture.
        let enqueue = |launch: &Launch| unsafe { launch.enqueue(stream) };
        let run = || launches.iter().try_for_each(enqueue);
        let mut choose = || {
            enqueue(&binder.choice(plan))?;
            let source = binder.working(&binder.placement.working.chosen);
            // SAFETY: nothing runs during a capture.
            unsafe { stream.download(source, &mut chosen[..binder.most_wanted(plan)]) }
        };
        let whole = &binder.executable.plans[plan];
        let record = |stretch: Stretch| {
            let own = whole.device_launch(stretch.launches.start)..whole.device_launch(stretch.launches.end);
            let graph = stream.capture(|| launches[own.clone()].iter().try_for_each(enqueue))?;
            Ok(RecordedStretch { launches: own, graph, stopwatch: None })
        };
        let stretches = whole.stretches().into_iter().filter(|stretch| !whole.is_on_host(stretch.launches.start));
        let (stretches, choice) = (stretches.map(record).collect::<Result<_>>()?, stream.capture(&mut choose)?);
        let is_unbroken = whole.transfers.is_empty() && whole.host_launches.is_empty();
        let choosing = is_unbroken.then(|| stream.capture(|| run().and_then(|()| choose()))).transpose()?;
        Ok(Self { launches, logits: binder.logits(plan), stretches, choice, choosing })
    }
}
