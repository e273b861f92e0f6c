//! The output processor, which turns rows of logits into the tokens and text of one reply.

mod grammar;
mod language;
mod lark;
mod scores;

pub use self::grammar::{Constraint, Grammar, ToolRule};
pub use self::language::TokenizerBundle;
use self::scores::Adjuster;
pub use self::scores::{Penalties, Scored, TokenScore};
use crate::reply::{Stage, StopFilter};
use crate::{Delta, Error, Piece, ReplyStream, Sampler, SamplingSettings};

/// The parameters of one reply: its sampling, its limits and how its text is parsed.
#[derive(Clone)]
pub struct ReplyParams {
    pub sampling: SamplingSettings,
    pub seed: u64,
    pub penalties: Penalties,
    /// The most tokens to generate, which is at least 1.
    pub max_tokens: usize,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// Asks for each token's log-probability, and for those of this many of the likeliest.
    pub logprobs: Option<usize>,
    pub form: Form,
    /// A grammar that constrains the answer, once any reasoning has ended.
    pub grammar: Option<Grammar>,
}

/// How a reply's text is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// All of the text is content, markup included.
    Text,
    /// The text is parsed as reasoning, content and up to this many tool calls. Stop strings count only in the content.
    Message { max_calls: usize },
}

/// What one row of logits has added to a reply.
#[derive(Debug, Default)]
pub struct Progress {
    pub deltas: Vec<Delta>,
    /// The token's log-probabilities. They are absent if they were not asked for, and for an end token.
    pub scored: Option<Scored>,
    pub ending: Option<FinishReason>,
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The reply reached an end token, or a point at which nothing more is allowed.
    Complete,
    /// The reply ended before this stop string.
    Stop(String),
    /// The reply reached `max_tokens`.
    Length,
}

/// Samples a reply's tokens, and parses them into reasoning, content and tool calls.
pub struct OutputProcessor<'a> {
    language: &'a TokenizerBundle,
    params: ReplyParams,
    sampler: Sampler,
    adjuster: Adjuster,
    /// Turns tokens into text. It is absent once the reply has ended.
    stream: Option<ReplyStream<'a>>,
    stops: StopFilter,
    /// A copy of the logits, if they have to be changed.
    adjusted: Vec<f32>,
    tokens: usize,
    reasoning_tokens: usize,
    calls: usize,
}

impl<'a> OutputProcessor<'a> {
    /// Starts the reply to `prompt`. Fails on a sampling setting that is out of range, or an empty stop string.
    pub fn new(language: &'a TokenizerBundle, prompt: &[u32], params: ReplyParams) -> Result<Self, Error> {
        let reads_calls = matches!(params.form, Form::Message { max_calls: 1.. });
        Ok(Self {
            language,
            sampler: Sampler::new(params.sampling, params.seed, language.vocabulary())?,
            adjuster: Adjuster::new(params.penalties.clone(), prompt),
            stream: Some(ReplyStream::reading_calls(language.tokenizer(), prompt, &[], reads_calls)?),
            stops: StopFilter::new(&params.stop)?,
            params,
            adjusted: Vec::new(),
            tokens: 0,
            reasoning_tokens: 0,
            calls: 0,
        })
    }

    /// How many tokens have been generated, not counting an end token.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// How many of [`Self::tokens`] were reasoning.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// Samples the next token, and returns it with what it adds to the reply.
    ///
    /// # Panics
    /// If the reply has ended.
    pub fn advance(&mut self, logits: &[f32]) -> Result<(u32, Progress), Error> {
        let before = self.stream().stage();
        let token = self.choose(logits, before)?;
        let mut progress = Progress::default();
        // A grammar leaves nothing to write after an end token.
        let heeds_end = !self.params.ignore_eos || self.params.grammar.is_some();
        if heeds_end && self.language.end_tokens().contains(&token) {
            self.finish(FinishReason::Complete, &mut progress)?;
            return Ok((token, progress));
        }
        let piece = self.stream().push(token)?;
        let is_reasoning =
            self.params.form != Form::Text && [before, self.stream().stage()].contains(&Stage::Reasoning);
        self.tokens += 1;
        self.reasoning_tokens += usize::from(is_reasoning);
        self.adjuster.count(token);
        progress.scored = self.params.logprobs.map(|top| Scored::new(logits, token, top, is_reasoning));
        self.read(piece, &mut progress);
        let is_complete = match &mut self.params.grammar {
            Some(grammar) if !is_reasoning => grammar.accept(token)?,
            _ => false,
        };
        if progress.ending.is_some() {
            self.stream = None;
        } else if is_complete || self.tokens >= self.params.max_tokens {
            self.finish(if is_complete { FinishReason::Complete } else { FinishReason::Length }, &mut progress)?;
        }
        Ok((token, progress))
    }

    fn stream(&mut self) -> &mut ReplyStream<'a> {
        self.stream.as_mut().expect("the reply has not ended")
    }

    fn choose(&mut self, logits: &[f32], stage: Stage) -> Result<u32, Error> {
        if self.adjuster.is_neutral() && self.params.grammar.is_none() {
            return self.sampler.sample(logits);
        }
        logits.clone_into(&mut self.adjusted);
        self.adjuster.apply(&mut self.adjusted);
        if let Some(grammar) = &mut self.params.grammar {
            let is_answer = self.params.form == Form::Text || stage == Stage::Undecided && self.tokens > 0;
            let stage = if is_answer { Stage::Answer } else { stage };
            grammar.mask(&mut self.adjusted, stage, self.language)?;
        }
        self.sampler.sample(&self.adjusted)
    }

    /// Passes on the deltas of `piece`, up to a stop string or a call too many.
    fn read(&mut self, piece: Piece, progress: &mut Progress) {
        let (deltas, max_calls) = match self.params.form {
            Form::Text => (vec![Delta::Content(piece.text)], 0),
            Form::Message { max_calls } => (piece.deltas, max_calls),
        };
        for delta in deltas {
            match delta {
                Delta::Content(text) => {
                    progress.add_content(self.stops.push(&text).text);
                    progress.ending = self.stops.matched().map(|stop| FinishReason::Stop(stop.into()));
                }
                Delta::ToolCall(_) if self.calls == max_calls => progress.ending = Some(FinishReason::Complete),
                Delta::ToolCall(_) => {
                    self.calls += 1;
                    progress.add_content(self.stops.release());
                    progress.deltas.push(delta);
                }
                Delta::Reasoning(_) | Delta::Arguments(_) => progress.deltas.push(delta),
            }
            if progress.ending.is_some() {
                return;
            }
        }
    }

    /// Gives out what was held back, in which a stop string may yet be completed.
    fn finish(&mut self, ending: FinishReason, progress: &mut Progress) -> Result<(), Error> {
        let rest = self.stream.take().expect("a reply ends once").finish()?;
        self.read(rest, progress);
        progress.add_content(self.stops.release());
        progress.ending.get_or_insert(ending);
        Ok(())
    }
}

impl Progress {
    fn add_content(&mut self, text: String) {
        if !text.is_empty() {
            self.deltas.push(Delta::Content(text));
        }
    }
}
