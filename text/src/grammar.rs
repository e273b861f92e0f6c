//! Constrained decoding through llguidance: holds an answer to a JSON schema, or its tool calls to theirs.

mod lark;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use llguidance::toktrie::{SimpleVob, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use crate::confine::{self, Job};
use crate::markup::Marker;
use crate::reply::Phase;
use crate::{Error, Tokenizer, ToolRule, matcher};

/// The form that an answer must have: JSON that follows a schema, tool calls, or either.
#[derive(Clone, Debug, Default)]
pub struct Constraint {
    /// The schema of the content. Without one, it is any text.
    pub schema: Option<Value>,
    /// Whether the parts of `schema` that cannot be enforced are ignored.
    pub lenient_schema: bool,
    /// The tools that may be called.
    pub tools: Vec<ToolRule>,
    /// Whether the answer must have at least one call, and no content.
    pub must_call: bool,
    /// Whether the answer may have at most one call.
    pub single_call: bool,
}

/// A compiler of constraints for one vocabulary. It is slow to make, so requests should share one.
pub struct GrammarCompiler {
    parsers: ParserFactory,
    /// The bytes of each token.
    words: Vec<Vec<u8>>,
    /// A number for this vocabulary, which shows whether a worker has been sent `words` already.
    id: u64,
    tokens: Arc<ControlIds>,
}

/// The size of a vocabulary, and the ids that a mask treats specially.
struct ControlIds {
    /// How many tokens there are. It is also the id of one more, which stands for all end tokens within llguidance.
    vocabulary: usize,
    ends: Vec<u32>,
    think: Option<u32>,
    /// The control tokens that can begin a tool call.
    call_openers: Vec<u32>,
}

/// A compiled [`Constraint`], and how far an answer has come in it.
pub struct Grammar {
    matcher: Matcher,
    tokens: Arc<ControlIds>,
}

impl Clone for Grammar {
    /// A shallow clone would share its lexer, and so the lexer's limits, with the original.
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), tokens: Arc::clone(&self.tokens) }
    }
}

impl GrammarCompiler {
    /// Prepares for a model with `vocabulary` logits, of which `end_tokens` end a reply.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, end_tokens: &[u32]) -> Result<Self, Error> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let end = vocabulary as u32;
        let word = |id: u32| match id == end || tokenizer.is_control(id) || end_tokens.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat(),
            // The byte 0xFF is in no UTF-8, and here it would start a control token.
            false => Some(tokenizer.bytes(id)).filter(|bytes| !bytes.contains(&0xFF)).unwrap_or_default(),
        };
        let words: Vec<_> = (0..=end).map(word).collect();
        let (parsers, id) = (matcher::factory(&words).map_err(failure)?, IDS.fetch_add(1, Ordering::Relaxed));
        let id_of = |marker: Marker| tokenizer.added_token_id(marker.spelling()).filter(|&id| id < end);
        let think = id_of(Marker::Think);
        let call_openers =
            [Marker::Dsml, Marker::CallsBegin, Marker::CallBegin].into_iter().filter_map(id_of).collect();
        let ends = end_tokens.iter().copied().filter(|&id| id < end).collect();
        Ok(Self { parsers, words, id, tokens: Arc::new(ControlIds { vocabulary, ends, think, call_openers }) })
    }

    /// Compiles a constraint. Fails if a schema is invalid, cannot be met, is too large, or has a keyword that cannot
    /// be enforced.
    pub fn compile(&self, tokenizer: &Tokenizer, constraint: &Constraint) -> Result<Grammar, Error> {
        let compile = |constraint: &Constraint| -> Result<Grammar, Error> {
            let lark = lark::write(tokenizer, constraint).map_err(failure)?;
            self.try_in_worker(&lark)?;
            let matcher = matcher::compile(&self.parsers, lark).map_err(failure)?;
            Ok(Grammar { matcher, tokens: Arc::clone(&self.tokens) })
        };
        compile(constraint).or_else(|error| {
            if constraint.tools.iter().all(|tool| tool.strict) {
                return Err(error);
            }
            let mut loose = constraint.clone();
            loose.tools.iter_mut().filter(|tool| !tool.strict).for_each(|tool| tool.parameters = Value::Null);
            compile(&loose)
        })
    }

    /// Compiles a grammar in a worker process. A matcher cannot leave the process that made it, so this only shows that
    /// making it here is safe.
    fn try_in_worker(&self, lark: &str) -> Result<(), Error> {
        let tried = confine::with_worker(|worker| {
            if worker.vocabulary != Some(self.id) {
                if let Err(problem) = worker.run::<Result<(), String>>(&Job::Vocabulary(self.words.clone()))? {
                    return Ok(Err(problem));
                }
                worker.vocabulary = Some(self.id);
            }
            worker.run::<Result<(), String>>(&Job::Schema(lark.into()))
        });
        tried.map_err(failure)?.map_err(failure)
    }
}

impl Grammar {
    /// The bit mask of the tokens that may come next in this `phase` of a reply. Token 0 is the lowest bit of the first
    /// word.
    pub fn mask(&mut self, phase: Phase) -> Result<Vec<u32>, Error> {
        let ControlIds { vocabulary, ends, think, call_openers } = &*self.tokens;
        let mut allowed = SimpleVob::alloc_ones(vocabulary + 1);
        if phase == Phase::Reasoning {
            // These tokens would end the reasoning with no answer, or with an unchecked one.
            ends.iter().chain(call_openers).for_each(|&id| allowed.disallow_token(id));
        } else {
            allowed = self.matcher.compute_mask_or_eos().map_err(failure)?;
            let may_end = allowed.is_allowed(*vocabulary as u32);
            ends.iter().for_each(|&id| allowed.set(id as usize, may_end));
            think.iter().filter(|_| phase == Phase::Undecided).for_each(|&id| allowed.allow_token(id));
        }
        Ok(allowed.as_slice()[..vocabulary.div_ceil(32)].to_vec())
    }

    /// Takes a token of the answer, and says whether nothing can follow it.
    pub fn accept(&mut self, token: u32) -> Result<bool, Error> {
        self.matcher.consume_token(token).map_err(failure)?;
        Ok(self.matcher.is_stopped())
    }
}

/// Makes an error from the start of llguidance's message. The rest quotes the grammar or names the library's options,
/// which are ours and not the user's.
fn failure(problem: impl ToString) -> Error {
    let problem = problem.to_string();
    let first_line =
        problem.lines().flat_map(|line| line.split(". Enable")).next().unwrap_or_default().trim_end_matches(':');
    let unplaced = first_line.strip_prefix("at ").and_then(|placed| placed.split_once("): "));
    Error::Grammar { problem: unplaced.map_or(first_line, |(_, rest)| rest).to_owned() }
}
