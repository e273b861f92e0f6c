//! The keys of RoPE, the rotary position embedding, and its frequencies: plain, linear, YaRN and llama3.

use std::f64::consts::TAU;

use serde_json::Value;

use super::ConfigError;
use super::Keys;
use super::kinds::{Flag, POSITIONS, Real};

pub(super) const KEYS: &str = "
    rope_theta rope_scaling rope_parameters original_max_position_embeddings partial_rotary_factor
    rope_interleave rope_interleaved rope_traditional";

/// The keys of `rope_scaling` and `rope_parameters`.
pub(super) const SCALING_KEYS: &str = "
    rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings
    beta_fast beta_slow mscale mscale_all_dim attention_factor attn_factor truncate
    low_freq_factor high_freq_factor mrope_section";

const ATTN_FACTOR: &str = "rope_scaling.attn_factor";

const POSITIVE: Real = Real(1e-6..=1e6);
const THETA: Real = Real(2.0..=1e15);
const MSCALE: Real = Real(0.0..=100.0);

/// A rotary position embedding. At position `t`, pair `i` turns by `t * frequencies[i]` radians and is multiplied by
/// `amplitude`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The frequency of each pair of rotated values.
    pub frequencies: Vec<f64>,
    pub amplitude: f64,
}

/// The part of RoPE that GQA and MLA read alike. They differ in where YaRN's gain goes.
pub(crate) struct RopeKeys {
    frequencies: Vec<f64>,
    scaling: Option<Scaling>,
    factor: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Scaling {
    Linear,
    Llama3,
    Yarn,
}

impl RopeKeys {
    /// Reads the frequencies for `width` rotated values.
    pub(crate) fn read(keys: &mut Keys, width: usize, max_positions: usize) -> Result<Self, ConfigError> {
        refuse_variants(keys)?;
        let theta = keys.assume("rope_theta", THETA, 10000.0)?;
        let plain: Vec<f64> = (0..width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / width as f64)).collect();
        if keys.peek("rope_scaling").is_none() {
            return Ok(Self { frequencies: plain, scaling: None, factor: 1.0 });
        }

        let kinds = [("linear", Scaling::Linear), ("llama3", Scaling::Llama3), ("yarn", Scaling::Yarn)];
        let scaling = keys.choice("rope_scaling.rope_type", &kinds, None)?;
        if scaling != Scaling::Yarn {
            keys.only(ATTN_FACTOR, 1)?;
        }
        let factor = keys.required("rope_scaling.factor", POSITIVE)?;
        // Every scaling blends each frequency with that frequency slowed by `factor`; this is the slow one's share.
        let shares = match scaling {
            Scaling::Linear => vec![1.0; plain.len()],
            Scaling::Llama3 => llama3_shares(keys, &plain, max_positions)?,
            Scaling::Yarn => yarn_shares(keys, width, theta, max_positions)?,
        };
        let frequencies = plain.iter().zip(shares).map(|(plain, slow)| plain * (1.0 - slow + slow / factor)).collect();
        Ok(Self { frequencies, scaling: Some(scaling), factor })
    }

    /// The rotation for GQA, which carries all of YaRN's gain.
    pub(crate) fn for_gqa(self, keys: &mut Keys) -> Result<Rope, ConfigError> {
        only_pairing(keys, false)?;
        if self.scaling != Some(Scaling::Yarn) {
            return Ok(Rope { frequencies: self.frequencies, amplitude: 1.0 });
        }
        let mscale = keys.or("rope_scaling.mscale", MSCALE, 0.0)?;
        let all_dim = keys.or("rope_scaling.mscale_all_dim", MSCALE, 0.0)?;
        // transformers heeds these two only when both are set.
        let derived =
            if mscale > 0.0 && all_dim > 0.0 { self.gain(mscale) / self.gain(all_dim) } else { self.gain(1.0) };
        Ok(Rope { frequencies: self.frequencies, amplitude: yarn_amplitude(keys, derived)? })
    }

    /// The rotation for MLA, and the gain that multiplies its attention scores.
    pub(crate) fn for_mla(self, keys: &mut Keys) -> Result<(Rope, f64), ConfigError> {
        only_pairing(keys, true)?;
        let all_dim = match self.scaling {
            Some(_) => self.gain(keys.or("rope_scaling.mscale_all_dim", MSCALE, 0.0)?),
            None => 1.0,
        };
        let amplitude = if self.scaling == Some(Scaling::Yarn) {
            let derived = self.gain(keys.or("rope_scaling.mscale", MSCALE, 1.0)?) / all_dim;
            yarn_amplitude(keys, derived)?
        } else {
            1.0
        };
        Ok((Rope { frequencies: self.frequencies, amplitude }, all_dim * all_dim))
    }

    fn gain(&self, mscale: f64) -> f64 {
        1.0 + 0.1 * mscale * self.factor.max(1.0).ln()
    }
}

/// YaRN's amplitude, which is `derived` from the scaling factor unless a key changes it.
///
/// transformers' `attention_factor` replaces the amplitude. vLLM's `attn_factor` multiplies it, and transformers
/// ignores that key. dsc follows vLLM, because DeepSeek-R1-0528-Qwen3-8B sets `attn_factor` to the exact reciprocal of
/// `derived`, which makes sense only as a multiplier.
fn yarn_amplitude(keys: &mut Keys, derived: f64) -> Result<f64, ConfigError> {
    let stated = keys.optional("rope_scaling.attention_factor", POSITIVE)?;
    if keys.only(ATTN_FACTOR, 1).is_ok() {
        return Ok(stated.unwrap_or(derived));
    }
    keys.ensure(stated.is_none(), ATTN_FACTOR, "left out when `attention_factor` is set, as both set the amplitude")?;
    Ok(derived * keys.required(ATTN_FACTOR, POSITIVE)?)
}

/// The rotations of windowed attention: a plain one for layers that have only a window, and one with its own base and
/// with YaRN for the others. Neither has a gain.
///
/// Each step is rounded to f32 as in DeepSeek's code, because a million positions magnify a frequency's last bit.
pub(crate) fn window_and_compressed(
    keys: &mut Keys,
    width: usize,
    max_positions: usize,
) -> Result<[Rope; 2], ConfigError> {
    refuse_variants(keys)?;
    only_pairing(keys, true)?;
    let plain = |theta: f64| -> Vec<f32> {
        // Platforms disagree on the last bit of an f32 power, so an f64 one is rounded.
        let power = |exponent: f32| f64::from(theta as f32).powf(exponent.into()) as f32;
        (0..width / 2).map(|pair| 1.0 / power((2 * pair) as f32 / width as f32)).collect()
    };
    let window = plain(keys.assume("rope_theta", THETA, 10000.0)?);
    let theta = keys.assume("compress_rope_theta", THETA, 160000.0)?;
    let mut compressed = plain(theta);
    if keys.peek("rope_scaling").is_some() {
        keys.choice("rope_scaling.rope_type", &[("yarn", ())], None)?;
        keys.only("rope_scaling.attention_factor", 1)?;
        keys.only(ATTN_FACTOR, 1)?;
        keys.only("rope_scaling.mscale", Value::Null)?;
        keys.only("rope_scaling.mscale_all_dim", Value::Null)?;
        let factor = keys.required("rope_scaling.factor", POSITIVE)? as f32;
        let (low, high) = yarn_range(keys, width, theta, max_positions)?;
        for (pair, frequency) in compressed.iter_mut().enumerate() {
            let fast = 1.0 - ((pair as f32 - low as f32) / (high - low).max(0.001) as f32).clamp(0.0, 1.0);
            *frequency = *frequency / factor * (1.0 - fast) + *frequency * fast;
        }
    }
    Ok([window, compressed]
        .map(|table| Rope { frequencies: table.into_iter().map(f64::from).collect(), amplitude: 1.0 }))
}

fn refuse_variants(keys: &Keys) -> Result<(), ConfigError> {
    keys.only("partial_rotary_factor", 1)?;
    keys.only("rope_scaling.mrope_section", Value::Null)
}

/// Refuses another pairing than the family's. Libraries have three names for the switch between interleaved and
/// half-split pairs.
fn only_pairing(keys: &Keys, interleaved: bool) -> Result<(), ConfigError> {
    ["rope_interleave", "rope_interleaved", "rope_traditional"].iter().try_for_each(|key| keys.only(key, interleaved))
}

/// The context that the model was trained on before it was stretched.
fn original_length(keys: &mut Keys, max_positions: usize) -> Result<f64, ConfigError> {
    const KEY: &str = "rope_scaling.original_max_position_embeddings";
    let outer = keys.optional("original_max_position_embeddings", POSITIONS)?;
    let length = keys.assume(KEY, POSITIONS, outer.unwrap_or(max_positions))?;
    keys.ensure(outer.is_none_or(|outer| outer == length), KEY, "equal to the top-level key of that name")?;
    Ok(length as f64)
}

/// Each pair's share of the slow frequency, by the number of turns that it makes in the original context.
fn llama3_shares(keys: &mut Keys, plain: &[f64], max_positions: usize) -> Result<Vec<f64>, ConfigError> {
    let length = original_length(keys, max_positions)?;
    let low = keys.required("rope_scaling.low_freq_factor", POSITIVE)?;
    let high = keys.required("rope_scaling.high_freq_factor", POSITIVE)?;
    keys.ensure(high > low, "rope_scaling.high_freq_factor", format!("more than `low_freq_factor` ({low})"))?;
    Ok(plain.iter().map(|frequency| 1.0 - ramp(length * frequency / TAU, low, high)).collect())
}

/// Each pair's share of the slow frequency, which rises with the pair's index.
fn yarn_shares(keys: &mut Keys, width: usize, theta: f64, max_positions: usize) -> Result<Vec<f64>, ConfigError> {
    let (low, high) = yarn_range(keys, width, theta, max_positions)?;
    let high = if high == low { high + 0.001 } else { high };
    Ok((0..width / 2).map(|pair| ramp(pair as f64, low, high)).collect())
}

/// The pairs that make `beta_fast` and `beta_slow` turns in the original context.
fn yarn_range(keys: &mut Keys, width: usize, theta: f64, max_positions: usize) -> Result<(f64, f64), ConfigError> {
    let length = original_length(keys, max_positions)?;
    let fast = keys.or("rope_scaling.beta_fast", POSITIVE, 32.0)?;
    let slow = keys.or("rope_scaling.beta_slow", POSITIVE, 1.0)?;
    keys.ensure(fast >= slow, "rope_scaling.beta_fast", format!("at least `beta_slow` ({slow})"))?;

    let pair_making = |turns: f64| width as f64 * (length / (TAU * turns)).ln() / (2.0 * theta.ln());
    let (mut low, mut high) = (pair_making(fast), pair_making(slow));
    if keys.or("rope_scaling.truncate", Flag, true)? {
        (low, high) = (low.floor(), high.ceil());
    }
    // The reference implementation clamps to the index of the last value, not to that of the last pair.
    Ok((low.max(0.0), high.min((width - 1) as f64)))
}

fn ramp(x: f64, from: f64, to: f64) -> f64 {
    ((x - from) / (to - from)).clamp(0.0, 1.0)
}
