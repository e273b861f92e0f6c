//! A request in the form that all protocols are read into, and the reader of the fields that they spell alike.

mod conversation;
mod images;
mod parts;
mod thinking;

use std::collections::BTreeMap;

use dsc_engine::Penalties;
use dsc_text::{GAP, SamplingOptions};
use serde::Deserialize;
use serde_json::{Map, Value, json};

pub(crate) use self::conversation::{Chat, Tool, ToolName, earlier_call};
pub(crate) use self::images::{Images, content};
pub(crate) use self::parts::{document, joined_text, mixed_content, text_part, text_parts, tool_result};
pub(crate) use self::thinking::{EffortField, EffortSetting, ThinkingField, ThinkingRequest, ThinkingSupport};
use crate::error::Result;
use crate::json::{Count, Node, Number, number_in};

/// The most stop strings. Each token is compared with all of them, on the thread that runs the model.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;

/// A request to generate, whichever protocol it came in.
pub(crate) struct ApiRequest {
    pub(crate) model: Option<String>,
    pub(crate) input: Input,
    pub(crate) stream: bool,
    /// How many replies each prompt gets.
    pub(crate) choices: usize,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) sampling: SamplingOptions,
    pub(crate) seed: Option<u64>,
    pub(crate) penalties: Penalties,
    pub(crate) stop: Vec<String>,
    pub(crate) ignore_eos: bool,
    /// How many alternatives each token's log-probability comes with, if log-probabilities are asked for.
    pub(crate) logprobs: Option<usize>,
    /// Whether the tokens of the prompts get log-probabilities too.
    pub(crate) scores_prompts: bool,
    pub(crate) schema: Option<Schema>,
    /// The salt of the prefix cache. Only requests with the same salt share prefixes.
    pub(crate) cache_salt: String,
}

/// The input of a request: a conversation, or prompts that are continued as they are.
pub(crate) enum Input {
    Chat(Chat),
    Prompts(Vec<Prompt>),
}

pub(crate) enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    /// A fill-in-the-middle prompt, whose reply is to go between these two texts.
    Infill {
        prefix: String,
        suffix: String,
    },
}

/// A JSON schema for the answer, and the path of the field that gave it.
pub(crate) struct Schema {
    pub(crate) json: Value,
    pub(crate) path: String,
    /// Whether a part that cannot be enforced is an error. Otherwise it is only shown to the model.
    pub(crate) is_strict: bool,
}

/// The fields that all four protocols spell alike.
#[derive(Deserialize)]
struct CommonFields {
    model: Option<String>,
    stream: Option<bool>,
    n: Option<Count<1>>,
    temperature: Option<Number<0, 2>>,
    top_p: Option<Number<0, 1>>,
    top_k: Option<TopK>,
    min_p: Option<Number<0, 1>>,
    seed: Option<Seed>,
    repetition_penalty: Option<RepetitionPenalty>,
    /// llama.cpp's name for `repetition_penalty`.
    repeat_penalty: Option<RepetitionPenalty>,
    frequency_penalty: Option<Number<-2, 2>>,
    presence_penalty: Option<Number<-2, 2>>,
    logit_bias: Option<BTreeMap<String, Option<Number<-100, 100>>>>,
    ignore_eos: Option<bool>,
    cache_salt: Option<String>,
}

impl ApiRequest {
    /// Reads the common fields. The caller finds `max_tokens` and `stop`, as each protocol has its own names for them.
    pub(crate) fn read(root: &Node, input: Input, max_tokens: Option<usize>, stop: &Node) -> Result<Self> {
        foreign_fields().try_for_each(|(key, off)| root.get(key).refuse_unless(&off))?;
        let fields: CommonFields = root.parse()?;
        let sampling = SamplingOptions {
            temperature: fields.temperature.map(|Number(temperature)| temperature),
            // The engine takes no `top_p` of 0. The smallest that it takes also keeps only the best token.
            top_p: fields.top_p.map(|Number(top_p)| top_p.max(f32::MIN_POSITIVE)),
            top_k: fields.top_k.map(|TopK(top_k)| top_k),
            min_p: fields.min_p.map(|Number(min_p)| min_p),
        };
        let bias = |(key, bias): (String, Option<Number<_, _>>)| {
            let id = key.parse().map_err(|_| root.get("logit_bias").bad("an object whose keys are token ids"))?;
            Ok((id, bias.map_or(0.0, |Number(bias)| bias)))
        };
        let penalties = Penalties {
            repetition: fields.repetition_penalty.or(fields.repeat_penalty).map(|RepetitionPenalty(penalty)| penalty),
            frequency: fields.frequency_penalty.map_or(0.0, |Number(penalty)| penalty),
            presence: fields.presence_penalty.map_or(0.0, |Number(penalty)| penalty),
            bias: fields.logit_bias.into_iter().flatten().map(bias).collect::<Result<_>>()?,
        };
        Ok(Self {
            model: fields.model,
            input,
            stream: fields.stream == Some(true),
            choices: fields.n.map_or(1, |Count(choices)| choices),
            max_tokens,
            sampling,
            seed: fields.seed.and_then(|Seed(seed)| seed),
            penalties,
            stop: stops(stop)?,
            ignore_eos: fields.ignore_eos == Some(true),
            logprobs: None,
            scores_prompts: false,
            schema: None,
            cache_salt: fields.cache_salt.unwrap_or_default(),
        })
    }

    /// How many replies are asked for in all.
    pub(crate) fn replies(&self) -> usize {
        self.choices.saturating_mul(if let Input::Prompts(prompts) = &self.input { prompts.len() } else { 1 })
    }
}

/// The fields of other servers that would change the answer and are not implemented, each with the value that turns it
/// off.
fn foreign_fields() -> impl Iterator<Item = (&'static str, Value)> {
    let numbers = [
        ("best_of", 1),
        ("length_penalty", 1),
        ("typical_p", 1),
        ("tfs_z", 1),
        ("top_a", 0),
        ("mirostat", 0),
        ("min_tokens", 0),
        ("dry_multiplier", 0),
        ("xtc_probability", 0),
    ];
    let flags = [("use_beam_search", false), ("include_stop_str_in_output", false), ("skip_special_tokens", true)];
    let others = "stop_token_ids bad_words allowed_token_ids truncate_prompt_tokens prompt_logprobs grammar json_schema \
                  guided_json guided_regex guided_choice guided_grammar structured_outputs chat_template documents";
    let numbers = numbers.into_iter().map(|(key, off)| (key, json!(off)));
    numbers
        .chain(flags.map(|(key, off)| (key, json!(off))))
        .chain(others.split_whitespace().map(|key| (key, json!(""))))
}

/// A value of `top_k`. Clients of vLLM turn the filter off with -1, which becomes 0.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct TopK(usize);

impl TryFrom<Value> for TopK {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        if value == -1 { Ok(Self(0)) } else { Count::<0>::try_from(value).map(|Count(count)| Self(count)) }
    }
}

/// A value of `seed`, which may be signed. Clients of llama.cpp and vLLM ask for a random seed with -1.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Seed(Option<u64>);

impl TryFrom<Value> for Seed {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let bits = value.as_u64().or(value.as_i64().map(i64::cast_unsigned));
        bits.map(|bits| Self((value != -1).then_some(bits))).ok_or("a whole number of up to 64 bits")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct RepetitionPenalty(f32);

impl TryFrom<Value> for RepetitionPenalty {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        number_in(&value, 0.01..=100.0).map(Self)
    }
}

fn stops(node: &Node) -> Result<Vec<String>> {
    let stops = node.one_or_many();
    if stops.len() > MAX_STOPS {
        return Err(node.bad(format_args!("at most {MAX_STOPS} strings")));
    }
    let stop = |stop: &Node| match stop.parse::<&str>()? {
        text if text.len() <= MAX_STOP_BYTES => Ok(text.to_owned()),
        _ => Err(stop.bad(format_args!("a string of at most {MAX_STOP_BYTES} bytes"))),
    };
    // Some clients send an empty string for a setting that has been left blank.
    stops.iter().filter(|stop| stop.value != "").map(stop).collect()
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Format {
    r#type: FormatType,
}

#[derive(Deserialize)]
#[serde(variant_identifier, rename_all = "snake_case", expecting = "a string")]
enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
}

/// Reads a response format. `details` is the object that has its `schema` and `description`, which may be `format`
/// itself.
pub(crate) fn schema(format: &Node, details: &Node, is_strict: bool) -> Result<Option<Schema>> {
    let json = match format.parse::<Option<Format>>()?.map(|format| format.r#type) {
        None | Some(FormatType::Text) => return Ok(None),
        Some(FormatType::JsonObject) => json!({"type": "object"}),
        Some(FormatType::JsonSchema) => {
            let schema = details.get("schema");
            let mut json = Value::from(schema.parse::<Map<String, Value>>()?);
            // The model is shown only the schema, so the format's description has to go within that.
            let (about, own) = (details.value["description"].as_str(), schema.value["description"].as_str());
            if let Some(about) = about.filter(|&about| !about.is_empty() && own != Some(about)) {
                json["description"] = own.map_or_else(|| about.into(), |own| format!("{about}{GAP}{own}")).into();
            }
            json
        }
    };
    Ok(Some(Schema { json, path: format.path.clone(), is_strict }))
}
