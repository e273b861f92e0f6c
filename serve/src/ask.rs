//! What a request asks for, whatever its protocol, and the fields that all protocols spell alike.

mod conversation;
mod images;
mod parts;
mod thinking;

use dsc_engine::Penalties;
use dsc_text::SamplingOptions;
use serde_json::{Value, json};

pub(crate) use self::conversation::{Chat, Tool, earlier_call, tool_name};
pub(crate) use self::images::{Images, content};
pub(crate) use self::parts::{document, joined_text, question, result, text_part, text_parts};
pub(crate) use self::thinking::{Switches, Wish};
use crate::error::Result;
use crate::field::Field;
pub(crate) use dsc_text::GAP;

/// Each token is compared with all of them, on the thread that runs the model.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;

/// What other servers take, and would change the answer: each with the value that turns it off.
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

pub(crate) struct Ask {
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
    pub(crate) logprobs: Option<usize>,
    /// Whether the tokens of the prompts get log-probabilities too.
    pub(crate) scores_prompts: bool,
    pub(crate) schema: Option<Schema>,
    /// Only requests with the same salt share prefixes. It is empty by default.
    pub(crate) cache_salt: String,
}

pub(crate) enum Input {
    Chat(Chat),
    Prompts(Vec<Prompt>),
}

pub(crate) enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    /// The reply is to go between these two texts.
    Infill {
        prefix: String,
        suffix: String,
    },
}

/// A JSON schema for the answer, and the field that gave it.
pub(crate) struct Schema {
    pub(crate) json: Value,
    pub(crate) place: String,
    /// Whether a part that cannot be enforced is an error. Otherwise it is only shown to the model.
    pub(crate) is_strict: bool,
}

impl Ask {
    /// How many replies are asked for in all.
    pub(crate) fn replies(&self) -> usize {
        self.choices.saturating_mul(if let Input::Prompts(prompts) = &self.input { prompts.len() } else { 1 })
    }

    /// Reads the common fields. `max_tokens` and `stop` are the protocol's own.
    pub(crate) fn read(root: &Field, input: Input, max_tokens: Option<usize>, stop: &Field) -> Result<Self> {
        foreign_fields().try_for_each(|(key, off)| root.get(key).refuse_unless(&off))?;
        let top_k = root.get("top_k");
        let sampling = SamplingOptions {
            temperature: root.get("temperature").number(0.0..=2.0)?,
            // That keeps the best token alone.
            top_p: root.get("top_p").number(0.0..=1.0)?.map(|top_p| top_p.max(f32::MIN_POSITIVE)),
            // Clients of vLLM turn the filter off with -1.
            top_k: if top_k.value == Some(&json!(-1)) { Some(0) } else { top_k.count(0..=usize::MAX)? },
            min_p: root.get("min_p").number(0.0..=1.0)?,
        };
        let seed = |value: &Value| {
            let bits = value.as_u64().or(value.as_i64().map(i64::cast_unsigned))?;
            Some((value != -1).then_some(bits))
        };
        Ok(Self {
            model: root.get("model").text()?.map(String::from),
            input,
            stream: root.get("stream").flag()? == Some(true),
            choices: root.get("n").count(1..=usize::MAX)?.unwrap_or(1),
            max_tokens,
            sampling,
            // Clients of llama.cpp and vLLM ask for a random seed with -1.
            seed: root.get("seed").read("a whole number of up to 64 bits", seed)?.flatten(),
            penalties: penalties(root)?,
            stop: stops(stop)?,
            ignore_eos: root.get("ignore_eos").flag()? == Some(true),
            logprobs: None,
            scores_prompts: false,
            schema: None,
            cache_salt: root.get("cache_salt").text()?.unwrap_or_default().into(),
        })
    }
}

fn penalties(root: &Field) -> Result<Penalties> {
    let biases = root.get("logit_bias").object()?;
    let bias = |key: &String| {
        let field = biases.get(key);
        let id = key.parse().map_err(|_| biases.bad("an object whose keys are token ids"))?;
        Ok((id, field.number(-100.0..=100.0)?.unwrap_or(0.0)))
    };
    Ok(Penalties {
        repetition: root.either("repetition_penalty", "repeat_penalty").number(0.01..=100.0)?,
        frequency: root.get("frequency_penalty").number(-2.0..=2.0)?.unwrap_or(0.0),
        presence: root.get("presence_penalty").number(-2.0..=2.0)?.unwrap_or(0.0),
        bias: biases
            .value
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(|map| map.keys())
            .map(bias)
            .collect::<Result<_>>()?,
    })
}

fn stops(field: &Field) -> Result<Vec<String>> {
    let stops = field.one_or_many();
    if stops.len() > MAX_STOPS {
        return Err(field.bad(format_args!("at most {MAX_STOPS} strings")));
    }
    let stop = |stop: &Field| match stop.as_str().filter(|text| text.len() <= MAX_STOP_BYTES) {
        Some(text) => Ok(text.to_owned()),
        None => Err(stop.bad(format_args!("a string of at most {MAX_STOP_BYTES} bytes"))),
    };
    // Some clients send an empty string for a setting that has been left blank.
    stops.iter().filter(|stop| stop.as_str() != Some("")).map(stop).collect()
}

/// Reads a format whose `type` is `text`, `json_object` or `json_schema`, and whose `schema` and `description` are in `stated`.
pub(crate) fn schema(format: &Field, stated: &Field, is_strict: bool) -> Result<Option<Schema>> {
    let (kind, schema) = (format.clone().object()?.get("type"), stated.get("schema"));
    let json = match kind.as_str() {
        _ if !format.is_given() => return Ok(None),
        Some("text") => return Ok(None),
        Some("json_object") => json!({"type": "object"}),
        Some("json_schema") => {
            let mut json =
                schema.value.filter(|json| json.is_object()).ok_or_else(|| schema.bad("a JSON schema"))?.clone();
            // The model is shown only the schema, so the format's description has to go within that.
            let (about, own) = (stated.get("description").as_str(), schema.get("description").as_str());
            if let Some(about) = about.filter(|&about| !about.is_empty() && own != Some(about)) {
                json["description"] = own.map_or_else(|| about.into(), |own| format!("{about}{GAP}{own}")).into();
            }
            json
        }
        _ => return Err(kind.bad("text, json_object or json_schema")),
    };
    Ok(Some(Schema { json, place: format.place.clone(), is_strict }))
}
