//! Writes a line to the log for each request. A line has no text of a prompt or a reply, no key and no query string.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::extract::Request;
use axum::response::Response;
use tracing::Level;
use tracing::field::display;

use crate::error::Reason;
use crate::transcript::{Transcript, Usage};

/// The status that proxies log for a client that has left before its response began.
const CLIENT_LEFT: u16 = 499;
/// The longest path or reason in a line. A client chooses their lengths, and thousands of lines may wait to be written.
const MAX_TEXT_BYTES: usize = 400;

/// A request's line. It is written when the last clone is dropped, which for a stream is after the response's head.
#[derive(Clone)]
pub(crate) struct LogLine(Arc<Mutex<Figures>>);

/// The contents of a line, which are filled in as its request proceeds.
struct Figures {
    method: String,
    path: String,
    /// Whether programs ask for this path all the time, so that only a failure is worth a line.
    is_routine: bool,
    arrival: Instant,
    status: u16,
    reason: Option<Reason>,
    usage: Option<Usage>,
    first_token: Option<Instant>,
}

impl LogLine {
    pub(crate) fn new(request: &Request, is_routine: bool) -> Self {
        Self(Arc::new(Mutex::new(Figures {
            method: clipped(request.method().as_str()),
            path: clipped(request.uri().path()),
            is_routine,
            arrival: Instant::now(),
            status: CLIENT_LEFT,
            reason: None,
            usage: None,
            first_token: None,
        })))
    }

    pub(crate) fn note_response(&self, response: &Response) {
        self.figures().status = response.status().as_u16();
        response.extensions().get().cloned().into_iter().for_each(|reason| self.note_failure(reason));
    }

    pub(crate) fn note_failure(&self, reason: Reason) {
        self.figures().reason = Some(Reason(clipped(&reason.0)));
    }

    /// Records the token counts and times of a response that has ended, whole or not.
    pub(crate) fn note_end(&self, transcript: &Transcript) {
        let mut figures = self.figures();
        (figures.usage, figures.first_token) = (Some(transcript.usage()), transcript.first_token);
        if !transcript.is_whole() {
            figures.reason.get_or_insert_with(|| Reason("the client has left".into()));
        }
    }

    fn figures(&self) -> MutexGuard<'_, Figures> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Figures {
    fn drop(&mut self) {
        let (end, usage) = (Instant::now(), self.usage);
        // The first token comes from prefill, so the rate counts only the others.
        let rate = usage.zip(self.first_token).filter(|(usage, _)| usage.completion > 1).map(|(usage, first)| {
            display(format!("{:.1}", (usage.completion - 1) as f64 / (end - first).as_secs_f64()))
        });
        let milliseconds = |time: Instant| (time - self.arrival).as_millis();
        macro_rules! write_at {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    method = %self.method,
                    path = self.path,
                    status = self.status,
                    prompt_tokens = usage.map(|usage| usage.prompt),
                    cached_tokens = usage.map(|usage| usage.cached),
                    generated_tokens = usage.map(|usage| usage.completion),
                    first_token_ms = self.first_token.map(milliseconds),
                    tokens_per_s = rate,
                    total_ms = milliseconds(end),
                    reason = self.reason.as_ref().map(|reason| &*reason.0),
                )
            };
        }
        match (&self.reason, self.is_routine) {
            (Some(_), _) => write_at!(Level::WARN),
            (None, false) => write_at!(Level::INFO),
            (None, true) => write_at!(Level::DEBUG),
        }
    }
}

fn clipped(text: &str) -> String {
    let (start, rest) = text.split_at(text.floor_char_boundary(MAX_TEXT_BYTES));
    if rest.is_empty() { start.into() } else { format!("{start}...") }
}
