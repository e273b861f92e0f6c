//! Encodes text with the `tokenizers` library. Its stages are run one by one where long texts must be cut first, or
//! added tokens must stay text.

use tokenizers::normalizer::Range;
use tokenizers::{AddedVocabulary, Encoding, Model, OffsetType, PreTokenizer, Result};

use super::{Tokenizer, tiktoken};

impl Tokenizer {
    /// The tokens of `text`, with its added tokens read as such.
    pub(super) fn encoding(&self, text: &str) -> Result<Encoding> {
        match self.cuts_long_text {
            true => self.run_stages(text, self.inner.get_added_vocabulary(), OffsetType::None),
            false => self.inner.encode_fast(text, false),
        }
    }

    /// Like [`Self::encoding`], with the bytes of `text` that each token stands for.
    pub(super) fn encoding_with_offsets(&self, text: &str) -> Result<Encoding> {
        match self.cuts_long_text {
            true => self.run_stages(text, self.inner.get_added_vocabulary(), OffsetType::Byte),
            false => self.inner.encode(text, false),
        }
    }

    /// The ids of `text`, as if the tokenizer had no added tokens.
    pub(super) fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.run_stages(text, &AddedVocabulary::new(), OffsetType::None)?.get_ids().to_vec())
    }

    fn run_stages(&self, text: &str, added: &AddedVocabulary, offsets: OffsetType) -> Result<Encoding> {
        let mut parts = added.extract_and_normalize(self.inner.get_normalizer(), text);
        // transformers too finds the added tokens first, and gives Moonshot's class the texts between them.
        if self.cuts_long_text {
            parts.split(|_, part| match &tiktoken::pieces(part.get())[..] {
                [_] => Ok(vec![part]),
                pieces => {
                    let slices = pieces.iter().map(|piece| part.slice(Range::Normalized(piece.clone())));
                    slices.collect::<Option<_>>().ok_or_else(|| "a text was cut within a character".into())
                }
            })?;
        }
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|part| self.inner.get_model().tokenize(part.get()))?;
        parts.into_encoding(None, 0, offsets)
    }
}
