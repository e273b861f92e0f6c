//! Compares the tensors that a checkpoint has with those that a definition reads, and derives those that come from the
//! tokenizer.

use std::collections::HashSet;

use dsc_abi::executable::Role;
use dsc_checkpoint::{Checkpoint, Dtype};
use dsc_ir::Program;
use dsc_models::tensors::{ExpertTable, TensorLayout};
use dsc_models::{Architecture, Config};
use dsc_runtime::Weights;
use dsc_text::TextFiles;

use crate::{Definition, Error, Result, digest};

/// Detects how `checkpoint` arranges the tensors of this model, and refuses an arrangement that dsc cannot read.
pub(crate) fn layout(checkpoint: &Checkpoint, architecture: &Architecture) -> Result<TensorLayout> {
    let names: Vec<&str> = checkpoint.tensors().map(|tensor| tensor.name).collect();
    if checkpoint.is_gguf() {
        return Ok(TensorLayout::of_gguf(&names));
    }
    if let Some((name, layout)) = architecture.unreadable_layout(&names) {
        return Err(Error::ForeignLayout { dir: checkpoint.dir().to_owned(), name: name.to_owned(), layout });
    }
    Ok(architecture.detect_layout(&names, |one, other| digest::are_equal(checkpoint, [one, other])))
}

/// Checks that `checkpoint` has each tensor that `definition` reads. Returns the names of its other tensors, except
/// for those that the model is known to do without.
pub(crate) fn unread_tensors(checkpoint: &Checkpoint, definition: &Definition) -> Result<Vec<String>> {
    let program = definition.native_program();
    refuse_mixed_stacks(checkpoint, &program)?;
    let table = dsc_codegen::weight_table(&program);
    for weight in table.iter().filter(|weight| weight.role != Role::Supplied) {
        checkpoint.require(&weight.name)?;
    }
    Weights::check(&table, checkpoint)?;

    let read: HashSet<&str> = table.iter().map(|weight| weight.name.as_str()).collect();
    let held = checkpoint.tensors().map(|tensor| tensor.name).chain(checkpoint.unlisted());
    let mut unread: Vec<&str> = held.filter(|name| !read.contains(name)).collect();
    definition.architecture().drop_spare(&mut unread);
    Ok(unread.into_iter().map(str::to_owned).collect())
}

fn refuse_mixed_stacks(checkpoint: &Checkpoint, program: &Program) -> Result<()> {
    for global in &program.globals {
        let mut tensors = global.weights().0.iter().filter_map(|named| checkpoint.get(&named.name));
        if let Some(first) = tensors.next()
            && let Some(odd) = tensors.find(|tensor| tensor.dtype != first.dtype)
        {
            let [one, other] = [first, odd].map(|tensor| format!("`{}` is {}", tensor.name, tensor.dtype));
            return Err(Error::MixedExperts { file: odd.file.to_owned(), one, other });
        }
    }
    Ok(())
}

/// Refuses a routing table that names an expert which the model lacks. A kernel would silently take the last expert in
/// its place.
pub(crate) fn check_routes(checkpoint: &Checkpoint, architecture: &Architecture) -> Result<()> {
    for ExpertTable { name, experts } in architecture.expert_tables() {
        let Some(table) = checkpoint.get(&name) else { continue };
        let mut ids: Box<dyn Iterator<Item = i64>> = match table.dtype {
            Dtype::I32 => Box::new(table.data.as_chunks().0.iter().map(|&id| i32::from_le_bytes(id).into())),
            _ => Box::new(table.data.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id))),
        };
        if let Some(id) = ids.find(|id| !(0..experts as i64).contains(id)) {
            return Err(Error::NoSuchExpert { file: table.file.to_owned(), name, id, experts });
        }
    }
    Ok(())
}

/// The names and bytes of the tensors that a model derives from its tokenizer. `files` is called only if the model has
/// such tensors.
pub(crate) fn from_tokenizer(
    config: Option<&Config>,
    files: impl FnOnce() -> Result<TextFiles>,
) -> Result<Vec<(String, Vec<u8>)>> {
    let Some(architecture) = config.map(Config::architecture) else { return Ok(Vec::new()) };
    let Some(folded) = architecture.folded_tokens() else { return Ok(Vec::new()) };
    let files = files()?;
    let mut ids = match dsc_text::open_tokenizer_for(&files, architecture.chat_format) {
        Err(dsc_text::Error::NoTokenizer { dir }) => return Err(Error::EngramNeedsTokenizer { dir }),
        tokenizer => dsc_text::folded_ids(&tokenizer?),
    };
    let found = ids.iter().max().map_or(0, |&largest| largest as usize + 1);
    if found != folded.distinct {
        return Err(Error::EngramVocabulary { dir: files.origin().to_owned(), found, expected: folded.distinct });
    }
    // An embedding may have spare rows, which no text gives.
    ids.resize(architecture.vocab, 0);
    Ok(vec![(folded.name.to_owned(), ids.into_iter().flat_map(u32::to_le_bytes).collect())])
}
