//! Converts a definition to and from the JSON that an artifact stores. Later releases have to read it, so no key may
//! change its name or meaning.

use std::fmt::Display;
use std::path::Path;

use dsc_abi::MAX_RANKS;
use dsc_models::Config;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Definition, Provenance};
use crate::compile::Numerics;
use crate::{Error, Result};

/// The version of a definition's JSON. It is raised whenever that changes its meaning.
pub(super) const VERSION: u64 = 1;

impl Definition {
    /// The JSON of this definition with nothing but its recipe.
    pub(crate) fn recipe_json(&self) -> String {
        Self { provenance: Provenance::default(), ..self.clone() }.to_json()
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a definition has only string keys and UTF-8 paths")
    }

    pub(crate) fn from_json(json: &str, artifact: &Path) -> Result<Self> {
        let bad = |problem: String| Error::BadDefinition { artifact: artifact.to_owned(), problem };
        let value: Value = serde_json::from_str(json).map_err(|cause| bad(cause.to_string()))?;
        if value["version"] != VERSION {
            return Err(bad(format!("its version is {}, and this release reads version {VERSION}", value["version"])));
        }
        let definition: Self = serde_json::from_value(value).map_err(|cause| bad(cause.to_string()))?;
        if let Some(encoding) = definition.recipe.numerics.weights.filter(|encoding| !encoding.has_quantizer()) {
            return Err(bad(format!("weights cannot be quantised to {encoding}")));
        }
        let Numerics { activations, cache, .. } = definition.numerics();
        if let Some(format) = [activations, cache].into_iter().find(|format| !format.is_real()) {
            return Err(bad(format!("activations and caches cannot be {format}")));
        }
        if let Some(architecture) = definition.config().map(Config::architecture) {
            let unsuited = |part, problem: &dyn Display| bad(format!("its {part} does not suit it: {problem}"));
            architecture.with_drafter(definition.recipe.drafter.clone()).map_err(|it| unsuited("drafter", &it))?;
            architecture.with_tower(definition.tower()).map_err(|it| unsuited("vision tower", &it))?;
        } else if definition.written().is_none() {
            return Err(bad("missing field `config`".to_owned()));
        }
        let has_ranks = definition.layout().is_valid() && definition.layout().ranks() <= MAX_RANKS;
        match has_ranks && definition.recipe.limits.is_valid() {
            true => Ok(definition),
            false => Err(bad("its limits or ranks are out of range".to_owned())),
        }
    }
}

/// A configuration that is stored in its canonical form.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(into = "Value", try_from = "Value")]
pub(crate) struct Canonical(pub(crate) Config);

impl From<Canonical> for Value {
    fn from(Canonical(config): Canonical) -> Self {
        config.canonical().parse().expect("the canonical form is JSON")
    }
}

impl TryFrom<Value> for Canonical {
    type Error = dsc_models::ConfigError;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        Config::from_canonical(&value.to_string()).map(Self)
    }
}
