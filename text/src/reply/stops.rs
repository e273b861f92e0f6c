//! Cuts streamed text before a stop string. The result does not depend on how the text was split into pieces.

use crate::Error;

#[derive(Debug)]
pub(crate) struct StopFilter {
    stops: Vec<String>,
    /// The longest end of the text so far that begins a stop string.
    held: String,
    /// The index of the stop string that has ended the text, if one has.
    matched: Option<usize>,
}

/// Text that is no part of a stop string, and whether one has been seen.
pub(crate) struct Passed {
    pub(crate) text: String,
    pub(super) stopped: bool,
}

impl StopFilter {
    pub(crate) fn new(stops: &[String]) -> Result<Self, Error> {
        if stops.iter().any(String::is_empty) {
            return Err(Error::EmptyStop);
        }
        Ok(Self { stops: stops.to_vec(), held: String::new(), matched: None })
    }

    pub(crate) fn push(&mut self, new_text: &str) -> Passed {
        if self.matched.is_some() {
            return Passed { text: String::new(), stopped: true };
        }
        let mut text = std::mem::take(&mut self.held) + new_text;
        // Going by where stops end gives the one that would have been seen first, had the text come letter by letter.
        let matches = self
            .stops
            .iter()
            .zip(0..)
            .filter_map(|(stop, nth)| text.find(stop).map(|start| (start + stop.len(), start, nth)));
        if let Some((_, start, nth)) = matches.min() {
            text.truncate(start);
            self.matched = Some(nth);
        } else if let Some((start, _)) = text.char_indices().find(|&(start, _)| self.begins_a_stop(&text[start..])) {
            self.held = text.split_off(start);
        }
        Passed { text, stopped: self.matched.is_some() }
    }

    pub(crate) fn matched(&self) -> Option<&str> {
        self.matched.map(|nth| self.stops[nth].as_str())
    }

    /// Gives out what was held back.
    pub(crate) fn release(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    pub(super) fn finish(mut self, last_text: &str) -> Passed {
        let mut passed = self.push(last_text);
        passed.text += &self.held;
        passed
    }

    fn begins_a_stop(&self, text: &str) -> bool {
        self.stops.iter().any(|stop| stop.starts_with(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(stops: &[&str]) -> StopFilter {
        StopFilter::new(&stops.iter().map(|&stop| stop.into()).collect::<Vec<_>>()).unwrap()
    }

    #[test]
    fn the_cut_is_the_same_wherever_the_text_is_split() {
        for (stops, text, expected) in [
            (&["User:"][..], "Use it.\nUser: hi", "Use it.\n"),
            (&["aab"], "aaaab!", "aa"),
            (&["abcd", "bc"], "abcd", "a"),
            (&["bc", "abc"], "xabc", "x"),
            (&["你好"], "你你好", "你"),
            (&["stop"], "no sto", "no sto"),
            (&[], "all", "all"),
        ] {
            for (split, _) in text.char_indices() {
                let mut filter = filter(stops);
                let early = filter.push(&text[..split]).text + &filter.push(&text[split..]).text;
                let last = filter.finish("");
                assert_eq!((early + &last.text, last.stopped), (expected.into(), expected != text));
            }
        }
    }

    #[test]
    fn text_is_held_no_longer_than_needed() {
        let mut filter = filter(&["END"]);
        assert_eq!(["a E", "N", "Ter"].map(|text| filter.push(text).text), ["a ", "", "ENTer"]);
    }

    #[test]
    fn an_empty_stop_is_refused() {
        assert!(matches!(StopFilter::new(&[String::new()]), Err(Error::EmptyStop)));
    }
}
