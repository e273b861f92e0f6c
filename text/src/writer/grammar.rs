//! Constrained decoding through llguidance: holds an answer to a JSON schema, or its tool calls to theirs.

use std::sync::Arc;
use std::time::Duration;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use super::{TokenizerBundle, lark};
use crate::Error;
use crate::confine::{self, Limits};
use crate::reply::{Marker, Stage};

/// The logit of a token that the grammar rules out. The sampler takes no infinity, and gives this no weight.
const FORBIDDEN: f32 = f32::MIN;

const LIMITS: Limits = Limits { time: Duration::from_secs(5), memory_mib: 512 };

/// What an answer has to be.
#[derive(Clone, Debug, Default)]
pub struct Constraint {
    /// The schema of the content. Without one, it is any text.
    pub schema: Option<Value>,
    /// The tools that may be called.
    pub tools: Vec<ToolRule>,
    /// Whether the answer must have at least one call, and no content.
    pub must_call: bool,
    pub single_call: bool,
}

/// What the calls of one tool are held to.
#[derive(Clone, Debug)]
pub struct ToolRule {
    pub name: String,
    /// The schema of its arguments.
    pub parameters: Value,
    /// Whether the whole schema must be enforced. Otherwise, the parts that cannot be are ignored.
    pub strict: bool,
}

/// A compiled [`Constraint`], and how far an answer has come in it.
pub struct Grammar(Matcher);

impl Clone for Grammar {
    /// A shallow clone would share its lexer, and so the lexer's limits, with the original.
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Grammar {
    /// Compiles a constraint. Fails if a schema is invalid, cannot be met, is too large, or has a keyword that cannot
    /// be enforced.
    pub fn new(language: &TokenizerBundle, constraint: &Constraint) -> Result<Self, Error> {
        let parsers = language.parsers.get_or_init(|| parsers(language)).as_ref().map_err(failure)?;
        let compile = |constraint: &Constraint| {
            let lark = lark::write(language.tokenizer(), constraint).map_err(failure)?;
            let build = || {
                let mut matcher = Matcher::new(parsers.create_parser(TopLevelGrammar::from_lark(lark.clone())));
                matcher.compute_mask().map(|_| Self(matcher)).map_err(|error| error.to_string())
            };
            // A matcher cannot leave the process that made it, so the confined run only shows that making it is safe.
            confine::run(LIMITS, || build().map(drop)).map_err(failure)?.and_then(|()| build()).map_err(failure)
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

    /// Rules out the tokens that may not come next.
    pub(super) fn mask(&mut self, logits: &mut [f32], stage: Stage, language: &TokenizerBundle) -> Result<(), Error> {
        let id_of = |marker: Marker| language.tokenizer().added_token_id(marker.spelling());
        if stage == Stage::Reasoning {
            // These tokens would end the reasoning with no answer, or with an unchecked one.
            for id in language.end_tokens().iter().copied().chain(id_of(Marker::Dsml)) {
                logits.get_mut(id as usize).into_iter().for_each(|logit| *logit = FORBIDDEN);
            }
            return Ok(());
        }
        let mut allowed = self.0.compute_mask_or_eos().map_err(failure)?;
        let may_end = allowed.is_allowed(language.vocabulary() as u32);
        language.end_tokens().iter().for_each(|&id| allowed.set(id as usize, may_end));
        if let Some(think) =
            id_of(Marker::Think).filter(|&id| stage == Stage::Undecided && (id as usize) < logits.len())
        {
            allowed.allow_token(think);
        }
        (0..).zip(logits).filter(|&(id, _)| !allowed.is_allowed(id)).for_each(|(_, logit)| *logit = FORBIDDEN);
        Ok(())
    }

    /// Takes a token of the answer, and says whether nothing can follow it.
    pub(super) fn accept(&mut self, token: u32) -> Result<bool, Error> {
        self.0.consume_token(token).map_err(failure)?;
        Ok(self.0.is_stopped())
    }
}

/// Builds llguidance's parser factory for the vocabulary. Models have any number of end tokens, so one extra token
/// stands for them all.
fn parsers(language: &TokenizerBundle) -> Result<ParserFactory, String> {
    let (tokenizer, end) = (language.tokenizer(), language.vocabulary() as u32);
    let word = |id: u32| match id == end || tokenizer.is_control(id) || language.end_tokens().contains(&id) {
        true => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat(),
        // The byte 0xFF is in no UTF-8, and here it would start a control token.
        false => Some(tokenizer.bytes(id)).filter(|bytes| !bytes.contains(&0xFF)).unwrap_or_default(),
    };
    let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &(0..=end).map(word).collect::<Vec<_>>());
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut parsers = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
    parsers.quiet().limits_mut().verbose_errors = false;
    Ok(parsers)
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
