//! Builds llguidance's matchers. A worker process tries these calls first, and its caller then makes them in the same
//! way.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

/// Makes the parser factory for a vocabulary. `words` has the bytes of each token, and the last stands for all end
/// tokens.
pub(crate) fn factory(words: &[Vec<u8>]) -> Result<ParserFactory, String> {
    let count = words.len() as u32;
    let trie = TokTrie::from(&TokRxInfo::new(count, count - 1), words);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut parsers = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
    parsers.quiet().limits_mut().verbose_errors = false;
    Ok(parsers)
}

/// Compiles a grammar as far as its first mask, which is where some faults first show.
pub(crate) fn compile(parsers: &ParserFactory, lark: String) -> Result<Matcher, String> {
    let mut matcher = Matcher::new(parsers.create_parser(TopLevelGrammar::from_lark(lark)));
    matcher.compute_mask().map_err(|error| error.to_string())?;
    Ok(matcher)
}
