//! Compares the tensors that a checkpoint has with those that a definition reads, and works out those that it lacks.

use std::collections::HashSet;
use std::path::Path;

use dsc_checkpoint::{Checkpoint, Dtype};
use dsc_ir::Program;
use dsc_models::blocks::engram::FOLDED_IDS;
use dsc_models::config::{Architecture, Family};
use dsc_runtime::Weights;
use dsc_runtime::executable::Role;
use dsc_text::Tokenizer;

use crate::{Definition, Error, Result};

const HEADS: [&str; 2] = ["lm_head.weight", "head.weight"];
const EMBEDDINGS: [&str; 2] = ["model.embed_tokens.weight", "embed.weight"];

/// Checks that `checkpoint` has each tensor that `definition` reads, and returns the names of the layers' other
/// tensors, and of a head that tying passes over.
pub(super) fn unread_tensors(checkpoint: &Checkpoint, definition: &Definition) -> Result<Vec<String>> {
    let program = definition.native_program();
    refuse_mixed_stacks(checkpoint, &program)?;
    let table = dsc_codegen::weight_table(&program);
    for weight in table.iter().filter(|weight| weight.role != Role::Supplied) {
        checkpoint.require(&weight.name)?;
    }
    Weights::check(&table, checkpoint)?;

    let read: HashSet<&str> = table.iter().map(|weight| weight.name.as_str()).collect();
    let in_layer = |name: &str| name.starts_with("layers.") || name.contains(".layers.");
    // Old exports saved the rotary frequencies, which the configuration gives. Only images route by `bias_vl`.
    let is_spare = |name: &str| name.ends_with(".inv_freq") || name.ends_with(".bias_vl");
    // V3 and V3.2 number their draft layers after the model's own. Only those join an embedding to the state.
    let drafts: Vec<&str> = checkpoint.tensors().filter_map(|it| it.name.strip_suffix("eh_proj.weight")).collect();
    let is_draft = |name: &str| drafts.iter().any(|layer| name.starts_with(layer));
    // Many exports store a tied head a second time.
    let start =
        |names: [&str; 2]| checkpoint.get(names[0]).or(checkpoint.get(names[1])).map(|it| it.data.chunks(4096).next());
    let is_own_head = |name: &str| HEADS.contains(&name) && start(HEADS) != start(EMBEDDINGS);
    let is_unread = |name: &&str| {
        !read.contains(name) && (is_own_head(name) || in_layer(name) && !is_spare(name) && !is_draft(name))
    };
    Ok(checkpoint.tensors().map(|tensor| tensor.name).filter(is_unread).map(str::to_owned).collect())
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

/// Refuses a table of experts that names one which the model lacks. A kernel would take the last in its place.
pub(super) fn check_routes(checkpoint: &Checkpoint, architecture: &Architecture) -> Result<()> {
    let Family::DeepseekV4(config) = &architecture.family else { return Ok(()) };
    let experts = config.moe.experts;
    for table in (0..config.hash_layers).filter_map(|layer| checkpoint.get(&format!("layers.{layer}.ffn.gate.tid2eid")))
    {
        let mut ids: Box<dyn Iterator<Item = i64>> = match table.dtype {
            Dtype::I32 => Box::new(table.data.as_chunks().0.iter().map(|&id| i32::from_le_bytes(id).into())),
            _ => Box::new(table.data.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id))),
        };
        if let Some(id) = ids.find(|id| !(0..experts as i64).contains(id)) {
            return Err(Error::NoSuchExpert { file: table.file.to_owned(), name: table.name.to_owned(), id, experts });
        }
    }
    Ok(())
}

/// The tensors that a model derives from the tokenizer in `dir`.
pub(super) fn from_tokenizer(architecture: &Architecture, dir: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let Family::DeepseekV41(config) = &architecture.family else { return Ok(Vec::new()) };
    let Some(engram) = &config.engram else { return Ok(Vec::new()) };
    let mut ids = match Tokenizer::open(dir) {
        Err(dsc_text::Error::NoTokenizer { dir }) => return Err(Error::EngramNeedsTokenizer { dir }),
        tokenizer => tokenizer?.folded_ids(),
    };
    let found = ids.iter().max().map_or(0, |&largest| largest as usize + 1);
    if found != engram.folded_vocab {
        return Err(Error::EngramVocabulary { dir: dir.to_owned(), found, expected: engram.folded_vocab });
    }
    // An embedding may have spare rows, which no text gives.
    ids.resize(architecture.vocab, 0);
    Ok(vec![(FOLDED_IDS.to_owned(), ids.into_iter().flat_map(u32::to_le_bytes).collect())])
}
