//! Cuts a long text where Moonshot's tokenizer class does. It encodes each piece by itself, so no token reaches across
//! a cut.

use std::ops::Range;

/// The number of characters after which a text is always cut.
const MAX_PIECE_CHARS: usize = 400_000;

/// The longest run of white space, or of anything else, within a piece.
const MAX_RUN_CHARS: usize = 25_000;

/// The bytes of each piece of `text`.
pub(in crate::tokenizer) fn pieces(text: &str) -> Vec<Range<usize>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    let (mut run, mut is_run_blank) = (0, false);
    for (nth, (at, letter)) in text.char_indices().enumerate() {
        if is_python_space(letter) != is_run_blank {
            (run, is_run_blank) = (0, !is_run_blank);
        }
        if run == MAX_RUN_CHARS || nth > 0 && nth.is_multiple_of(MAX_PIECE_CHARS) {
            pieces.push(start..at);
            (start, run) = (at, 0);
        }
        run += 1;
    }
    pieces.push(start..text.len());
    pieces
}

/// Python's `isspace`, which counts the four separators of ASCII too.
fn is_python_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}
