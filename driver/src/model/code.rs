//! Gives a model its code: that of its `.dsc` file, or what its definition compiles to.

use super::{Model, Origin, pools};
use crate::{Compiled, Definition, Result, Target};

impl Model {
    /// The code in the `.dsc` file or in the compile cache, or else new code. Needs no weights.
    pub fn compile(&self) -> Result<Compiled> {
        self.compile_as(self.define()?)
    }

    /// Like [`Self::compile`], but new CUDA code is left out, so it needs no NVRTC. It is for reading plans and sizes.
    pub fn outline(&self) -> Result<Compiled> {
        let definition = self.define()?;
        match (&self.origin, self.target) {
            (Origin::Described(_) | Origin::Written(_), Target::Cuda(_)) => definition.outline(),
            _ => self.compile_as(definition),
        }
    }

    pub(crate) fn compile_as(&self, definition: Definition) -> Result<Compiled> {
        let compiled = match &self.origin {
            Origin::Artifact(compiled) if compiled.definition.tower() == definition.tower() => (**compiled).clone(),
            // Code that was compiled with no weights at hand has a vision tower, which its checkpoint may turn out to lack.
            Origin::Artifact(_) | Origin::Described(_) | Origin::Written(_) => {
                definition.compile(&self.options.notify)?
            }
        };
        pools::share(compiled, &self.options)
    }
}
