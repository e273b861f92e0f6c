//! A response so far, in no protocol's form.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use dsc_engine::{Event, FinishReason, Logprobs, Update};
use dsc_text::{Delta, Tokenizer};

use crate::ask::Ask;
use crate::error::{ApiError, Result};
use crate::job::Report;
use crate::prepare::{Prepared, Served};

pub(crate) struct Transcript {
    /// Random, and with no prefix.
    pub(crate) id: String,
    pub(crate) created: u64,
    pub(crate) model: String,
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// The most tokens that a prompt and its reply can have together.
    pub(crate) context: usize,
    /// When the first token of any choice came.
    pub(crate) first_token: Option<Instant>,
    pub(crate) choices: Vec<Choice>,
    /// How many neighbouring choices have the same prompt, which counts once.
    pub(crate) choices_per_prompt: usize,
}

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

/// A stretch of one kind.
pub(crate) struct Part {
    pub(crate) kind: Kind,
    /// For a call, its arguments.
    pub(crate) text: String,
}

#[derive(PartialEq)]
pub(crate) enum Kind {
    Reasoning,
    Content,
    Call { id: String, name: String },
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) prompt: usize,
    pub(crate) cached: usize,
    pub(crate) completion: usize,
    pub(crate) reasoning: usize,
}

/// What has just happened to a choice. The part in question is its last.
#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    /// The prompt has been admitted.
    Started,
    /// The prompt has been computed, and the first token drawn.
    FirstToken,
    Opened,
    /// With the scores of the tokens since the last change that had any.
    Added(&'a str, &'a [Scored]),
    Closed,
    Ended(&'a [Scored]),
}

impl Transcript {
    pub(crate) fn new(served: &Served, ask: &Ask, replies: &[Prepared]) -> Self {
        let choice = |Prepared { prompt, .. }: &Prepared| Choice {
            prompt: Arc::clone(prompt),
            usage: Usage { prompt: prompt.len(), ..Usage::default() },
            ..Choice::default()
        };
        Self {
            id: random_id(),
            created: now(),
            model: ask.model.as_ref().unwrap_or(&served.model.name).clone(),
            tokenizer: Arc::clone(&served.tokenizer),
            context: served.model.input.max_context(),
            first_token: None,
            choices: replies.iter().map(choice).collect(),
            choices_per_prompt: ask.choices,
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

    /// Takes in what a job has sent, or `None` if all have gone, and calls `observe` after each change.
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
