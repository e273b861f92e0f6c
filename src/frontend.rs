//! The work on a request that comes before the model runs: making its prompt, and checking it.

use std::borrow::Cow;

use dsc_driver::load::{Instance, Text};
use dsc_engine::{Generation, InputProcessor};

use crate::{Conversation, Error, Request, Result, Tokenizer};

/// The part of a loaded model that readies requests. It is never changed, so threads may share it.
pub(crate) struct Frontend {
    pub(crate) name: String,
    pub(crate) input: InputProcessor,
    text: Text,
}

impl Frontend {
    pub(crate) fn new(name: String, text: Text, instance: &Instance) -> Self {
        Self { name, input: text.input_processor(instance), text }
    }

    pub(crate) fn tokenizer(&self) -> Result<&Tokenizer> {
        self.text.tokenizer(&self.name)
    }

    pub(crate) fn encode_chat(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        self.text.check_start(&self.name, &self.tokenizer()?.render_chat(conversation)?, self.input.max_context())?;
        Ok(self.input.encode_chat(conversation)?)
    }

    pub(crate) fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.text.check_start(&self.name, text, self.input.max_context())?;
        Ok(self.tokenizer()?.encode_raw(text)?)
    }

    /// The prompt that asks for the next message of `conversation`, and `request` with its tools and images.
    pub(crate) fn chat(&self, conversation: &Conversation, request: &Request) -> Result<(Vec<u32>, Request)> {
        let mut conversation = Cow::Borrowed(conversation);
        if let (Some(schema), None) = (&request.schema, conversation.response_schema()) {
            conversation.to_mut().set_response_schema(schema.clone());
        }
        Ok((self.encode_chat(&conversation)?, request.with_tools_of(&conversation).with_images_of(&conversation)))
    }

    /// Checks a request and compiles its grammar. The runtime's errors about tokens become errors about the prompt.
    pub(crate) fn process(&self, prompt: &[u32], request: &Request) -> Result<Generation> {
        use dsc_engine::Error::{NoTokenizer, Runtime};
        use dsc_runtime::Error::{ContextFull, UnknownToken};
        self.input.process(prompt, request).map_err(|error| match error {
            Runtime(UnknownToken { token, vocabulary }) if prompt.contains(&token) => {
                Error::OutsideVocabulary { id: token.to_string(), vocabulary }
            }
            Runtime(ContextFull { added, limit, .. }) => Error::PromptTooLong { tokens: added, max_context: limit },
            NoTokenizer { .. } => self.tokenizer().err().unwrap_or(error.into()),
            other => other.into(),
        })
    }
}

/// A request that scores its prompt, with the `top` likeliest tokens at each position, and generates nothing.
pub(crate) fn scoring(top: usize) -> Request {
    Request { max_tokens: Some(0), prompt_logprobs: Some(top), ..Request::default() }
}
