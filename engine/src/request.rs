//! The settings of a request: its limits, sampling, schema and tools.

use dsc_images::Image;
use dsc_text::{Constraint, Conversation, SamplingOptions, ToolRule};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::penalties::Penalties;

/// The settings for one reply. The default samples as the checkpoint asks, until an end token or a full context.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The most tokens to generate. Prompt and reply together never exceed the context.
    pub max_tokens: Option<usize>,
    /// The sampling settings. Those that are not set come from the checkpoint's `generation_config.json`.
    pub sampling: SamplingOptions,
    /// The seed for sampling. By default each reply gets a new one, which it reports.
    pub seed: Option<u64>,
    /// The changes to the logits before each token is sampled.
    pub penalties: Penalties,
    /// Stop strings. The reply ends before the first to appear in its content; reasoning and tool calls do not count.
    pub stop: Vec<String>,
    /// Makes stop strings count in reasoning, tool calls and their markup too.
    pub stop_anywhere: bool,
    /// Goes on past end tokens, unless a schema or a tool constrains the reply.
    pub ignore_eos: bool,
    /// Asks for each token's log-probability, and for those of this many of the likeliest, up to 20.
    pub logprobs: Option<usize>,
    /// Asks for log-probabilities as `logprobs` does, for each token of the prompt but the first. Such a prompt is
    /// never taken from the prefix cache.
    pub prompt_logprobs: Option<usize>,
    /// Asks for the drafter's logits in each [`Round`](crate::Round). The drafter then runs in every round.
    pub draft_logits: bool,
    /// Takes all of the text as content, with any markup of reasoning and tool calls in it.
    pub verbatim: bool,
    /// A JSON schema that the answer is held to, once any reasoning has ended.
    pub schema: Option<Value>,
    /// Ignores the parts of `schema` that cannot be enforced, which are otherwise an error.
    pub lenient_schema: bool,
    /// Whether the prompt offers tools. Calls that no control token marks are parsed only then.
    /// [`Self::with_tools_of`] sets this and `tools`, and so does asking for the next message of a conversation.
    pub offers_tools: bool,
    /// The tools that the prompt offers, with the schemas that their calls may be held to.
    pub tools: Vec<ToolRule>,
    /// Whether the reply may or must call a tool.
    pub tool_choice: ToolChoice,
    /// Ends the reply before a second tool call.
    pub single_tool_call: bool,
    /// The images whose spans the prompt has, in their order. [`Self::with_images_of`] sets this, and so does asking
    /// for the next message of a conversation.
    pub images: Vec<Image>,
}

/// Whether a reply may or must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// No call is read.
    None,
    /// The answer is one or more calls.
    Required,
    /// The answer is one call of the tool with this name.
    Named(String),
}

impl Request {
    /// This request, for a prompt that offers the tools of `conversation`.
    pub fn with_tools_of(&self, conversation: &Conversation) -> Self {
        Self { offers_tools: conversation.offers_tools(), tools: conversation.tool_rules(), ..self.clone() }
    }

    /// This request, for a prompt that has the images of `conversation`.
    #[must_use]
    pub fn with_images_of(self, conversation: &Conversation) -> Self {
        Self { images: conversation.images(), ..self }
    }

    /// Whether the answer has to be a tool call.
    pub fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub(crate) fn is_single_call(&self) -> bool {
        self.single_tool_call || matches!(self.tool_choice, ToolChoice::Named(_))
    }

    /// The constraint on the answer, if a schema, a strict tool or the choice of tool sets one.
    pub(crate) fn constraint(&self) -> Result<Option<Constraint>> {
        let is_allowed = |tool: &&ToolRule| match &self.tool_choice {
            ToolChoice::None => false,
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::Named(name) => tool.name == *name,
        };
        let (tools, must_call): (Vec<_>, _) =
            (self.tools.iter().filter(is_allowed).cloned().collect(), self.must_call());
        if must_call && tools.is_empty() {
            return Err(Error::NoSuchTool);
        }
        let binds = must_call || self.schema.is_some() || tools.iter().any(|tool| tool.strict);
        Ok(binds.then(|| Constraint {
            schema: self.schema.clone(),
            lenient_schema: self.lenient_schema,
            tools,
            must_call,
            single_call: self.is_single_call(),
        }))
    }
}
