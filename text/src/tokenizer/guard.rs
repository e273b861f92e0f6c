//! Keeps the control tokens that a message spells out from being read as such, when a template writes the prompt.
//!
//! A template's output does not say which characters are its own. So each spelling is broken by a wedge, which is a
//! character that the conversation does not have. The wedge is taken out again from the text between the real control
//! tokens.

use serde_json::Value;
use tokenizers::{AddedToken, Result, Tokenizer};

use crate::Conversation;
use crate::conversation::has_reasoning;

/// The control tokens that are left whole in the content of an answer. Templates look for them to cut its reasoning
/// off.
const ANSWER_MARKUP: [&str; 2] = ["<think>", "</think>"];

/// Whether an added token is a control token. Some vocabularies add plain words or runs of spaces too.
pub(super) fn is_control(token: &AddedToken) -> bool {
    token.special || token.content.contains(['<', '[', '｜'])
}

/// The spellings that must not reach a template whole.
pub(super) struct Guard {
    /// The spellings of the control tokens, sorted. None begins with another, since breaking the shorter breaks both.
    spellings: Vec<String>,
}

impl Guard {
    pub(super) fn new(tokenizer: &Tokenizer) -> Self {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder().values();
        let breakable = added.filter(|token| is_control(token) && token.content.chars().nth(1).is_some());
        let mut spellings: Vec<String> = breakable.map(|token| token.content.clone()).collect();
        spellings.sort_unstable();
        spellings.dedup_by(|longer, shorter| longer.starts_with(&**shorter));
        Self { spellings }
    }

    /// Puts `wedge` into every spelling in the conversation.
    pub(super) fn break_spellings(&self, conversation: &mut Conversation, wedge: char) {
        for message in &mut conversation.messages {
            let spared =
                if message["role"] == "assistant" && !has_reasoning(message) { &ANSWER_MARKUP[..] } else { &[] };
            let mut content = message["content"].take();
            self.break_value(message, wedge, &[]);
            self.break_value(&mut content, wedge, spared);
            message["content"] = content;
        }
        conversation.tools.iter_mut().for_each(|tool| self.break_value(tool, wedge, &[]));
    }

    fn break_value(&self, value: &mut Value, wedge: char, spared: &[&str]) {
        match value {
            Value::String(text) => *text = self.broken(text, wedge, spared),
            Value::Array(items) => items.iter_mut().for_each(|item| self.break_value(item, wedge, spared)),
            Value::Object(fields) => {
                for (key, mut field) in std::mem::take(fields) {
                    self.break_value(&mut field, wedge, spared);
                    fields.insert(self.broken(&key, wedge, spared), field);
                }
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    fn broken(&self, text: &str, wedge: char, spared: &[&str]) -> String {
        let mut broken = String::with_capacity(text.len());
        for (start, letter) in text.char_indices() {
            broken.push(letter);
            let rest = &text[start..];
            let nearest = self.spellings[..self.spellings.partition_point(|spelling| **spelling <= *rest)].last();
            if nearest.is_some_and(|spelling| rest.starts_with(spelling) && !spared.contains(&spelling.as_str())) {
                broken.push(wedge);
            }
        }
        broken
    }
}

/// Two characters that Unicode leaves to programs, and that the conversation does not have.
pub(super) fn unused_letters(conversation: &Conversation) -> Option<[char; 2]> {
    const PRIVATE: std::ops::Range<char> = '\u{F0000}'..'\u{FFFFE}';
    let json = conversation.messages.iter().chain(&conversation.tools).map(Value::to_string).collect::<String>();
    let used: std::collections::HashSet<char> = json.chars().filter(|letter| PRIVATE.contains(letter)).collect();
    let mut unused = PRIVATE.filter(|letter| !used.contains(letter));
    Some([unused.next()?, unused.next()?])
}

/// The ids of `text` without its wedges, and with no added token where one stood.
pub(super) fn encode_broken(tokenizer: &super::Tokenizer, text: &str, wedge: char) -> Result<Vec<u32>> {
    let encoding = tokenizer.encoding_with_offsets(text)?;
    let added = tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder();
    let tokens = encoding.get_ids().iter().copied().zip(encoding.get_offsets());
    let mut ids = Vec::with_capacity(encoding.len());
    // `run` is where the text since the latest added token starts, and where its ids do.
    let mut run = (0, 0);
    let mend = |ids: &mut Vec<u32>, (start, first_id), end| -> Result<()> {
        if let Some(plain) = text.get(start..end).filter(|plain: &&str| plain.contains(wedge)) {
            ids.truncate(first_id);
            ids.extend(tokenizer.encode_plain(&plain.replace(wedge, ""))?);
        }
        Ok(())
    };
    for (id, &(start, end)) in tokens {
        // An added token may also be the unknown token, which stands for a character that the vocabulary lacks.
        let is_spelled = |token: &AddedToken| text.get(start..end).is_some_and(|at| at.contains(&token.content));
        if added.get(&id).is_some_and(is_spelled) {
            mend(&mut ids, run, start)?;
            run = (end, ids.len() + 1);
        }
        ids.push(id);
    }
    mend(&mut ids, run, text.len())?;
    Ok(ids)
}
