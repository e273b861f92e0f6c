//! A rendered prompt, taken apart so that it can be edited without mistaking text for a control token.

use deepseek_recipe_core::messages::InputMessage;
use deepseek_recipe_core::prompt::Prompt;
use deepseek_recipe_core::special_tokens::SpecialToken::{
    self, Assistant, Eos, LatestReminder, System, ThinkingEnd, ThinkingStart, User,
};
use deepseek_recipe_encoding::RenderedPrompt;

/// The number of tokens in an answer's header: `<｜Assistant｜>`, then `<think>` or `</think>`.
const HEADER_TOKENS: usize = 2;

/// A prompt as a list of control tokens and text. It starts with the BOS.
pub(super) struct Parts(Vec<Part>);

enum Part {
    Token(String),
    Text(String),
}

impl Part {
    fn token(token: SpecialToken) -> Self {
        Self::Token(token.default_str().into())
    }

    fn is(&self, token: SpecialToken) -> bool {
        matches!(self, Self::Token(spelling) if spelling == token.default_str())
    }
}

impl Parts {
    pub(super) fn replace_in_first_text(&mut self, from: &str, to: &str) {
        if let Some(Part::Text(text)) = self.0.iter_mut().find(|part| matches!(part, Part::Text(_))) {
            *text = text.replacen(from, to, 1);
        }
    }

    /// Ends the answer that the prompt stops within.
    pub(super) fn close_answer(&mut self) {
        let stage = self.0.iter().rfind(|part| part.is(ThinkingStart) || part.is(ThinkingEnd));
        if stage.is_some_and(|part| part.is(ThinkingStart)) {
            self.0.push(Part::token(ThinkingEnd));
        }
        self.0.push(Part::token(Eos));
    }

    /// Removes the header that the prompt ends with.
    pub(super) fn drop_header(&mut self) {
        self.0.truncate(self.0.len() - HEADER_TOKENS);
    }

    /// Adds the reminders among `messages` that directly follow another, which V4.1's encoder leaves out.
    pub(super) fn restore_reminders(&mut self, messages: &[InputMessage]) {
        let reminder = |message: &InputMessage| match message {
            InputMessage::LatestReminder { content } => Some(content.clone()),
            _ => None,
        };
        let reminders: Vec<_> = messages.iter().map(reminder).collect();
        let runs = reminders.split(Option::is_none).filter(|run| !run.is_empty());
        let written: Vec<_> = (0..self.0.len()).filter(|&index| self.0[index].is(LatestReminder)).collect();
        // Going backwards keeps the earlier places valid.
        for (run, index) in runs.rev().zip(written.into_iter().rev()) {
            let end = index + if matches!(self.0.get(index + 1), Some(Part::Text(_))) { 2 } else { 1 };
            let left_out = run[1..].iter().flatten().cloned();
            self.0.splice(end..end, left_out.flat_map(|text| [Part::token(LatestReminder), Part::Text(text)]));
        }
    }

    /// Moves each reminder that stands between a question and its answer to just after the answer's header.
    pub(super) fn put_headers_before_reminders(&mut self) {
        let (mut asked, mut reminder) = (false, None);
        for index in 0..self.0.len() {
            let part = &self.0[index];
            // A system message right after the BOS asks for nothing.
            if part.is(User) || part.is(System) && index > 1 {
                (asked, reminder) = (true, None);
            } else if part.is(LatestReminder) && asked {
                reminder = reminder.or(Some(index));
            } else if part.is(Assistant) {
                if let Some(start) = reminder.take() {
                    self.0[start..index + HEADER_TOKENS].rotate_right(HEADER_TOKENS);
                }
                asked = false;
            }
        }
    }
}

impl From<RenderedPrompt> for Parts {
    fn from(RenderedPrompt { prompt, special_ranges, .. }: RenderedPrompt) -> Self {
        let text = |text: &str| (!text.is_empty()).then(|| Part::Text(text.into()));
        let mut parts = Vec::new();
        let mut done = 0;
        for range in special_ranges {
            parts.extend(text(&prompt[done..range.start]));
            done = range.end;
            parts.push(Part::Token(prompt[range].into()));
        }
        parts.extend(text(&prompt[done..]));
        Self(parts)
    }
}

impl From<Parts> for Prompt {
    fn from(parts: Parts) -> Self {
        let mut prompt = Self::new();
        for part in parts.0 {
            match part {
                Part::Token(spelling) => prompt.push_special(&spelling),
                Part::Text(text) => prompt.push_plain(text),
            }
        }
        prompt
    }
}
