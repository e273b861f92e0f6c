//! Sends a response, whole or streamed, and keeps its connection alive meanwhile.
//!
//! When a client goes away, the receiver of its jobs' events is dropped, and that is how the jobs find out.

use std::fmt::{Display, Write};
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use tokio::sync::mpsc::{self, Sender, UnboundedReceiver};
use tokio::time::{self, Instant};
use tokio_stream::wrappers::ReceiverStream;

use crate::error::{ApiError, Result, Vendor, json_response};
use crate::job::Report;
use crate::log::LogLine;
use crate::transcript::{Change, Transcript};

/// How many keep-alive intervals a response that is not streamed stays silent. Then it commits to status 200, so that
/// it can send keep-alives.
const SILENT_INTERVALS: u32 = 6;

/// The writer of one API's response.
pub(crate) trait Protocol: Send + Sync {
    fn vendor(&self) -> Vendor {
        Vendor::OpenAi
    }

    /// The body of a response that is not streamed.
    fn whole(&self, transcript: &Transcript) -> Value;

    /// Writes what a stream says about a change to the choice with this `index`.
    fn stream(&mut self, transcript: &Transcript, index: usize, change: Change, frames: &mut Frames);

    /// Writes the event that ends a stream with an error.
    fn fail(&mut self, _: &Transcript, error: &ApiError, frames: &mut Frames) {
        frames.data(error.json(self.vendor()));
    }

    fn keep_alive(&mut self, _: &Transcript, frames: &mut Frames) {
        frames.0 += ": keep-alive\n\n";
    }
}

/// A buffer of server-sent events.
#[derive(Default)]
pub(crate) struct Frames(String);

impl Frames {
    pub(crate) fn data(&mut self, data: impl Display) {
        write!(self.0, "data: {data}\n\n").expect("a string takes any text");
    }

    /// Adds an event that is named after its `type`.
    pub(crate) fn typed(&mut self, event: &Value) {
        self.0 += &format!("event: {}\n", event["type"].as_str().expect("an event has a type"));
        self.data(event);
    }
}

/// The task that collects the events of a request's jobs, and writes its response.
pub(crate) struct Responder {
    pub(crate) protocol: Box<dyn Protocol>,
    pub(crate) transcript: Transcript,
    pub(crate) events: UnboundedReceiver<Report>,
    pub(crate) keep_alive: Duration,
    pub(crate) log: LogLine,
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.log.note_end(&self.transcript);
    }
}

/// The channel to a response's body. Sending an error breaks the connection off.
type Outlet = Sender<io::Result<String>>;

impl Responder {
    pub(crate) fn streamed(self) -> Response {
        // The last header asks a reverse proxy not to hold events back.
        let headers =
            [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
        (headers, body(|outlet| self.stream(outlet))).into_response()
    }

    pub(crate) async fn whole(mut self) -> Result<Response> {
        match time::timeout(self.keep_alive * SILENT_INTERVALS, self.collect()).await {
            Ok(whole) => Ok(json_response(&whole?)),
            Err(_) => {
                Ok(([(header::CONTENT_TYPE, "application/json")], body(|outlet| self.pad(outlet))).into_response())
            }
        }
    }

    /// Waits for the whole response. It is cancel-safe, so it may be dropped and called again.
    async fn collect(&mut self) -> Result<Value> {
        while !self.transcript.is_whole() {
            self.transcript.record(self.events.recv().await, |_, _, _| {})?;
        }
        Ok(self.protocol.whole(&self.transcript))
    }

    /// Sends line feeds as keep-alives until the response is whole, since JSON may start with any white space.
    async fn pad(mut self, outlet: Outlet) -> Option<()> {
        loop {
            outlet.send(Ok("\n".into())).await.ok()?;
            match time::timeout(self.keep_alive, self.collect()).await {
                Err(_) => {}
                Ok(Ok(whole)) => return outlet.send(Ok(whole.to_string())).await.ok(),
                // The status has said success, so the client must not get to the end of the body.
                Ok(Err(error)) => {
                    self.log.note_failure(error.reason());
                    outlet.send(Ok(error.json(self.protocol.vendor()).to_string())).await.ok()?;
                    return outlet.send(Err(io::Error::other(error.message))).await.ok();
                }
            }
        }
    }

    async fn stream(mut self, outlet: Outlet) -> Option<()> {
        let Self { ref mut protocol, ref mut transcript, ref mut events, ref log, keep_alive } = self;
        let mut deadline = Instant::now() + keep_alive;
        while !transcript.is_whole() {
            let mut frames = Frames::default();
            match time::timeout_at(deadline, events.recv()).await {
                Err(_) => protocol.keep_alive(transcript, &mut frames),
                Ok(event) => {
                    let write = |transcript: &Transcript, index, change: Change| {
                        protocol.stream(transcript, index, change, &mut frames);
                    };
                    if let Err(error) = transcript.record(event, write) {
                        protocol.fail(transcript, &error, &mut frames);
                        log.note_failure(error.reason());
                        events.close();
                        return outlet.send(Ok(frames.0)).await.ok();
                    }
                }
            }
            // A token may add no text yet, and the stream must not fall silent for that.
            if frames.0.is_empty() && Instant::now() >= deadline {
                protocol.keep_alive(transcript, &mut frames);
            }
            if !frames.0.is_empty() {
                outlet.send(Ok(frames.0)).await.ok()?;
                deadline = Instant::now() + keep_alive;
            }
        }
        Some(())
    }
}

/// A body that `write` fills, for as long as the client is there.
fn body<F: Future<Output = Option<()>> + Send + 'static>(write: impl FnOnce(Outlet) -> F) -> Body {
    let (outlet, pieces) = mpsc::channel(16);
    let writing = write(outlet.clone());
    tokio::spawn(async move {
        tokio::select! {
            _ = writing => {}
            () = outlet.closed() => {}
        }
    });
    Body::from_stream(ReceiverStream::new(pieces))
}
