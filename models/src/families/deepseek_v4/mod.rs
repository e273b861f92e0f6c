//! DeepSeek-V4: hyper-connections around sliding-window attention and a mixture of experts.
//!
//! Most layers also attend to compressed entries that they pool themselves: to all of the coarse ones, or to a
//! selection of the fine ones. An absent size or constant takes V4-Flash's value.

mod drafters;
mod gguf;
mod maths;
mod transformers5;

use std::sync::Arc;

use dsc_ir::Program;
use serde_json::Value;

use crate::architecture::Network;
use crate::blocks::{
    CLAMPED_MOE_KEYS, DEEPSEEK_MOE_KEYS, DeepseekMoe, HYPER_KEYS, HyperConfig, MOE_KEYS, WINDOW_KEYS, WindowConfig,
    ensure_few_ratios,
};
use crate::builder::ModelBuilder;
use crate::drafter::{DSPARK_KEYS, Offer};
use crate::family::{Defaults, Dimensions, Family, ModelType, ReadResult, builtin};
use crate::keys::Keys;
use crate::keys::kinds::{LAYERS, List, SPAN};
use crate::keys::per_layer::refuse_untranslated;
use crate::tensors::{Convention, ExpertTable};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        names: &["deepseek_v4"],
        defaults: Defaults { vocab: 129280, hidden: 4096, layers: 43, max_positions: 1 << 20, norm_eps: 1e-6 },
        chat_format: Some("deepseek_v4"),
        translate: transformers5::translate,
        read,
    }],
    keys: &[
        HYPER_KEYS,
        WINDOW_KEYS,
        MOE_KEYS,
        DEEPSEEK_MOE_KEYS,
        CLAMPED_MOE_KEYS,
        DSPARK_KEYS,
        "num_hash_layers rope_parameters.main rope_parameters.compress",
        transformers5::KEYS,
        LATER_KEYS,
    ],
    width_key: "moe_intermediate_size",
    convention: Convention::DEEPSEEK,
    gguf: &gguf::DIALECT,
    builtins: &[builtin!(
        "deepseek-v4-flash",
        "DeepSeek-V4-Flash: 284B weights in FP8 and FP4, 13B used per token, 156 GB"
    )],
};

/// The keys that describe a later generation's maths, and so are refused.
const LATER_KEYS: &str = "kv_source_layer_ids index_source_layer_ids engram_layer_ids";

/// The name of a router's table of experts for each token id.
const EXPERT_TABLE: &str = "tid2eid";

/// The one ratio whose groups overlap, and whose entries an indexer selects from.
const INDEXED_RATIO: usize = 4;

/// The layers of DeepSeek-V4.
#[derive(Clone, Debug, PartialEq)]
pub struct DeepseekV4 {
    pub streams: HyperConfig,
    pub attention: WindowConfig,
    pub moe: DeepseekMoe,
    /// Each layer's compressor, or `None` for a layer that attends only to its window.
    pub compressors: Vec<Option<Compressor>>,
    /// The number of leading layers that use hash routing, in which a table gives each token's experts.
    pub hash_layers: usize,
}

/// How a layer pools positions into compressed entries.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Compressor {
    /// The number of positions for each entry.
    pub ratio: usize,
    /// Whether a query sees only the entries that an indexer selects. Such an entry also pools the group before its
    /// own.
    pub is_indexed: bool,
}

fn read(keys: &mut Keys, model: Dimensions) -> ReadResult {
    refuse_untranslated(keys, transformers5::KEYS)?;
    LATER_KEYS.split_whitespace().try_for_each(|key| keys.only(key, Value::Null))?;
    let mut ratios = keys.required("compress_ratios", List(SPAN.or_zero()))?;
    let expected = format!("a list with a ratio for each of {} layers", model.layers);
    keys.ensure(ratios.len() >= model.layers, "compress_ratios", expected)?;
    // Further ratios belong to draft layers.
    ratios.truncate(model.layers);
    keys.record("compress_ratios", ratios.clone());
    ensure_few_ratios(keys, &ratios)?;

    let compressor = |ratio| (ratio > 0).then_some(Compressor { ratio, is_indexed: ratio == INDEXED_RATIO });
    Ok(Arc::new(DeepseekV4 {
        moe: DeepseekMoe::read_clamped(keys, model, 256, 2048)?,
        streams: HyperConfig::read(keys)?,
        attention: WindowConfig::read(keys, 1024, 64, model.max_positions)?,
        compressors: ratios.into_iter().map(compressor).collect(),
        hash_layers: keys.assume("num_hash_layers", LAYERS.or_zero(), 3)?,
    }))
}

impl Network for DeepseekV4 {
    fn build(&self, builder: ModelBuilder) -> Program {
        maths::build(builder, self)
    }

    fn drafters(&self, _: usize) -> Vec<Offer> {
        let experts = [self.moe.router.experts, self.moe.router.chosen];
        vec![Offer::Dspark { experts }, Offer::Mtp { marker: "mtp.0.e_proj.weight".to_owned() }]
    }

    /// Drops the draft layers, which are under `mtp`.
    fn drop_spare(&self, unread: &mut Vec<&str>) {
        unread.retain(|name| !name.starts_with("mtp."));
    }

    fn expert_tables(&self) -> Vec<ExpertTable> {
        let experts = self.moe.router.experts;
        let table = |layer| ExpertTable { name: format!("layers.{layer}.ffn.gate.{EXPERT_TABLE}"), experts };
        (0..self.hash_layers).map(table).collect()
    }
}
