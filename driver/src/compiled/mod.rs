//! A compiled model: what a `.dsc` file holds.

mod cached;

use std::path::Path;
use std::sync::Arc;

use dsc_abi::executable::Executable;
use dsc_abi::{ExpertBudget, Limits, Pools};
use dsc_runtime::{Artifact, Bundled, Footprint};

use crate::sizes::Sizes;
use crate::{Definition, Error, Notice, Options, Overwrite, Result, Target, TuningStore};

/// Machine code and its memory plan, with the definition that they were compiled from. It has no weights.
#[derive(Clone, Debug)]
pub struct Compiled {
    pub(crate) definition: Definition,
    pub(crate) executable: Arc<Executable>,
    /// The limits to run with: the definition's, or lower.
    pub(crate) sizes: Sizes,
    /// The sizes of the KV cache pools, if sequences share them.
    pub(crate) pools: Option<Pools>,
    /// The amount of experts that the CPU keeps in memory, if it leaves the rest on disk.
    pub(crate) resident_experts: Option<ExpertBudget>,
}

impl Compiled {
    pub(crate) fn new(definition: Definition, executable: Executable) -> Self {
        Self {
            sizes: definition.recipe.limits,
            definition,
            executable: Arc::new(executable),
            pools: None,
            resident_experts: None,
        }
    }

    /// Reads a `.dsc` file, to be run with `options`. Also says where its bundled tensors start, if it has any.
    ///
    /// Code of another format version is made anew from the file's definition.
    pub(crate) fn load(path: &Path, options: &Options) -> Result<(Self, Option<Bundled>)> {
        let (definition, executable, bundle) = match Artifact::load_bundle(path) {
            Ok((Artifact { definition, executable }, bundle)) => {
                (Definition::from_json(&definition, path)?, executable, bundle)
            }
            Err(dsc_runtime::Error::OtherVersion { found, .. }) => {
                let (definition, bundle) = Artifact::load_any_version(path)?;
                let definition = Definition::from_json(&definition, path)?.suited_to_host(options);
                options.notify.send(Notice::Rebuilding { artifact: path.to_owned(), version: found });
                let executable = cached::get_or_compile(&definition, &options.notify)?;
                (definition, executable, bundle)
            }
            Err(other) => return Err(other.into()),
        };
        let stated = definition.recipe.limits;
        if stated.limits() != executable.limits || definition.layout() != executable.layout {
            let problem = "its limits or ranks are not those of its code".to_owned();
            return Err(Error::BadDefinition { artifact: path.to_owned(), problem });
        }
        let name = path.display().to_string();
        definition.refuse_conflicts(options, &name)?;
        let sizes = stated.lowered_by(options, executable.layout.dp, &name)?;
        Ok((Self { sizes, ..Self::new(definition, executable) }, bundle))
    }

    /// Like [`Self::load`], but compiles the file's definition again if `options` ask for other code than it holds.
    pub(crate) fn load_revised(path: &Path, options: &Options) -> Result<(Self, Option<Bundled>)> {
        let (definition, bundle) = Artifact::load_any_version(path)?;
        let old = Definition::from_json(&definition, path)?;
        let new = old.clone().revised(options, path)?;
        if bundle.is_some() && options.checkpoint.is_none() && new.weight_format() != old.weight_format() {
            let [held, asked] = [&old, &new].map(|definition| definition.weight_format().to_string());
            return Err(Error::BundledFormat { bundle: path.to_owned(), held, asked });
        }
        if new.recipe_json() == old.recipe_json() && options.tuning == TuningStore::Usual {
            return Self::load(path, options);
        }
        Ok((new.compile(&options.notify)?, bundle))
    }

    /// Writes a `.dsc` file, which appears only once it is whole. It replaces only an artifact that has no weights.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_over(path.as_ref(), Overwrite::IfNothingIsLost)
    }

    /// Like [`Self::save`], with a choice of what may be replaced.
    pub fn save_over(&self, path: &Path, overwrite: Overwrite) -> Result<()> {
        overwrite.allow_artifact(path)?;
        Ok(self.artifact().save(path)?)
    }

    /// The device that the code is for.
    pub fn target(&self) -> Target {
        self.definition.target()
    }

    pub(crate) fn artifact(&self) -> Artifact {
        Artifact { definition: self.definition.to_json(), executable: (*self.executable).clone() }
    }

    /// The definition that the model was compiled from.
    pub fn definition(&self) -> &Definition {
        &self.definition
    }

    /// The executable that the runtime is given.
    pub fn executable(&self) -> &Arc<Executable> {
        &self.executable
    }

    /// The limits that the model will run with: the executable's, or lower.
    pub fn limits(&self) -> Limits {
        self.sizes.limits()
    }

    /// Returns this code with the run-time limits and the KV cache pools of `other`.
    #[must_use]
    pub fn with_limits_of(self, other: &Self) -> Self {
        Self { sizes: other.sizes, pools: other.pools, ..self }
    }

    /// The most tokens of one prompt that go into one step.
    pub fn prefill_chunk(&self) -> usize {
        self.sizes.prefill_chunk.min(self.sizes.max_context)
    }

    /// The memory that the model takes when run on this many threads.
    pub fn footprint(&self, threads: usize) -> Footprint {
        match self.pools {
            Some(pools) => Footprint::with_pools(&self.executable, self.limits(), pools, threads),
            None => Footprint::of(&self.executable, self.limits(), threads),
        }
    }
}
