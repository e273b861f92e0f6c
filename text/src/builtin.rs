//! The built-in chat formats, for DeepSeek-V3.2, V4 and V4.1, whose checkpoints have no template. DeepSeek's library
//! `deepseek-recipe` writes the last two. All keep control tokens apart from text, so that no message can forge a turn.
//!
//! That library serves an API, and so offers less than the reference encoder that comes with the model. What it lacks
//! is made up for by small edits of its output.

mod parts;
pub(crate) mod v3;
mod v32;

use deepseek_recipe_core::conversation::{Conversation as Request, ReasoningEffort, ResponseFormat};
use deepseek_recipe_core::messages::InputMessage;
use deepseek_recipe_core::prompt::Prompt;
use deepseek_recipe_core::special_tokens::SpecialToken;
use deepseek_recipe_encoding::PromptEncoding;
use deepseek_recipe_encoding::dsv4::DeepseekV4Encoding;
use deepseek_recipe_encoding::dsv41::DeepseekV41Encoding;
use serde_json::json;

use self::parts::Parts;
use crate::files::{ConfigFile, FROM_GGUF, TextFiles};
use crate::markup::{DsmlNames, ToolFormat};
use crate::{Conversation, Effort, Error, Thinking, typed_messages};

const V4_ENCODER: &str = "encoding/encoding_dsv4.py";

/// The files beside the usual ones that a built-in format looks at, each after its `model_type`. None is ever run.
pub const FORMAT_FILES: [(&str, &str); 1] = [("deepseek_v4", V4_ENCODER)];

/// The chat format of one of those models, with what differs between its revisions.
pub(crate) struct BuiltinFormat {
    version: Version,
    /// Whether this is V4's first release. Its `high` adds nothing, and its `max` is what later ones call `high`.
    is_first_v4: bool,
    yields_to_template: bool,
    /// The effort that this revision means by `medium`.
    pub(crate) medium: Effort,
}

#[derive(Clone, Copy, PartialEq)]
enum Version {
    V32,
    V4,
    V41,
}

impl BuiltinFormat {
    /// The format of the checkpoint with these `files`, if its type of model is one of these.
    pub(crate) fn open(files: &TextFiles, model_type: Option<&str>) -> Result<Option<Self>, Error> {
        let version = match model_type.unwrap_or_default() {
            "deepseek_v32" => Version::V32,
            "deepseek_v4" => Version::V4,
            "deepseek_v41" | "deepseek_v41_text" => Version::V41,
            _ => return Ok(None),
        };
        let medium = if version == Version::V41 { medium_of_v41(files) } else { None }.unwrap_or(Effort::HIGH);
        let is_from_gguf = ConfigFile::open(files, "tokenizer_config.json")?.get(FROM_GGUF).is_some();
        let is_first_v4 = version == Version::V4 && is_first_v4(files, is_from_gguf)?;
        let yields_to_template = version == Version::V32 || version == Version::V4 && !is_from_gguf;
        Ok(Some(Self { version, is_first_v4, yields_to_template, medium }))
    }

    /// Whether a template that the checkpoint carries is used instead. V4.1's never is, since its format is known
    /// exactly. Nor is the template in a GGUF file of V4, which is the converter's own and by default does not think.
    pub(crate) fn yields_to_template(&self) -> bool {
        self.yields_to_template
    }

    pub(crate) fn writes_images(&self) -> bool {
        self.version == Version::V41
    }

    pub(crate) fn tool_format(&self) -> ToolFormat {
        ToolFormat::Dsml(match self.version {
            Version::V32 => DsmlNames::V32,
            Version::V4 => DsmlNames::V4,
            Version::V41 => DsmlNames::V41,
        })
    }

    pub(crate) fn render(&self, conversation: &Conversation) -> Result<Prompt, Error> {
        match self.version {
            Version::V32 => v32::render(conversation),
            Version::V4 => self.render_by(&DeepseekV4Encoding::new(), conversation),
            Version::V41 => self.render_by(&DeepseekV41Encoding::new(), conversation),
        }
    }

    fn render_by(&self, encoding: &impl PromptEncoding, conversation: &Conversation) -> Result<Prompt, Error> {
        let effort = match conversation.thinking {
            Thinking::Off => None,
            // A higher effort puts a plea for thoroughness before the conversation, which V4's own examples do not
            // have.
            Thinking::Usual | Thinking::On if self.version == Version::V4 => Some(Effort::LOW),
            Thinking::Usual | Thinking::On => Some(Effort::HIGH),
            Thinking::With(effort) => Some(effort),
        };
        let mut request = Request {
            messages: typed_messages::messages(conversation, effort.is_some())?,
            tools: typed_messages::tools(conversation)?,
            thinking_mode: effort.is_some(),
            reasoning_effort: effort.map(|effort| self.level(effort)).transpose()?,
            response_format: match &conversation.response_schema {
                None => ResponseFormat::Text,
                Some(schema) if *schema == json!({"type": "object"}) => ResponseFormat::JsonObject,
                Some(schema) => ResponseFormat::JsonSchema(schema.clone()),
            },
            ..Request::default()
        };
        typed_messages::forget_ids(&mut request.messages);
        if self.version == Version::V4 {
            let is_own = |message: &InputMessage| matches!(message, InputMessage::LatestReminder { .. });
            typed_messages::remind_in_place(&mut request.messages, is_own);
        }
        let last_turn = LastTurn::of(&request.messages);
        // With no tools, the library writes the reasoning of a last answer only if that is to be continued.
        if let (LastTurn::Answered, Some(InputMessage::Assistant { prefix, .. })) =
            (last_turn, request.messages.last_mut())
        {
            *prefix = true;
        }

        let mut parts = Parts::from(encoding.render_conversation(&request));
        if let Some(effort) = effort.filter(|effort| effort.name().is_none()) {
            parts.replace_in_first_text(&Effort::HIGH.score().to_string(), &effort.score().to_string());
        }
        if self.version == Version::V41 {
            parts.restore_reminders(&request.messages);
        }
        match last_turn {
            LastTurn::Open => {}
            LastTurn::Answered => parts.close_answer(),
            LastTurn::Unasked => parts.drop_header(),
        }
        parts.put_headers_before_reminders();
        Ok(parts.into())
    }

    /// Maps an effort to one of the library's levels. V4.1 states its effort as a number, so any other is rendered as
    /// `High`, whose number is then replaced.
    fn level(&self, effort: Effort) -> Result<ReasoningEffort, Error> {
        match (effort, self.version) {
            (Effort::LOW, _) => Ok(ReasoningEffort::Low),
            (Effort::HIGH, _) if self.is_first_v4 => Ok(ReasoningEffort::Low),
            (Effort::MAX, _) if self.is_first_v4 => Ok(ReasoningEffort::High),
            (Effort::MAX, _) => Ok(ReasoningEffort::Max),
            (Effort::HIGH, _) | (_, Version::V41) => Ok(ReasoningEffort::High),
            _ => Err(Error::NumericEffort { score: effort.score() }),
        }
    }
}

/// Whether this is V4's first release, which no key states. Later encoders have a table of efforts. With no encoder at
/// hand, the keys of the drafter that came with the 0731 revision are the best sign. A GGUF file has neither, but its
/// template has the text of the later revisions' highest effort.
fn is_first_v4(files: &TextFiles, is_from_gguf: bool) -> Result<bool, Error> {
    if is_from_gguf {
        return Ok(files.read("chat_template.jinja")?.is_none_or(|template| !template.contains("Beyond maximum")));
    }
    Ok(match files.read(V4_ENCODER)? {
        Some(encoder) => !encoder.contains("REASONING_EFFORT_PROMPTS"),
        None => ConfigFile::open(files, "config.json")?.get("dspark_block_size").is_none(),
    })
}

/// The effort that this revision of V4.1 means by `medium`, which only the table of efforts in its template states. The
/// template is not otherwise used, so a fault in it is no error.
fn medium_of_v41(files: &TextFiles) -> Option<Effort> {
    let template = files.read("chat_template.jinja").ok()??;
    let (_, score) = template.split_once(r#""medium":"#)?;
    score.split([',', '}']).next()?.trim().parse().ok()
}

/// How a conversation ends. The library would open a new answer in every case but that of a prefix.
#[derive(Clone, Copy)]
enum LastTurn {
    /// The conversation ends with a message that awaits an answer, or an answer that is to be continued.
    Open,
    /// The conversation ends with a whole answer that calls no tools.
    Answered,
    /// The conversation ends with nothing to answer: tool calls, the opening system message, or a reminder that follows
    /// no question.
    Unasked,
}

impl LastTurn {
    fn of(messages: &[InputMessage]) -> Self {
        match messages.last() {
            Some(InputMessage::Assistant { prefix: true, .. }) => return Self::Open,
            Some(InputMessage::Assistant { tool_calls: None, .. }) => return Self::Answered,
            _ => {}
        }
        match messages.iter().enumerate().rfind(|(_, message)| !matches!(message, InputMessage::LatestReminder { .. }))
        {
            None | Some((0, InputMessage::System { .. }) | (_, InputMessage::Assistant { .. })) => Self::Unasked,
            Some(_) => Self::Open,
        }
    }
}

/// Adds control tokens, and then text.
fn push(prompt: &mut Prompt, tokens: &[SpecialToken], text: &str) {
    for token in tokens {
        prompt.push_special(token.default_str());
    }
    prompt.push_plain(text);
}
