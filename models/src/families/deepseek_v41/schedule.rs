//! Which layers write long-range entries, which select among them, and which reuse a selection.

use serde_json::Value;

use super::LAYER_ID;
use crate::blocks::ensure_few_ratios;
use crate::keys::kinds::{Kind, List, SPAN};
use crate::keys::{ConfigError, Keys};

pub(super) const KEYS: &str = "
    kv_source_layer_ids index_source_layer_ids candidate_source_layer_id candidate_topk_blocks candidate_block_size";

const RATIOS: &str = "compress_ratios";
const KV_SOURCES: &str = "kv_source_layer_ids";
const INDEX_SOURCES: &str = "index_source_layer_ids";
const CANDIDATE_SOURCE: &str = "candidate_source_layer_id";

/// What a layer attends to besides its window.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum LayerMode {
    /// The layer attends to nothing else.
    Window,
    /// The layer writes an entry for every `ratio` positions, and selects among those.
    Full { ratio: usize, picks_candidates: bool },
    /// The layer selects among the entries of the last `Full` layer, within the candidates if an earlier layer picked
    /// any.
    Reindex { picks_candidates: bool },
    /// The layer reuses the selection of the last `Full` or `Reindex` layer.
    Reuse,
}

/// The blocks of entries that one layer picks for the indexers after it. No `Full` layer comes after that one.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Candidates {
    /// The number of blocks, of which the newest is always one.
    pub blocks: usize,
    pub block_size: usize,
}

impl Candidates {
    /// The candidates that `layer` picks, from which later layers take `selected` entries.
    pub(super) fn read(keys: &mut Keys, layer: usize, selected: usize) -> Result<Self, ConfigError> {
        let blocks = keys.assume("candidate_topk_blocks", SPAN, 2048)?;
        let block_size = keys.assume("candidate_block_size", SPAN, 8)?;
        // The newest block may hold a single entry.
        let entries = (blocks - 1) * block_size + 1;
        if entries < selected {
            return Err(ConfigError::Schedule {
                place: keys.place_of_any(&["candidate_topk_blocks", "candidate_block_size", "index_topk"]),
                layer,
                fault: format!("picks candidates that may hold only {entries} of the {selected} entries to select"),
                rule: "(`candidate_topk_blocks` - 1) * `candidate_block_size` + 1 must be at least `index_topk`",
            });
        }
        Ok(Self { blocks, block_size })
    }
}

/// The schedule as its keys state it, cut to the model's layers but not yet checked.
pub(super) struct Schedule {
    ratios: Vec<usize>,
    kv_sources: Vec<usize>,
    index_sources: Vec<usize>,
    candidate_source: Option<usize>,
}

impl Schedule {
    pub(super) fn read(keys: &mut Keys, layers: usize) -> Result<Self, ConfigError> {
        let mut ratios = keys.required(RATIOS, List(SPAN.or_zero()))?;
        if ratios.len() < layers {
            return Err(ConfigError::Schedule {
                place: keys.place_of_any(&[RATIOS, "num_hidden_layers"]),
                layer: ratios.len(),
                fault: format!("has no ratio in `{RATIOS}`"),
                rule: "`compress_ratios` must have an item for each of the `num_hidden_layers` layers",
            });
        }
        ratios.truncate(layers);
        keys.record(RATIOS, ratios.clone());
        ensure_few_ratios(keys, &ratios)?;

        let candidate_source = keys.nullable(CANDIDATE_SOURCE, LayerOrNone, None, None)?.filter(|&id| id < layers);
        keys.record(CANDIDATE_SOURCE, candidate_source);
        Ok(Self {
            ratios,
            kv_sources: layer_set(keys, KV_SOURCES, layers)?,
            index_sources: layer_set(keys, INDEX_SOURCES, layers)?,
            candidate_source,
        })
    }

    pub(super) fn candidate_source(&self) -> Option<usize> {
        self.candidate_source
    }

    /// Each layer's mode, or the first rule that a layer breaks.
    pub(super) fn modes(&self, keys: &Keys) -> Result<Vec<LayerMode>, ConfigError> {
        (0..self.ratios.len()).map(|layer| self.mode(keys, layer)).collect()
    }

    fn mode(&self, keys: &Keys, layer: usize) -> Result<LayerMode, ConfigError> {
        let refuse = |involved: [&str; 2], fault: String, rule| {
            Err(ConfigError::Schedule { place: keys.place_of_any(&involved), layer, fault, rule })
        };
        let ratio = self.ratios[layer];
        let writes = self.kv_sources.contains(&layer);
        let selects = self.index_sources.contains(&layer);
        let picks_candidates = self.candidate_source == Some(layer);

        if ratio == 0 && (writes || selects) {
            let key = if writes { KV_SOURCES } else { INDEX_SOURCES };
            let rule = "a layer that writes or selects entries must have a ratio of at least 1 in `compress_ratios`";
            return refuse([key, RATIOS], format!("is in `{key}`, but has ratio 0"), rule);
        }
        if writes && !selects {
            let fault = format!("is in `{KV_SOURCES}`, but not in `{INDEX_SOURCES}`");
            return refuse([KV_SOURCES, INDEX_SOURCES], fault, "a layer that writes entries must also select them");
        }
        if picks_candidates && !selects {
            let fault = format!("is `{CANDIDATE_SOURCE}`, but not in `{INDEX_SOURCES}`");
            let rule = "the layer that picks candidates must also select entries; -1 means that none picks them";
            return refuse([CANDIDATE_SOURCE, INDEX_SOURCES], fault, rule);
        }
        if writes && let Some(source) = self.candidate_source.filter(|&source| source < layer) {
            let fault = format!("is in `{KV_SOURCES}`, but comes after `{CANDIDATE_SOURCE}` ({source})");
            let rule =
                "candidates are blocks of one layer's entries, so no layer may write entries after they are picked";
            return refuse([CANDIDATE_SOURCE, KV_SOURCES], fault, rule);
        }
        if ratio == 0 {
            return Ok(LayerMode::Window);
        }

        let fault = match self.kv_sources.iter().rfind(|&&source| source <= layer) {
            None => format!("has ratio {ratio}, but no layer up to it is in `{KV_SOURCES}`"),
            Some(&source) if self.ratios[source] != ratio => {
                format!(
                    "has ratio {ratio}, but reads the entries of layer {source}, which has ratio {}",
                    self.ratios[source]
                )
            }
            Some(_) if writes => return Ok(LayerMode::Full { ratio, picks_candidates }),
            Some(_) if selects => return Ok(LayerMode::Reindex { picks_candidates }),
            Some(_) => return Ok(LayerMode::Reuse),
        };
        let rule = "a layer whose `compress_ratios` item is not 0 reads the last of `kv_source_layer_ids` up to it, \
                    which must have the same ratio";
        refuse([RATIOS, KV_SOURCES], fault, rule)
    }
}

/// The layers that `key` lists and that the model has, in rising order.
fn layer_set(keys: &mut Keys, key: &str, layers: usize) -> Result<Vec<usize>, ConfigError> {
    let listed = keys.nullable(key, List(LAYER_ID), Vec::new(), Vec::new())?;
    let set: Vec<usize> = (0..layers).filter(|layer| listed.contains(layer)).collect();
    keys.record(key, set.clone());
    Ok(set)
}

/// A layer's number, or a negative one for no layer.
struct LayerOrNone;

impl Kind for LayerOrNone {
    type Value = Option<usize>;

    fn parse(&self, value: &Value) -> Option<Option<usize>> {
        if value.as_f64()? < 0.0 { Some(None) } else { LAYER_ID.parse(value).map(Some) }
    }

    fn expected(&self) -> String {
        format!("{}, or -1 for none", LAYER_ID.expected())
    }
}
