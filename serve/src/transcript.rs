//! Collects the engine's events into a response that has no protocol's form yet. Each protocol writes its own from
//! that.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use dsc_engine::{Event, FinishReason, Logprobs, Update};
use dsc_text::{Delta, Tokenizer};

use crate::error::{ApiError, Result};
use crate::job::Report;
use crate::prepare::{Prepared, ServedModel};
use crate::request::ApiRequest;

/// All that has been generated for one request so far.
pub(crate) struct Transcript {
    /// A random id, to which each protocol adds its own prefix.
    pub(crate) id: String,
    pub(crate) created: u64,
    pub(crate) model: String,
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// The most tokens that a prompt and its reply can have together.
    pub(crate) context: usize,
    /// The time at which the first token of any choice came.
    pub(crate) first_token: Option<Instant>,
    pub(crate) choices: Vec<Choice>,
    /// How many neighbouring choices have the same prompt, which counts once.
    pub(crate) choices_per_prompt: usize,
}

/// One of a request's replies.
#[derive(Default)]
pub(crate) struct Choice {
    pub(crate) prompt: Arc<[u32]>,
    /// The scores of the prompt's tokens but the first, if they were asked for.
    pub(crate) prompt_scores: Vec<Logprobs>,
    pub(crate) parts: Vec<Part>,
    pub(crate) scored: Vec<Scored>,
    /// The scores of the end token, if that has ended the reply and they were asked for.
    pub(crate) end_logprobs: Option<Logprobs>,
    pub(crate) finish_reason: Option<FinishReason>,
    pub(crate) stop_string: Option<String>,
    pub(crate) usage: Usage,
    /// How many of `scored` have gone out with a [`Change`].
    reported: usize,
}

/// The log-probabilities at one token.
pub(crate) struct Scored {
    pub(crate) logprobs: Logprobs,
    pub(crate) is_reasoning: bool,
}

/// A run of a reply that is all reasoning, all content, or one tool call.
pub(crate) struct Part {
    pub(crate) kind: Kind,
    /// The text, which for a call is its arguments.
    pub(crate) text: String,
}

#[derive(PartialEq)]
pub(crate) enum Kind {
    Reasoning,
    Content,
    Call { id: String, name: String },
}

/// The token counts of a reply, or of all replies to a request.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) prompt: usize,
    pub(crate) cached: usize,
    pub(crate) completion: usize,
    pub(crate) reasoning: usize,
}

/// Something that has just happened to a choice. A change to a part is always to the last one.
#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    /// The prompt has been admitted.
    Started,
    /// The prompt has been computed, and the first token drawn.
    FirstToken,
    /// A part has begun.
    Opened,
    /// The part has grown by this text. The scores are those of the tokens since the last change that had any.
    Added(&'a str, &'a [Scored]),
    /// The part is complete.
    Closed,
    /// The reply has ended, with the scores that no change has had yet.
    Ended(&'a [Scored]),
}

impl Transcript {
    pub(crate) fn new(served: &ServedModel, api_request: &ApiRequest, replies: &[Prepared]) -> Self {
        let choice = |Prepared { prompt, .. }: &Prepared| Choice {
            prompt: Arc::clone(prompt),
            usage: Usage { prompt: prompt.len(), ..Usage::default() },
            ..Choice::default()
        };
        Self {
            id: random_id(),
            created: now(),
            model: api_request.model.as_ref().unwrap_or(&served.model.name).clone(),
            tokenizer: Arc::clone(&served.tokenizer),
            context: served.model.input.max_context(),
            first_token: None,
            choices: replies.iter().map(choice).collect(),
            choices_per_prompt: api_request.choices,
        }
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.choices.iter().all(|choice| choice.finish_reason.is_some())
    }

    pub(crate) fn usage(&self) -> Usage {
        let sum = |step, count: fn(&Usage) -> usize| self.choices.iter().step_by(step).map(|it| count(&it.usage)).sum();
        Usage {
            prompt: sum(self.choices_per_prompt, |usage| usage.prompt),
            cached: sum(self.choices_per_prompt, |usage| usage.cached),
            completion: sum(1, |usage| usage.completion),
            reasoning: sum(1, |usage| usage.reasoning),
        }
    }

    /// Adds an event from a job, and calls `observe` after each change. `None` means that all jobs have gone.
    pub(crate) fn record(
        &mut self,
        event: Option<Report>,
        mut observe: impl FnMut(&Self, usize, Change),
    ) -> Result<()> {
        let (index, event) = event.ok_or_else(|| ApiError::internal("the model is no longer running"))?;
        let choice = &mut self.choices[index];
        let Update { token, logprobs, end_logprobs, is_reasoning, deltas, finish_reason, stop_string, .. } =
            match event? {
                Event::Started { cached_tokens, .. } => {
                    choice.usage.cached = cached_tokens;
                    observe(self, index, Change::Started);
                    return Ok(());
                }
                Event::Scored(logprobs) => {
                    choice.prompt_scores.push(logprobs);
                    return Ok(());
                }
                Event::Updated(update) => update,
                _ => return Ok(()),
            };
        let is_first = choice.usage.completion == 0;
        choice.usage.completion += usize::from(token.is_some());
        choice.usage.reasoning += usize::from(is_reasoning);
        choice.scored.extend(logprobs.map(|logprobs| Scored { logprobs, is_reasoning }));
        choice.end_logprobs = end_logprobs;
        if is_first {
            self.first_token.get_or_insert_with(Instant::now);
            observe(self, index, Change::FirstToken);
        }
        for delta in deltas {
            let (kind, text) = match delta {
                Delta::Reasoning(text) => (Some(Kind::Reasoning), text),
                Delta::Content(text) => (Some(Kind::Content), text),
                Delta::ToolCall(name) => {
                    (Some(Kind::Call { id: format!("call_{}", random_id()), name }), String::new())
                }
                Delta::Arguments(text) => (None, text),
                _ => continue,
            };
            let open = self.choices[index].parts.last().map(|part| &part.kind);
            if let Some(kind) = kind.filter(|kind| Some(kind) != open) {
                if open.is_some() {
                    observe(self, index, Change::Closed);
                }
                self.choices[index].parts.push(Part { kind, text: String::new() });
                observe(self, index, Change::Opened);
            }
            if let Some(part) = self.choices[index].parts.last_mut().filter(|_| !text.is_empty()) {
                part.text += &text;
                let first = self.choices[index].take_unreported();
                observe(self, index, Change::Added(&text, &self.choices[index].scored[first..]));
            }
        }
        if finish_reason.is_some() {
            let choice = &mut self.choices[index];
            (choice.finish_reason, choice.stop_string) = (finish_reason, stop_string);
            if !self.choices[index].parts.is_empty() {
                observe(self, index, Change::Closed);
            }
            let first = self.choices[index].take_unreported();
            observe(self, index, Change::Ended(&self.choices[index].scored[first..]));
        }
        Ok(())
    }
}

impl Choice {
    /// The last part and its number, for a change that is about one.
    pub(crate) fn open_part(&self) -> (usize, &Part) {
        self.parts.iter().enumerate().next_back().expect("a part has been opened")
    }

    /// All the text of this kind.
    pub(crate) fn text(&self, kind: &Kind) -> String {
        self.parts.iter().filter(|part| part.kind == *kind).map(|part| part.text.as_str()).collect()
    }

    pub(crate) fn calls(&self) -> usize {
        self.parts.iter().filter(|part| matches!(part.kind, Kind::Call { .. })).count()
    }

    fn take_unreported(&mut self) -> usize {
        std::mem::replace(&mut self.reported, self.scored.len())
    }
}

fn random_id() -> String {
    format!("{:024x}", rand::random::<u128>() >> 32)
}

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
