//! Compares the tensors that a checkpoint has with those that a definition reads.

use std::collections::HashSet;

use dsc_checkpoint::Checkpoint;
use dsc_ir::Source;

use crate::{Definition, Error, Result};

/// Checks that `checkpoint` has each tensor that `definition` reads, and returns the names of the layers' other
/// tensors.
pub(super) fn unread_tensors(checkpoint: &Checkpoint, definition: &Definition) -> Result<Vec<String>> {
    let (program, mut read) = (definition.program(), HashSet::new());
    for global in &program.globals {
        let (names, shape) = match &global.source {
            Source::Weight(name) => (std::slice::from_ref(name), &global.ty.shape[..]),
            Source::Stack(names) => (&names[..], &global.ty.shape[1..]),
            Source::Constant(_) | Source::Cache => continue,
        };
        let first = checkpoint.require(&names[0], shape)?;
        for name in names {
            let tensor = checkpoint.require(name, shape)?;
            if tensor.dtype != first.dtype {
                let [one, other] = [first, tensor].map(|tensor| format!("`{}` is {}", tensor.name, tensor.dtype));
                return Err(Error::MixedExperts { file: tensor.file.to_owned(), one, other });
            }
            read.insert(name.as_str());
        }
    }
    // Old exports saved the rotary frequencies, which the configuration gives.
    let is_unread = |name: &&str| name.contains(".layers.") && !name.ends_with(".inv_freq") && !read.contains(name);
    Ok(checkpoint.tensors().map(|tensor| tensor.name).filter(is_unread).map(str::to_owned).collect())
}
