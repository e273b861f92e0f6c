//! Reads a checkpoint's `generation_config.json`: where a reply ends, and how to sample unless told otherwise.

mod bans;

use serde_json::Value;

pub use self::bans::Bans;
use crate::files::{ConfigFile, TextFiles, one_or_many};
use crate::{Error, Tokenizer};

/// Keys by which transformers or vLLM would choose other tokens than we do, each with any number that turns it off.
const UNSUPPORTED_KEYS: [(&str, Option<f64>); 20] = [
    ("num_beams", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("guidance_scale", Some(1.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("sequence_bias", None),
    ("forced_bos_token_id", None),
    ("force_words_ids", None),
    ("constraints", None),
    ("exponential_decay_length_penalty", None),
    ("dola_layers", None),
    ("token_healing", None),
    ("watermarking_config", None),
    ("typical_p", Some(1.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("top_h", None),
    ("presence_penalty", Some(0.0)),
    ("frequency_penalty", Some(0.0)),
    ("max_new_tokens", None),
];

/// The sampling settings that the user chose. They apply in the order of the fields.
///
/// Setting any field turns sampling on. Fields that are not set take the checkpoint's defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingOptions {
    /// Divides the logits. 0 is greedy, with ties going to the lower id.
    pub temperature: Option<f32>,
    /// Keeps this many of the best tokens. 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest best tokens whose probabilities add up to this. 1 keeps all.
    pub top_p: Option<f32>,
    /// Keeps the tokens that are at least this fraction as likely as the best. 0 keeps all.
    pub min_p: Option<f32>,
}

/// The sampling settings, with every default filled in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingSettings {
    /// Divides the logits. 0 is greedy, with ties going to the lower id.
    pub temperature: f32,
    /// Keeps this many of the best tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probabilities add up to this. 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this fraction as likely as the best. 0 keeps all.
    pub min_p: f32,
}

impl SamplingSettings {
    /// Greedy sampling, which always takes the best token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

    /// Whether the temperature is 0, so that the seed plays no part.
    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    fn validate(&self) -> Result<(), Error> {
        let Self { temperature, top_p, min_p, .. } = *self;
        let check =
            |name, found, valid: bool, expected| valid.then_some(()).ok_or(Error::Setting { name, found, expected });
        check("temperature", temperature, (0.0..f32::INFINITY).contains(&temperature), "finite and 0 or more")?;
        check("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "above 0 and at most 1")?;
        check("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1")
    }
}

/// A checkpoint's end tokens and sampling defaults. The default value has no end tokens and is greedy.
#[derive(Clone, Debug, Default)]
pub struct GenerationConfig {
    end_tokens: Vec<u32>,
    stop_strings: Vec<String>,
    bans: Bans,
    file: ConfigFile,
}

impl GenerationConfig {
    /// Reads `config.json` and `generation_config.json`, either of which may be absent.
    ///
    /// `tokenizer_config.json` spells its end token as text, so that one counts only when `tokenizer` is given.
    pub fn open(files: &TextFiles, tokenizer: Option<&Tokenizer>) -> Result<Self, Error> {
        let model = ConfigFile::open(files, "config.json")?;
        let file = ConfigFile::open(files, "generation_config.json")?;
        let mut end_tokens = tokenizer.map_or(Vec::new(), |tokenizer| tokenizer.end_tokens().to_vec());
        for (config, key) in [(&model, "eos_token_id"), (&model, "text_config.eos_token_id"), (&file, "eos_token_id")] {
            end_tokens.extend(config.read(key, "a token id or a list of them", token_ids)?.unwrap_or_default());
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(String::from);
        let texts = |value| one_or_many(value).iter().map(text).collect();
        let stop_strings = file.read("stop_strings", "a string that is not empty, or a list of them", texts)?;
        Ok(Self { end_tokens, stop_strings: stop_strings.unwrap_or_default(), bans: Bans::read(&file)?, file })
    }

    /// The ids that end a reply, in ascending order.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The strings that end a reply, beside those of its request.
    pub fn stop_strings(&self) -> &[String] {
        &self.stop_strings
    }

    /// The rules that keep some tokens from being drawn.
    pub fn bans(&self) -> &Bans {
        &self.bans
    }

    /// The checkpoint's repetition penalty, which holds in greedy decoding too. It is 1 if there is none.
    pub fn repetition_penalty(&self) -> Result<f32, Error> {
        let penalty = |value: &Value| Some(value.as_f64()? as f32).filter(|&it| it > 0.0 && it.is_finite());
        Ok(self.file.read("repetition_penalty", "a number above 0", penalty)?.unwrap_or(1.0))
    }

    /// The user's options, with the checkpoint's defaults for the rest.
    ///
    /// Decoding is greedy unless the checkpoint sets `do_sample` or the user sets any option. A filter that
    /// neither names is off. A default is read only if it is needed, so an option can stand in for a bad one.
    pub fn sampling(&self, options: &SamplingOptions) -> Result<SamplingSettings, Error> {
        if *options == SamplingOptions::default()
            && self.file.read("do_sample", "true or false", Value::as_bool)? != Some(true)
        {
            return Ok(SamplingSettings::GREEDY);
        }
        let SamplingOptions { temperature, top_k, top_p, min_p } = *options;
        let mut settings = SamplingSettings {
            temperature: temperature.unwrap_or(1.0),
            top_k: top_k.unwrap_or(0),
            top_p: top_p.unwrap_or(1.0),
            min_p: min_p.unwrap_or(0.0),
        };
        settings.validate()?;
        if settings.is_greedy() {
            return Ok(SamplingSettings::GREEDY);
        }
        for (key, option, setting) in [
            ("temperature", temperature, &mut settings.temperature),
            ("top_p", top_p, &mut settings.top_p),
            ("min_p", min_p, &mut settings.min_p),
        ] {
            if option.is_none()
                && let Some(default) = self.file.read(key, "a number", Value::as_f64)?
            {
                *setting = default as f32;
            }
        }
        if top_k.is_none() {
            // Files written for vLLM turn the filter off with -1.
            let count = |value: &Value| if value == -1 { Some(0) } else { whole_number(value) };
            settings.top_k = self.file.read("top_k", "a whole number, or 0 for no limit", count)?.unwrap_or(0) as usize;
        }
        match settings.validate() {
            Err(Error::Setting { name, expected, .. }) => Err(self.file.bad(name, expected)),
            other => other.map(|()| settings),
        }
    }

    /// Keys of `generation_config.json` that are in force but are not implemented, for the caller to warn about.
    pub fn unsupported_keys(&self) -> impl Iterator<Item = &'static str> {
        let is_on = |&&(key, off): &&(&str, Option<f64>)| match self.file.get(key) {
            None | Some(Value::Bool(false)) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(value) => off.is_none() || value.as_f64() != off,
        };
        UNSUPPORTED_KEYS.iter().filter(is_on).map(|&(key, _)| key)
    }
}

fn token_ids(value: &Value) -> Option<Vec<u32>> {
    one_or_many(value).iter().map(whole_number).collect()
}

/// Reads a whole number, which may be written `2.0` as well as `2`.
fn whole_number(value: &Value) -> Option<u32> {
    let number = value.as_f64()?;
    (f64::from(number as u32) == number).then_some(number as u32)
}
