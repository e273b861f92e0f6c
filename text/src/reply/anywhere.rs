//! Cuts a reply before a stop string anywhere in its text, be that reasoning, a tool call or markup.

use std::collections::VecDeque;
use std::mem;

use super::Piece;
use super::parser::Parser;
use super::stops::StopFilter;

/// The tokens that the parser has not seen yet, because a stop string may begin in them.
#[derive(Debug, Default)]
pub(super) struct HeldTokens {
    tokens: VecDeque<(u32, String)>,
    has_stopped: bool,
}

impl HeldTokens {
    /// Adds a token, and passes on those that no stop string can reach.
    pub(super) fn push(&mut self, id: u32, text: String, stops: &StopFilter, parser: &mut Parser) -> Piece {
        self.tokens.push_back((id, text));
        self.release(None, stops, parser)
    }

    /// Passes on the rest, and the `last` text, which no token ended.
    pub(super) fn finish(mut self, last: &str, stops: &StopFilter, mut parser: Parser) -> Piece {
        self.release(Some(last), stops, &mut parser)
    }

    fn release(&mut self, last: Option<&str>, stops: &StopFilter, parser: &mut Parser) -> Piece {
        let mut piece = Piece::default();
        if self.has_stopped {
            return piece;
        }
        let held: String = self.tokens.iter().map(|(_, text)| text.as_str()).chain(last).collect();
        let stop = stops.first_stop(&held);
        let free = stop.map_or_else(|| if last.is_some() { held.len() } else { stops.open_end(&held) }, |(at, _)| at);
        while let Some((id, text)) = self.tokens.front().filter(|(_, text)| piece.text.len() + text.len() <= free) {
            piece.deltas.extend(parser.push_token(*id, text));
            piece.text += text;
            self.tokens.pop_front();
        }
        if stop.is_some() || last.is_some() {
            let rest = &held[piece.text.len()..free];
            piece.deltas.extend(mem::replace(parser, Parser::verbatim()).finish(rest));
            piece.text += rest;
            (piece.stop, self.has_stopped) = (stop.map(|(_, stop)| stop.to_owned()), true);
        }
        piece
    }
}
