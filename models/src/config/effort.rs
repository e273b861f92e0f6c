//! Refuses a model whose sizes are each within limits, but that would keep the compiler busy for minutes.

use std::collections::BTreeSet;

use super::keys::Keys;
use super::{ConfigError, Family, LayerMode};

/// The compiler names each expert's tensors. Released models have under 16,000 experts.
const EXPERTS_IN_ALL_LAYERS: usize = 1 << 16;
/// It makes kernels for each ratio. Released models have two.
const DISTINCT_RATIOS: usize = 8;

pub(super) fn ensure_bounded(keys: &Keys, family: &Family, layers: usize) -> Result<(), ConfigError> {
    let ratio_of = |mode: &LayerMode| if let LayerMode::Full { ratio, .. } = *mode { Some(ratio) } else { None };
    let (experts, ratios): (_, BTreeSet<usize>) = match family {
        Family::Llama(_) => return Ok(()),
        Family::Latent(config) => (config.moe.as_ref().map_or(0, |moe| moe.experts), BTreeSet::new()),
        Family::DeepseekV4(config) => {
            (config.moe.experts, config.compressors.iter().flatten().map(|compressor| compressor.ratio).collect())
        }
        Family::DeepseekV41(config) => (config.moe.experts, config.layers.iter().filter_map(ratio_of).collect()),
    };
    let most = EXPERTS_IN_ALL_LAYERS / layers;
    keys.ensure(experts <= most, "n_routed_experts", format!("at most {most} in a model of {layers} layers"))?;
    let expected = format!("a list of at most {DISTINCT_RATIOS} different ratios besides 0");
    keys.ensure(ratios.len() <= DISTINCT_RATIOS, "compress_ratios", expected)
}
