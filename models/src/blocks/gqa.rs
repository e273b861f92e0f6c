//! Grouped-query attention (GQA), of which multi-head attention is the case with a KV head for each query head.

use dsc_ir::Tensor;

use super::{Rotation, Scope, rms_norm};
use crate::family::Dimensions;
use crate::keys::kinds::{HEAD_DIM, HEADS};
use crate::keys::rope::RopeKeys;
use crate::keys::{ConfigError, Keys, Rope};

pub(crate) const GQA_KEYS: &str = "num_key_value_heads head_dim attention_bias";

/// The sizes and options of a GQA layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Gqa {
    pub heads: usize,
    /// The number of KV heads, which divides `heads`.
    pub kv_heads: usize,
    /// The width of a head, which is even. `heads * head_dim` need not be the hidden width.
    pub head_dim: usize,
    /// Whether the projections to queries, keys and values have a bias.
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each head's query and key pass through an RMSNorm before RoPE.
    pub qk_norm: bool,
    /// The factor on the attention scores.
    pub softmax_scale: f64,
    /// The RoPE, which turns whole heads in half-split pairs.
    pub rope: Rope,
    /// Whether GGUF's converter reorders the rows of queries and keys, so that RoPE's pairs are neighbours.
    pub is_interleaved_in_gguf: bool,
}

/// A family's defaults for absent keys. Where it has none, the value follows from the number of heads.
#[derive(Clone, Copy, Default)]
pub(crate) struct GqaDefaults {
    pub(crate) kv_heads: Option<usize>,
    pub(crate) head_dim: Option<usize>,
}

impl Gqa {
    /// Reads the sizes and RoPE. The result has no biases or norms, and the usual scale of `1 / sqrt(head_dim)`.
    pub(crate) fn read(keys: &mut Keys, model: Dimensions, defaults: GqaDefaults) -> Result<Self, ConfigError> {
        let (hidden, heads) = (model.hidden, keys.assume("num_attention_heads", HEADS, 32)?);
        // transformers cannot use a constant default unless it divides the heads.
        let usual = defaults.kv_heads.filter(|&count| heads.is_multiple_of(count)).unwrap_or(heads);
        let kv_heads = keys.nullable("num_key_value_heads", HEADS, heads, usual)?;
        let divisor = format!("a divisor of `num_attention_heads` ({heads})");
        keys.ensure(heads.is_multiple_of(kv_heads), "num_key_value_heads", divisor)?;

        let derivable = keys.peek("head_dim").is_some() || defaults.head_dim.is_some() || hidden.is_multiple_of(heads);
        let divisor = format!("a divisor of `hidden_size` ({hidden}) unless `head_dim` is set");
        keys.ensure(derivable, "num_attention_heads", divisor)?;
        let head_dim = keys.or("head_dim", HEAD_DIM, defaults.head_dim.unwrap_or(hidden / heads))?;
        let fits = head_dim.is_multiple_of(2) && HEAD_DIM.0.contains(&head_dim);
        keys.ensure(fits, "head_dim", format!("even and at most {}", HEAD_DIM.0.end()))?;

        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            qkv_bias: false,
            output_bias: false,
            qk_norm: false,
            softmax_scale: (head_dim as f64).powf(-0.5),
            rope: RopeKeys::read(keys, head_dim, model.max_positions)?.for_gqa(keys)?,
            is_interleaved_in_gguf: true,
        })
    }

    /// Attends from the token `h` to the KV cache, which this also writes. `eps` is for the QK norm.
    pub(crate) fn apply<'b>(
        &self,
        scope: &Scope<'_, 'b>,
        h: Tensor<'b>,
        rotation: Rotation<'b>,
        eps: f64,
    ) -> Tensor<'b> {
        let &Self { heads, kv_heads, head_dim, qkv_bias, .. } = self;
        let project =
            |name: &str, heads| scope.encoded(name).affine(h, heads * head_dim, qkv_bias).reshape(&[heads, head_dim]);
        let rotate = |norm: &str, x| {
            let x = if self.qk_norm { rms_norm(&scope.at(norm), x, eps) } else { x };
            if self.is_interleaved_in_gguf && scope.gguf().is_some() {
                rotation.interleaved(x)
            } else {
                rotation.half_split(x)
            }
        };

        let queries = rotate("q_norm", project("q_proj", heads));
        let keys = scope.cached(rotate("k_norm", project("k_proj", kv_heads)));
        let values = scope.cached(project("v_proj", kv_heads));
        let mixed = queries.attend(keys, values, self.softmax_scale as f32); // [heads, head_dim]
        scope.encoded("o_proj").affine(mixed.reshape(&[heads * head_dim]), h.width(), self.output_bias)
    }
}
