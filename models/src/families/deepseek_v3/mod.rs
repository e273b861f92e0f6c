//! DeepSeek-V2, V3 and V3.2, and Kimi-K2: MLA in every layer, and DeepSeekMoE after the first dense layers.
//!
//! V3 changed V2's router, and V3.2 added an indexer. Kimi-K2 is V3 under another `model_type`.

mod config;
mod gguf;
mod mtp;

use dsc_ir::Program;

use self::config::Generation::{V2, V3, V32};
use crate::architecture::Network;
use crate::blocks::{DEEPSEEK_MOE_KEYS, Decoder, DeepseekMoe, MLA_KEYS, MOE_KEYS, Mla, Multipliers, Swiglu};
use crate::builder::ModelBuilder;
use crate::drafter::Offer;
use crate::family::{Defaults, Family, ModelType, builtin};
use crate::tensors::Convention;

pub(super) const FAMILY: Family = Family {
    model_types: &[
        ModelType {
            names: &["deepseek_v2"],
            defaults: Defaults { vocab: 102400, hidden: 4096, layers: 32, max_positions: 2048, norm_eps: 1e-6 },
            chat_format: None,
            translate: |map, file| V2.translate(map, file),
            read: |keys, model| V2.read(keys, model),
        },
        DEEPSEEK_V3,
        ModelType {
            names: &["deepseek_v32"],
            defaults: Defaults { max_positions: 163840, ..DEEPSEEK_V3.defaults },
            chat_format: Some("deepseek_v32"),
            translate: |map, file| V32.translate(map, file),
            read: |keys, model| V32.read(keys, model),
        },
        ModelType { names: &["kimi_k2"], ..DEEPSEEK_V3 },
    ],
    keys: &["intermediate_size", MLA_KEYS, MOE_KEYS, DEEPSEEK_MOE_KEYS],
    width_key: "intermediate_size",
    convention: Convention::TRANSFORMERS,
    gguf: &gguf::DIALECT,
    builtins: &[
        builtin!("deepseek-r1", "DeepSeek-R1, V3 trained to reason: 671B weights in FP8, 37B used per token, 673 GB"),
        builtin!("deepseek-v2", "DeepSeek-V2, base model: 236B weights, 21B used per token, 471 GB"),
        builtin!("deepseek-v2-lite", "DeepSeek-V2-Lite, base model: 15.7B weights, 2.4B used per token, 31 GB"),
        builtin!(
            "deepseek-v2-lite-chat",
            "DeepSeek-V2-Lite, tuned for chat: 15.7B weights, 2.4B used per token, 31 GB"
        ),
        builtin!("deepseek-v3", "DeepSeek-V3: 671B weights in FP8, 37B used per token, 673 GB"),
        builtin!("deepseek-v3.2", "DeepSeek-V3.2, V3 with sparse attention: 672B weights in FP8, 674 GB"),
    ],
};

const DEEPSEEK_V3: ModelType = ModelType {
    names: &["deepseek_v3"],
    defaults: Defaults { vocab: 129280, hidden: 7168, layers: 61, max_positions: 4096, norm_eps: 1e-6 },
    chat_format: None,
    translate: |map, file| V3.translate(map, file),
    read: |keys, model| V3.read(keys, model),
};

/// The layers of any model of this family.
#[derive(Clone, Debug, PartialEq)]
pub struct DeepseekV3 {
    pub attention: Mla,
    /// The feed-forward network of the layers that have no experts.
    pub dense: Swiglu,
    moe: Option<DeepseekMoe>,
    first_moe_layer: usize,
    /// The period of the MoE layers. A layer has experts only if the period divides its number.
    moe_period: usize,
}

impl DeepseekV3 {
    /// The experts of this layer, or `None` if it is dense.
    pub fn moe_at(&self, layer: usize) -> Option<&DeepseekMoe> {
        self.moe.as_ref().filter(|_| layer >= self.first_moe_layer && layer.is_multiple_of(self.moe_period))
    }

    fn layer(&self, decoder: &mut Decoder, layer: usize) {
        let is_stacked = decoder.builder.architecture.layout.stacked_experts;
        decoder.attention(layer, |scope, h, rotation| self.attention.apply(scope, h, rotation));
        match self.moe_at(layer) {
            Some(moe) => decoder.feed_forward(layer, "moe", |scope, h| moe.apply(&scope.at("mlp"), h, is_stacked)),
            None => decoder.feed_forward(layer, "dense", |scope, h| self.dense.dense(&scope.at("mlp"), h, false)),
        }
    }
}

impl Network for DeepseekV3 {
    fn build(&self, builder: ModelBuilder) -> Program {
        let model = builder.architecture;
        let mut decoder = Decoder::embed(builder, &self.attention.rope, Multipliers::NONE);
        (0..model.layers).for_each(|layer| self.layer(&mut decoder, layer));
        if model.drafter.is_some() { mtp::build(decoder, self) } else { decoder.head() }
    }

    fn drafters(&self, layers: usize) -> Vec<Offer> {
        vec![Offer::Mtp { marker: format!("model.layers.{layers}.{}", mtp::MARKER) }]
    }

    fn drop_spare(&self, unread: &mut Vec<&str>) {
        let drafts: Vec<&str> = unread.iter().filter_map(|name| name.strip_suffix(mtp::MARKER)).collect();
        let is_copy =
            |name: &str| name.starts_with("model.layers.") && mtp::COPIES.iter().any(|end| name.ends_with(end));
        unread.retain(|name| !is_copy(name) && !drafts.iter().any(|layer| name.starts_with(layer)));
    }
}
