//! DeepSeek-V4.1: hyper-connections around sparse attention and a mixture of experts, with Engram before some layers.
//!
//! Every layer attends to a sliding window of its own. Most also attend to a selection of compressed entries, which
//! few layers write and few select from.
//!
//! An absent size or constant takes the released model's value. Lists may go on past the last layer, for draft layers
//! or because `num_hidden_layers` was lowered; what lies there is dropped, from the canonical form too.

mod engram;
mod engram_config;
mod gguf;
mod maths;
mod multipliers;
mod schedule;
mod spans;
mod tower;

use std::sync::Arc;

use dsc_ir::Program;

pub use self::engram::FOLDED_IDS;
pub use self::engram_config::{EngramConfig, EngramTable};
use self::schedule::Schedule;
pub use self::schedule::{Candidates, LayerMode};
use crate::architecture::Network;
use crate::blocks::{
    CLAMPED_MOE_KEYS, DEEPSEEK_MOE_KEYS, DeepseekMoe, HYPER_KEYS, HyperConfig, MOE_KEYS, WINDOW_KEYS, WindowConfig,
    unify_expert_count,
};
use crate::builder::ModelBuilder;
use crate::drafter::{DSPARK_KEYS, Offer};
use crate::family::{Defaults, Dimensions, Family, ModelType, ReadResult, builtin};
use crate::keys::Keys;
use crate::keys::kinds::{LAYERS, Size};
use crate::keys::quantization::ensure_whole_groups;
use crate::tensors::{Convention, FoldedTokens};
use crate::tower::{TOWER_KEYS, TowerOffer};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        // The release's `text_config` has the second name.
        names: &["deepseek_v41", "deepseek_v41_text"],
        defaults: Defaults { vocab: 129280, hidden: 5120, layers: 40, max_positions: 1 << 20, norm_eps: 1e-20 },
        chat_format: Some("deepseek_v41"),
        translate: unify_expert_count,
        read,
    }],
    keys: &[
        HYPER_KEYS,
        WINDOW_KEYS,
        MOE_KEYS,
        DEEPSEEK_MOE_KEYS,
        CLAMPED_MOE_KEYS,
        schedule::KEYS,
        engram_config::KEYS,
        DSPARK_KEYS,
        TOWER_KEYS,
    ],
    width_key: "moe_intermediate_size",
    convention: Convention::DEEPSEEK,
    gguf: &gguf::DIALECT,
    builtins: &[builtin!(
        "deepseek-v4.1-flash",
        "DeepSeek-V4.1-Flash: reads images, FP8 and FP4 weights, 13 GB read per token, 501 GB"
    )],
};

/// The prefixes of the tensors of the vision tower and the drafter, which go unread if those are left out.
const UNUSED_TENSORS: [&str; 4] = ["vision.", "aligner.", "image_", "mtp."];

/// The allowed values of a layer's number, which counts from 0.
const LAYER_ID: Size = LAYERS.or_zero();

/// The layers of DeepSeek-V4.1's text model.
#[derive(Clone, Debug, PartialEq)]
pub struct DeepseekV41 {
    pub streams: HyperConfig,
    pub attention: WindowConfig,
    pub moe: DeepseekMoe,
    /// What each layer attends to.
    pub layers: Vec<LayerMode>,
    /// The Engram tables, or `None` if no layer has one.
    pub engram: Option<EngramConfig>,
    /// The sizes of the pool of candidates, which is present if, and only if, a layer picks one.
    pub candidates: Option<Candidates>,
}

fn read(keys: &mut Keys, model: Dimensions) -> ReadResult {
    let schedule = Schedule::read(keys, model.layers)?;
    let attention = WindowConfig::read(keys, 1280, 32, model.max_positions)?;
    let candidates =
        schedule.candidate_source().map(|layer| Candidates::read(keys, layer, attention.selected)).transpose()?;
    let mut moe = DeepseekMoe::read_clamped(keys, model, 384, 2304)?;
    // DeepSeek's code for this generation does not normalise the weight of a single expert.
    moe.router.normalize &= moe.router.chosen > 1;
    let engram = EngramConfig::read(keys, model.vocab, model.layers)?;
    if let (Some(_), Some(engram)) = (model.quantization, &engram) {
        ensure_whole_groups(keys, "engram_head_dim", engram.head_dim, "FP8 tables")?;
    }
    let streams = HyperConfig::read(keys)?;
    Ok(Arc::new(DeepseekV41 { streams, attention, moe, layers: schedule.modes(keys)?, engram, candidates }))
}

impl Network for DeepseekV41 {
    fn build(&self, builder: ModelBuilder) -> Program {
        let (successor, sizes) = (builder.successor(), builder.architecture.tower);
        let text = maths::build(builder, self);
        match &sizes {
            Some(sizes) => tower::build(successor(text), sizes),
            None => text,
        }
    }

    fn tower(&self) -> Option<TowerOffer> {
        Some(tower::OFFER)
    }

    fn drafters(&self, _: usize) -> Vec<Offer> {
        vec![Offer::Dspark { experts: [self.moe.router.experts, self.moe.router.chosen] }]
    }

    /// Drops the tensors of the tower and the drafter, and `bias_vl`, which routes only image tokens.
    fn drop_spare(&self, unread: &mut Vec<&str>) {
        unread
            .retain(|name| !name.ends_with(".bias_vl") && !UNUSED_TENSORS.iter().any(|start| name.starts_with(start)));
    }

    fn folded_tokens(&self) -> Option<FoldedTokens> {
        self.engram.as_ref().map(|engram| FoldedTokens { name: FOLDED_IDS, distinct: engram.folded_vocab })
    }
}
