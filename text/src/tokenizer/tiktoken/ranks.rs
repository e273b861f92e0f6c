//! Reads `tiktoken.model`, in which each line has a token's bytes in base64, and then its rank, which is also its id.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use tokenizers::models::bpe::Vocab;

use crate::Error;
use crate::files::excerpt;
use crate::tokenizer::spelling::letter;

/// The number of single-byte tokens. Every byte has to be a token, or some texts would have no ids.
pub(super) const BYTE_TOKENS: usize = 256;

/// The longest token that is accepted. Finding a token's merges takes time that grows with the square of its length.
const MAX_TOKEN_BYTES: usize = 4096;

/// The rank of each token, by its byte-level spelling. The ranks count up from 0 with no gaps, in any order of lines.
pub(super) fn parse(text: &str, path: &Path) -> Result<Vocab, Error> {
    let damaged = |problem| Error::Tokenizer { path: path.into(), problem };
    let mut entries = Vec::new();
    for (line, number) in text.lines().zip(1usize..).filter(|(line, _)| !line.trim().is_empty()) {
        let (spelling, rank) = entry(line).map_err(|problem| damaged(format!("line {number} {problem}")))?;
        entries.push((rank, number, spelling));
    }
    entries.sort_unstable();

    let (mut vocab, mut lines) = (Vocab::with_capacity(entries.len()), Vec::with_capacity(entries.len()));
    for (rank, number, spelling) in entries {
        if let Some(earlier) = lines.get(rank as usize) {
            return Err(damaged(format!("line {number} repeats the rank {rank} of line {earlier}")));
        }
        if rank as usize > lines.len() {
            return Err(damaged(format!("line {number} has the rank {rank}, but no line has {}", lines.len())));
        }
        if let Some(other) = vocab.insert(spelling, rank) {
            return Err(damaged(format!("line {number} repeats the token of line {}", lines[other as usize])));
        }
        lines.push(number);
    }
    match (0..=u8::MAX).find(|&byte| !vocab.contains_key(&letter(byte).to_string())) {
        Some(byte) => Err(damaged(format!("no line has the byte {byte:#04X} as its token"))),
        None => Ok(vocab),
    }
}

fn entry(line: &str) -> Result<(String, u32), String> {
    let shown = |text: &str| excerpt(Some(&text.into()));
    let mut fields = line.split_whitespace();
    let (Some(token), Some(rank), None) = (fields.next(), fields.next(), fields.next()) else {
        return Err(format!("is {}, and not a token in base64, a space and a rank", shown(line)));
    };
    let bytes = BASE64_STANDARD.decode(token).map_err(|_| format!("has {}, which is not base64", shown(token)))?;
    if bytes.len() > MAX_TOKEN_BYTES {
        return Err(format!("has a token of over {MAX_TOKEN_BYTES} bytes"));
    }
    let rank = rank.parse().map_err(|_| format!("has {}, which is not a rank", shown(rank)))?;
    Ok((bytes.into_iter().map(letter).collect(), rank))
}
