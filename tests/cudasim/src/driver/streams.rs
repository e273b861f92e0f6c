//! Streams and events, and the rules of stream capture. A call that breaks a rule also invalidates the capture.

use std::thread::{self, ThreadId};
use std::time::Instant;

use super::{Context, Handle, Work};
use crate::error::{Error, Result, Status};

/// Handles up to this name the default streams.
const LAST_DEFAULT_STREAM: Handle = 2;

pub(crate) struct Stream {
    /// Whether the stream synchronises with the legacy default stream.
    blocking: bool,
    capture: Option<Capture>,
}

struct Capture {
    mode: CaptureMode,
    thread: ThreadId,
    nodes: Vec<Work>,
    invalidated: bool,
}

/// Which threads may not make unsafe calls, such as allocating, while a capture lasts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

pub(crate) enum Event {
    /// The event happens once this many pieces of work have run.
    After(u64),
    /// The event was recorded while this stream was being captured.
    Captured(Handle),
    /// A node of a graph recorded the event at this time, which is that of the simulation and says nothing about a GPU.
    At(Instant),
}

impl Context {
    pub(crate) fn create_stream(&mut self, blocking: bool) -> Handle {
        self.streams.add(Stream { blocking, capture: None })
    }

    pub(crate) fn create_event(&mut self) -> Handle {
        self.events.add(Event::After(0))
    }

    pub(crate) fn submit(&mut self, stream: Handle, work: Work) -> Result<()> {
        match self.capture(stream)? {
            Some(capture) if capture.invalidated => return Err(invalidated()),
            Some(capture) => capture.nodes.push(work),
            None => {
                work.count(false);
                self.pending.push_back(work);
            }
        }
        Ok(())
    }

    pub(crate) fn begin_capture(&mut self, stream: Handle, mode: CaptureMode) -> Result<()> {
        if stream <= LAST_DEFAULT_STREAM {
            return Err(Status::CaptureUnsupported.because("the default stream cannot be captured"));
        }
        let capture = &mut self.streams.get(stream)?.capture;
        if capture.is_some() {
            return Err(Status::IllegalState.because("the stream is already being captured"));
        }
        *capture = Some(Capture { mode, thread: thread::current().id(), nodes: Vec::new(), invalidated: false });
        Ok(())
    }

    pub(crate) fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        match self.streams.get(stream)?.capture.take() {
            None => Err(Status::IllegalState.because("the stream is not being captured")),
            Some(capture) if capture.mode != CaptureMode::Relaxed && capture.thread != thread::current().id() => {
                Err(Status::CaptureWrongThread.because("a capture must end on the thread that began it"))
            }
            Some(capture) if capture.invalidated => Err(invalidated()),
            Some(capture) => Ok(self.graphs.add(capture.nodes.into())),
        }
    }

    pub(crate) fn launch_graph(&mut self, graph: Handle, stream: Handle) -> Result<()> {
        self.forbid_in_captured_stream(stream, "launching a graph")?;
        let nodes = self.executable_graphs.get(graph)?.clone();
        self.submit(stream, Work::Graph(nodes))
    }

    pub(crate) fn synchronize(&mut self) -> Result<()> {
        self.forbid(|_, _| true, Status::CaptureUnsupported, "synchronising the context")?;
        self.finish_all()
    }

    pub(crate) fn synchronize_stream(&mut self, stream: Handle) -> Result<()> {
        self.forbid_in_captured_stream(stream, "synchronising the stream")?;
        self.forbid_during_capture("synchronising a stream")?;
        self.finish_all()
    }

    /// Runs all the work that it can, and returns whether the stream has none left.
    pub(crate) fn query_stream(&mut self, stream: Handle) -> Result<bool> {
        self.forbid_in_captured_stream(stream, "querying the stream")?;
        self.forbid_during_capture("querying a stream")?;
        self.advance(self.submitted())
    }

    pub(crate) fn record_event(&mut self, event: Handle, stream: Handle) -> Result<()> {
        let captured = self.capture(stream)?.is_some();
        *self.events.get(event)? = if captured { Event::Captured(stream) } else { Event::After(self.submitted()) };
        Ok(())
    }

    /// Makes the recording a node of the graph that is being captured.
    pub(crate) fn record_external_event(&mut self, event: Handle, stream: Handle) -> Result<()> {
        if self.capture(stream)?.is_none() {
            return Err(Status::IllegalState.because("an external event is recorded only during capture"));
        }
        self.events.get(event)?;
        self.submit(stream, Work::RecordEvent(event))
    }

    pub(crate) fn milliseconds_between(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let mut time = |event| match *self.events.get(event)? {
            Event::At(time) => Ok(time),
            _ => Err(Status::InvalidHandle.because("the simulator times only events that a graph has recorded")),
        };
        Ok(1e3 * time(end)?.duration_since(time(start)?).as_secs_f32())
    }

    pub(crate) fn synchronize_event(&mut self, event: Handle) -> Result<()> {
        match *self.events.get(event)? {
            Event::After(count) => self.forbid_during_capture("waiting for an event").and_then(|()| self.finish(count)),
            Event::At(_) => self.finish_all(),
            Event::Captured(stream) => {
                if let Ok(Some(capture)) = self.capture(stream) {
                    capture.invalidated = true;
                }
                Err(Status::CapturedEvent.because("the host cannot wait for an event that was recorded during capture"))
            }
        }
    }

    /// Checks that `stream` may wait for `event`. Work runs in the order of its submission, so a legal wait has nothing
    /// more to do.
    pub(crate) fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Result<()> {
        match *self.events.get(event)? {
            Event::Captured(recorder) if recorder == stream => Ok(()),
            Event::Captured(_) => Err(Status::NotSupported.because("the simulator does not capture across streams")),
            Event::After(0) => Ok(()),
            Event::After(_) | Event::At(_) => {
                self.forbid_in(stream, Status::CaptureIsolation, "waiting for uncaptured work")
            }
        }
    }

    /// The capture of a stream that is about to be used.
    fn capture(&mut self, stream: Handle) -> Result<Option<&mut Capture>> {
        if stream <= LAST_DEFAULT_STREAM {
            return self
                .forbid(|blocking, _| blocking, Status::CaptureImplicit, "using the default stream")
                .map(|()| None);
        }
        Ok(self.streams.get(stream)?.capture.as_mut())
    }

    pub(crate) fn forbid_in_captured_stream(&mut self, stream: Handle, doing: &str) -> Result<()> {
        self.forbid_in(stream, Status::CaptureUnsupported, doing)
    }

    fn forbid_in(&mut self, stream: Handle, status: Status, doing: &str) -> Result<()> {
        self.capture(stream)?.map_or(Ok(()), |capture| capture.refuse(status, doing))
    }

    /// Refuses a call that is unsafe while any capture that covers this thread lasts.
    pub(crate) fn forbid_during_capture(&mut self, doing: &str) -> Result<()> {
        let covers = |_, capture: &Capture| match capture.mode {
            CaptureMode::Global => true,
            CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
            CaptureMode::Relaxed => false,
        };
        self.forbid(covers, Status::CaptureUnsupported, doing)
    }

    /// Invalidates each capture that `conflicts` accepts, and fails if there is one. `conflicts` is given whether the
    /// capture's stream is blocking, and the capture.
    fn forbid(&mut self, conflicts: impl Fn(bool, &Capture) -> bool, status: Status, doing: &str) -> Result<()> {
        let mut result = Ok(());
        for Stream { blocking, capture } in self.streams.objects.values_mut() {
            if let Some(capture) = capture.as_mut().filter(|capture| conflicts(*blocking, capture)) {
                result = capture.refuse(status, doing);
            }
        }
        result
    }
}

impl Capture {
    fn refuse(&mut self, status: Status, doing: &str) -> Result<()> {
        self.invalidated = true;
        Err(status.because(format!("{doing} is illegal during capture")))
    }
}

fn invalidated() -> Error {
    Status::CaptureInvalidated.because("an earlier illegal call invalidated the capture")
}
