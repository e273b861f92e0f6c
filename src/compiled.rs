//! A compiled model: what a `.dsc` file holds.

use std::path::Path;
use std::sync::Arc;

use dsc_runtime::executable::{Executable, Limits};
use dsc_runtime::{Artifact, Footprint};

use crate::options::Sizes;
use crate::{Definition, Error, Options, Result};

/// Machine code and its memory plan, with the definition that they were compiled from.
#[derive(Clone, Debug)]
pub struct Compiled {
    pub(crate) definition: Definition,
    pub(crate) executable: Arc<Executable>,
    /// The definition's, or lower.
    pub(crate) sizes: Sizes,
}

impl Compiled {
    /// Reads a `.dsc` file, to be run with `options`.
    pub(crate) fn load(path: &Path, options: &Options) -> Result<Self> {
        let Artifact { definition, executable } = Artifact::load(path)?;
        let definition = Definition::from_json(&definition, path)?;
        let stated = definition.recipe.limits;
        if stated.prefill_chunk == 0 || stated.limits() != executable.limits {
            let problem = "its limits are not those of its code".to_owned();
            return Err(Error::BadDefinition { artifact: path.to_owned(), problem });
        }
        let name = path.display().to_string();
        definition.refuse_conflicts(options, &name)?;
        let sizes = stated.lowered_by(options, &name)?;
        Ok(Self { definition, executable: Arc::new(executable), sizes })
    }

    /// Writes a `.dsc` file, which appears only once it is whole.
    pub fn save(&self, path: &Path) -> Result<()> {
        let artifact = Artifact { definition: self.definition.to_json(), executable: (*self.executable).clone() };
        Ok(artifact.save(path)?)
    }

    /// What it was compiled from.
    pub fn definition(&self) -> &Definition {
        &self.definition
    }

    /// What the runtime is given.
    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// The limits that it will run with: the executable's, or lower.
    pub fn limits(&self) -> Limits {
        self.sizes.limits()
    }

    /// The most tokens of one prompt that go into one step.
    pub fn prefill_chunk(&self) -> usize {
        self.sizes.prefill_chunk.min(self.sizes.max_context)
    }

    /// The memory that it takes when run on this many threads.
    pub fn footprint(&self, threads: usize) -> Footprint {
        self.executable.footprint(self.limits(), threads)
    }
}
