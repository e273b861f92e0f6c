//! Cuts a reply before a stop string in its content. The result does not depend on how the text was split into pieces.

use std::mem;

use super::{Delta, Piece};
use crate::Error;

/// A filter that holds text back while it may be the start of a stop string.
#[derive(Debug)]
pub(super) struct StopFilter {
    stops: Vec<String>,
    /// The longest end of the content so far that begins a stop string.
    held_content: String,
    /// The end of the text with its markup, from the first place at which a stop string may prove to begin.
    held_text: String,
    has_stopped: bool,
}

impl StopFilter {
    pub(super) fn new(stops: &[String]) -> Result<Self, Error> {
        if stops.iter().any(String::is_empty) {
            return Err(Error::EmptyStop);
        }
        Ok(Self { stops: stops.to_vec(), held_content: String::new(), held_text: String::new(), has_stopped: false })
    }

    /// Takes more `text` and the `deltas` that the parser made of it, and passes on what cannot be part of a stop
    /// string.
    pub(super) fn push(&mut self, text: &str, is_reasoning: bool, deltas: Vec<Delta>) -> Piece {
        let mut piece = Piece::default();
        if self.has_stopped {
            return piece;
        }
        self.held_text += text;
        for delta in deltas {
            let Delta::Content(content) = delta else {
                // Content does not go on across a call.
                piece.add_content(mem::take(&mut self.held_content));
                piece.deltas.push(delta);
                continue;
            };
            let mut content = mem::take(&mut self.held_content) + &content;
            let rest =
                content.split_off(self.first_stop(&content).map_or_else(|| self.open_end(&content), |(at, _)| at));
            piece.add_content(content);
            if let Some((_, stop)) = self.first_stop(&rest) {
                piece.stop = Some(stop.to_owned());
                self.held_text.truncate(self.held_text.rfind(&rest).unwrap_or(self.held_text.len()));
                (piece.text, self.has_stopped) = (mem::take(&mut self.held_text), true);
                return piece;
            }
            self.held_content = rest;
        }
        let doubtful = match is_reasoning {
            true => self.held_text.len(),
            false => {
                self.open_end(&self.held_text).min(self.first_stop(&self.held_text).map_or(usize::MAX, |(at, _)| at))
            }
        };
        piece.text = self.held_text.drain(..doubtful).collect();
        piece
    }

    /// Like [`Self::push`], but holds nothing back.
    pub(super) fn finish(mut self, text: &str, deltas: Vec<Delta>) -> Piece {
        let mut piece = self.push(text, false, deltas);
        piece.text += &self.held_text;
        piece.add_content(self.held_content);
        piece
    }

    /// The stop string that would have been completed first had `text` come character by character, and where it
    /// starts.
    pub(super) fn first_stop(&self, text: &str) -> Option<(usize, &str)> {
        let found = self.stops.iter().filter_map(|stop| Some((text.find(stop)?, stop.as_str())));
        found.min_by_key(|(start, stop)| (start + stop.len(), *start))
    }

    /// Where the longest end of `text` that begins a stop string starts.
    pub(super) fn open_end(&self, text: &str) -> usize {
        let begins_a_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[start..]));
        text.char_indices().map(|(start, _)| start).find(begins_a_stop).unwrap_or(text.len())
    }
}

impl Piece {
    fn add_content(&mut self, text: String) {
        if !text.is_empty() {
            self.deltas.push(Delta::Content(text));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Message;

    fn filter(stops: &[&str]) -> StopFilter {
        StopFilter::new(&stops.iter().map(|&stop| stop.into()).collect::<Vec<_>>()).unwrap()
    }

    fn push(filter: &mut StopFilter, text: &str) -> Piece {
        filter.push(text, false, vec![Delta::Content(text.into())])
    }

    #[test]
    fn the_cut_is_the_same_wherever_the_text_is_split() {
        for (stops, text, expected) in [
            (&["User:"][..], "Use it.\nUser: hi", "Use it.\n"),
            (&["aab"], "aaaab!", "aa"),
            (&["abcd", "bc"], "abcd", "a"),
            (&["bc", "abc"], "xabc", "x"),
            (&["你好"], "你你好", "你"),
            (&["a"], "baa", "b"),
            (&["stop"], "no sto", "no sto"),
            (&[], "all", "all"),
        ] {
            for (split, _) in text.char_indices() {
                let mut filter = filter(stops);
                let pieces = [
                    push(&mut filter, &text[..split]),
                    push(&mut filter, &text[split..]),
                    filter.finish("", Vec::new()),
                ];
                let mut message = Message::default();
                message.extend(pieces.iter().flat_map(|piece| &piece.deltas));
                assert_eq!(pieces.iter().any(|piece| piece.stop.is_some()), expected != text);
                assert_eq!([pieces.map(|piece| piece.text).concat(), message.content], [expected; 2]);
            }
        }
    }

    #[test]
    fn text_is_held_no_longer_than_needed() {
        let mut filter = filter(&["END"]);
        assert_eq!(["a E", "N", "Ter"].map(|text| push(&mut filter, text).text), ["a ", "", "ENTer"]);
    }

    #[test]
    fn an_empty_stop_is_refused() {
        assert!(matches!(StopFilter::new(&[String::new()]), Err(Error::EmptyStop)));
    }
}
