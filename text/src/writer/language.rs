//! The tokenizer bundle: all that the replies of one model have in common.

use std::sync::OnceLock;

use llguidance::ParserFactory;

use crate::{Error, GenerationConfig, SamplingOptions, SamplingSettings, Tokenizer};

/// A tokenizer, and what its model adds: the width of a row of logits, end tokens and sampling defaults.
pub struct TokenizerBundle {
    tokenizer: Tokenizer,
    generation: GenerationConfig,
    vocabulary: usize,
    end_tokens: Vec<u32>,
    /// llguidance's parser factory. It takes a moment to make, so it is made only when a grammar needs it.
    pub(super) parsers: OnceLock<Result<ParserFactory, String>>,
}

impl TokenizerBundle {
    pub fn new(
        tokenizer: Tokenizer,
        generation: GenerationConfig,
        vocabulary: usize,
        mut end_tokens: Vec<u32>,
    ) -> Self {
        end_tokens.retain(|&id| (id as usize) < vocabulary);
        Self { tokenizer, generation, vocabulary, end_tokens, parsers: OnceLock::new() }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// How many logits a row has.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// See [`GenerationConfig::sampling`].
    pub fn sampling(&self, options: &SamplingOptions) -> Result<SamplingSettings, Error> {
        self.generation.sampling(options)
    }

    pub(super) fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }
}
