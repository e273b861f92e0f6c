//! The calls into llguidance that a worker tries first, and that its caller then makes in the same way.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

/// `words` has the bytes of each token. The last stands for all end tokens.
pub(crate) fn factory(words: &[Vec<u8>]) -> Result<ParserFactory, String> {
    let count = words.len() as u32;
    let trie = TokTrie::from(&TokRxInfo::new(count, count - 1), words);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut parsers = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
    parsers.quiet().limits_mut().verbose_errors = false;
    Ok(parsers)
}

/// Compiles a grammar as far as its first mask, which is where some faults first show.
pub(crate) fn matcher(parsers: &ParserFactory, lark: String) -> Result<Matcher, String> {
    let mut matcher = Matcher::new(parsers.create_parser(TopLevelGrammar::from_lark(lark)));
    matcher.compute_mask().map_err(|error| error.to_string())?;
    Ok(matcher)
}
