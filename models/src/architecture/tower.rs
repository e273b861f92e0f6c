//! Finds the vision tower that comes with a checkpoint, and reads its sizes.
//!
//! A model runs without its tower, and conversions often drop the tensors and keep the keys. So those keys are no part
//! of the canonical configuration, and a fault in them matters only once the tower is wanted.

use std::fmt;

use dsc_ir::VisionTower;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Architecture;
use crate::keys::Map;
use crate::keys::kinds::{FFN_WIDTH, HEAD_DIM, HEADS, HIDDEN, Kind, LAYERS, Real, Size};

const TABLE: &str = "vision_config";
const TOKEN: &str = "image_token_id";

/// The keys that describe a tower.
pub(crate) const TOWER_KEYS: &str = "vision_config image_token_id";

const PATCH: Size = Size(1..=64);
const CELL: Size = Size(1..=8);

/// The allowed length of an image's span. The smallest has one cell and three markers.
const SPAN: Size = Size(4..=1 << 14);

const PIXELS: Size = Size(0..=1 << 26);
const THETA: Real = Real(1.0..=1e12);
const ASPECT: Real = Real(1.0..=1e6);

/// The sizes of a vision tower. Artifacts store it under these names.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Tower {
    /// The id that stands for an image in a prompt, and at every position of its span.
    pub token: usize,
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub ffn_width: usize,
    pub rope_theta: f64,
    /// The pixels along a side of a patch.
    pub patch: usize,
    /// The patches along a side of a cell.
    pub cell: usize,
    /// The most positions of a span.
    pub max_tokens: usize,
    /// The fewest pixels of an image. A smaller one is enlarged.
    pub min_pixels: usize,
    /// The greatest ratio of an image's width to its height. A wider one is squeezed.
    pub max_aspect: Option<f64>,
}

/// The tower that a family's checkpoints may have.
pub(crate) struct TowerOffer {
    /// A tensor that only a checkpoint with the tower has.
    pub(crate) marker: &'static str,
    /// The defaults for absent keys.
    pub(crate) usual: Tower,
}

/// Why a model has no vision tower.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
pub enum NoTower {
    #[error("models of its family come with none")]
    NotInFamily,
    #[error("its configuration has no `{TABLE}`")]
    NotConfigured,
    #[error("its checkpoint lacks `{0}`")]
    Absent(&'static str),
    #[error("`{key}` must be {expected}")]
    BadKey { key: String, expected: String },
}

/// The keys that describe a tower, not checked yet. They are no part of the text model, so they are not printed.
#[derive(Clone)]
pub(crate) struct TowerKeys(Value);

impl TowerKeys {
    pub(crate) fn within(map: &Map) -> Self {
        Self([TABLE, TOKEN].into_iter().filter_map(|key| Some((key, map.get(key)?.clone()))).collect())
    }

    /// Reads `key` or `table.key`, unless it is absent.
    fn read<K: Kind>(&self, key: &str, kind: K) -> Result<Option<K::Value>, NoTower> {
        match key.split('.').fold(&self.0, |table, name| &table[name]) {
            Value::Null => Ok(None),
            value => kind.parse(value).map(Some).ok_or_else(|| bad_key(key, kind.expected())),
        }
    }
}

impl fmt::Debug for TowerKeys {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("TowerKeys").finish_non_exhaustive()
    }
}

fn bad_key(key: &str, expected: impl Into<String>) -> NoTower {
    NoTower::BadKey { key: key.to_owned(), expected: expected.into() }
}

impl Tower {
    /// The sizes that the runtime needs to run the tower, in a model whose embeddings have this `width`.
    pub fn protocol(&self, width: usize) -> VisionTower {
        VisionTower { patch: self.patch, cell: self.cell, max_cells: self.max_tokens - 3, width }
    }

    /// Each size that `vision_config` states, with its key and its range.
    fn sizes(&mut self) -> [(&'static str, &mut usize, Size); 8] {
        [
            ("vision_config.num_hidden_layers", &mut self.layers, LAYERS),
            ("vision_config.hidden_size", &mut self.hidden, HIDDEN),
            ("vision_config.num_attention_heads", &mut self.heads, HEADS),
            ("vision_config.intermediate_size", &mut self.ffn_width, FFN_WIDTH),
            ("vision_config.patch_size", &mut self.patch, PATCH),
            ("vision_config.downsample_ratio", &mut self.cell, CELL),
            ("vision_config.max_image_tokens", &mut self.max_tokens, SPAN),
            ("vision_config.min_pixels", &mut self.min_pixels, PIXELS),
        ]
    }

    /// Checks all that building and sizing rely on, as the numbers may also come from an artifact.
    fn check(self, vocab: usize) -> Result<Self, NoTower> {
        let (mut copy, mut token) = (self, self.token);
        let mut sizes = copy.sizes().into_iter().chain([(TOKEN, &mut token, Size(0..=vocab - 1))]);
        if let Some((key, _, kind)) = sizes.find(|(_, size, kind)| !kind.0.contains(size)) {
            return Err(bad_key(key, kind.expected()));
        }
        let reals = [("rope_theta", Some(self.rope_theta), THETA), ("max_wh_ratio", self.max_aspect, ASPECT)];
        if let Some((key, _, kind)) = reals.iter().find(|(_, real, kind)| real.is_some_and(|it| !kind.0.contains(&it)))
        {
            return Err(bad_key(&format!("{TABLE}.{key}"), kind.expected()));
        }
        // A head is rotated in pairs, half of them by the row and half by the column.
        let fits = self.hidden.is_multiple_of(4 * self.heads) && HEAD_DIM.0.contains(&(self.hidden / self.heads));
        let expected = format!("its number of heads times a multiple of 4, up to {}", HEAD_DIM.0.end());
        fits.then_some(self).ok_or_else(|| bad_key("vision_config.hidden_size", expected))
    }
}

impl Architecture {
    /// The tower of a checkpoint that has the tensors `names`.
    pub fn tower_among(&self, names: &[&str]) -> Result<Tower, NoTower> {
        let TowerOffer { marker, usual } = self.network.tower().ok_or(NoTower::NotInFamily)?;
        if names.contains(&marker) { self.read_tower(usual) } else { Err(NoTower::Absent(marker)) }
    }

    /// The tower that the configuration describes, for when there are no tensors to look at.
    pub fn configured_tower(&self) -> Result<Tower, NoTower> {
        let usual = self.network.tower().ok_or(NoTower::NotInFamily)?.usual;
        if self.tower_keys.0[TABLE].is_object() { self.read_tower(usual) } else { Err(NoTower::NotConfigured) }
    }

    /// A copy of the architecture with this `tower`. It fails if the family has no tower or the sizes are invalid.
    pub fn with_tower(&self, tower: Option<Tower>) -> Result<Self, NoTower> {
        let suited = |tower: Tower| self.network.tower().ok_or(NoTower::NotInFamily).and(tower.check(self.vocab));
        Ok(Self { tower: tower.map(suited).transpose()?, ..self.clone() })
    }

    fn read_tower(&self, mut tower: Tower) -> Result<Tower, NoTower> {
        let keys = &self.tower_keys;
        for (key, size, kind) in tower.sizes() {
            *size = keys.read(key, kind)?.unwrap_or(*size);
        }
        tower.token = keys.read(TOKEN, Size(0..=self.vocab - 1))?.unwrap_or(tower.token);
        tower.rope_theta = keys.read("vision_config.rope_theta", THETA)?.unwrap_or(tower.rope_theta);
        tower.max_aspect = keys.read("vision_config.max_wh_ratio", ASPECT)?;
        tower.check(self.vocab)
    }
}
