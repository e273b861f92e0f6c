//! IBM's Granite MoE: GQA and a mixture of experts in every layer, with four constant multipliers.

mod gguf;

use std::sync::Arc;

use dsc_ir::Program;

use crate::architecture::{Network, refuse_sliding_window};
use crate::blocks::{
    Decoder, GQA_KEYS, Gqa, GqaDefaults, MOE_KEYS, Multipliers, Router, Scoring, Swiglu, routed_experts,
};
use crate::builder::ModelBuilder;
use crate::family::{Defaults, Dimensions, Family, ModelType, ReadResult, builtin};
use crate::keys::kinds::{EXPERTS, FFN_WIDTH, Flag, Real};
use crate::keys::{Keys, per_layer};
use crate::tensors::{Convention, StackedNames};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        names: &["granitemoe"],
        defaults: Defaults { vocab: 32000, hidden: 4096, layers: 32, max_positions: 2048, norm_eps: 1e-6 },
        chat_format: None,
        translate: per_layer::full_attention,
        read,
    }],
    keys: &[
        GQA_KEYS,
        MOE_KEYS,
        "intermediate_size num_local_experts",
        "embedding_multiplier attention_multiplier residual_multiplier logits_scaling",
    ],
    width_key: "intermediate_size",
    convention: Convention::TRANSFORMERS,
    gguf: &gguf::DIALECT,
    builtins: &[builtin!(
        "granite-3.1-1b-a400m",
        "Granite 3.1, a small mixture of experts tuned for chat: 1.3B weights, 0.4B used per token, 2.7 GB"
    )],
};

const MULTIPLIER: Real = Real(1e-6..=1e6);

#[derive(Debug)]
struct GraniteMoe {
    attention: Gqa,
    router: Router,
    expert: Swiglu,
    multipliers: Multipliers,
}

fn read(keys: &mut Keys, model: Dimensions) -> ReadResult {
    refuse_sliding_window(keys, model.max_positions)?;
    let plain = Gqa::read(keys, model, GqaDefaults::default())?;
    let bias = keys.or("attention_bias", Flag, false)?;
    // This replaces 1 / sqrt(head_dim), and does not multiply it.
    let softmax_scale = keys.assume("attention_multiplier", MULTIPLIER, 1.0)?;

    let experts = keys.assume("num_local_experts", EXPERTS, 8)?;
    let chosen = Router::read_chosen(keys, ("num_local_experts", experts), 2, model.layers)?;
    // Granite takes a softmax of the best logits. A softmax of all, normalised over the best, is the same.
    let router =
        Router { experts, chosen, scoring: Scoring::Softmax, bias: None, groups: None, normalize: true, scale: 1.0 };

    Ok(Arc::new(GraniteMoe {
        attention: Gqa { qkv_bias: bias, output_bias: bias, softmax_scale, ..plain },
        router,
        expert: Swiglu::new(keys.assume("intermediate_size", FFN_WIDTH, 11008)?),
        multipliers: Multipliers {
            embedding: keys.assume("embedding_multiplier", MULTIPLIER, 1.0)?,
            residual: keys.assume("residual_multiplier", MULTIPLIER, 1.0)?,
            logits: keys.assume("logits_scaling", MULTIPLIER, 1.0)?.recip(),
        },
    }))
}

impl Network for GraniteMoe {
    fn build(&self, builder: ModelBuilder) -> Program {
        let model = builder.architecture;
        // IBM's releases stack their experts too, but under other names than transformers 5 gives them.
        let (router, stacked) = match (model.layout.stacked_experts, model.layout.gguf) {
            (true, _) => ("router", Some(StackedNames::TRANSFORMERS)),
            (false, Some(_)) => ("router", None),
            (false, None) => {
                ("router.layer", Some(StackedNames { gate_up: "input_linear.weight", down: "output_linear.weight" }))
            }
        };
        let mut decoder = Decoder::embed(builder, &self.attention.rope, self.multipliers);
        for layer in 0..model.layers {
            decoder.attention(layer, |scope, h, rotation| self.attention.apply(scope, h, rotation, model.norm_eps));
            decoder.feed_forward(layer, "moe", |scope, h| {
                let scope = scope.at("block_sparse_moe");
                let routing = self.router.route(&scope.at(router), h);
                routed_experts(&scope, h, routing, (self.router.experts, self.expert), stacked)
            });
        }
        decoder.head()
    }
}
