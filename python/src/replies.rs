//! The class `Replies`, through which Python waits for a batch of requests and reads their results.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use dsc::{Completion, Event, FinishReason, Logprobs, Message};
use pyo3::prelude::*;

use crate::calls::{SIGNAL_INTERVAL, failure, poll};

#[pyclass(frozen, module = "dsc._native")]
pub(crate) struct Replies {
    replies: Mutex<dsc::Replies>,
    prompts: Vec<Vec<u32>>,
}

/// What one token has added to a reply: the reply's index, the token, more reasoning, and more content.
type Addition = (usize, Option<u32>, String, String);

/// The fields of the package's `Reply`, which become a `dict`.
#[derive(IntoPyObject)]
struct Fields {
    content: String,
    reasoning: String,
    /// The name and the arguments of each call.
    tool_calls: Vec<(String, String)>,
    token_ids: Vec<u32>,
    text: String,
    prompt_ids: Vec<u32>,
    finish_reason: Option<&'static str>,
    stop_string: Option<String>,
    seed: Option<u64>,
    cached_tokens: usize,
    logprobs: Vec<f32>,
    top_logprobs: Vec<Vec<(u32, f32)>>,
}

#[pymethods]
impl Replies {
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.read_until(py, |_, _| None::<()>).map(drop)
    }

    fn next_addition(&self, py: Python<'_>) -> PyResult<Option<Addition>> {
        self.read_until(py, |index, event| {
            let Event::Updated(update) = event else { return None };
            let mut added = Message::default();
            added.extend(&update.deltas);
            Some((index, update.token, added.reasoning, added.content))
        })
    }

    fn results(&self, py: Python<'_>) -> Vec<Fields> {
        py.detach(|| self.lock().completions().iter().cloned().zip(&self.prompts).map(Fields::from).collect())
    }

    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.lock().cancel());
    }
}

impl Replies {
    pub(crate) fn new(replies: dsc::Replies, prompts: Vec<Vec<u32>>) -> Self {
        Self { replies: Mutex::new(replies), prompts }
    }

    /// Reads events until `pick` makes something of one, or until the replies have ended.
    fn read_until<T: Send>(
        &self,
        py: Python<'_>,
        pick: impl Fn(usize, Event) -> Option<T> + Sync,
    ) -> PyResult<Option<T>> {
        poll(py, || {
            let (mut replies, deadline) = (self.lock(), Instant::now() + SIGNAL_INTERVAL);
            while let Some(left) = deadline.checked_duration_since(Instant::now()) {
                let picked = replies.next_event(left).map_err(failure)?.and_then(|(index, event)| pick(index, event));
                if picked.is_some() || replies.have_ended() {
                    return Ok(Some(picked));
                }
            }
            Ok(None)
        })
    }

    /// The caller must have released the GIL, as another thread may hold this lock while it waits.
    fn lock(&self) -> MutexGuard<'_, dsc::Replies> {
        self.replies.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl From<(Completion, &Vec<u32>)> for Fields {
    fn from((completion, prompt): (Completion, &Vec<u32>)) -> Self {
        let Completion { token_ids, text, message, cached_tokens, seed, finish_reason, stop_string, .. } = completion;
        // A request scores either its prompt or its reply, so one pair of lists serves both.
        let scored = [completion.prompt_logprobs, completion.logprobs].concat();
        let top = |scores: &Logprobs| scores.top.iter().map(|token| (token.id, token.logprob)).collect();
        Self {
            content: message.content,
            reasoning: message.reasoning,
            tool_calls: message.tool_calls.into_iter().map(|call| (call.name, call.arguments)).collect(),
            token_ids,
            text,
            prompt_ids: prompt.clone(),
            finish_reason: finish_reason.map(|reason| if reason == FinishReason::Length { "length" } else { "stop" }),
            stop_string,
            seed,
            cached_tokens,
            logprobs: scored.iter().map(|scores| scores.chosen.logprob).collect(),
            top_logprobs: scored.iter().map(top).collect(),
        }
    }
}
