//! Pairs a model's code with its weights: those of its checkpoint or its bundle, or random ones.

use dsc_abi::Packings;
use dsc_abi::executable::Role;
use dsc_checkpoint::Checkpoint;
use dsc_runtime::{Random, Weights, available_memory};

use super::disk::with_disk;
use super::fit::{MemoryNeed, compile_to_fit, ensure_device, ensure_fit};
use super::inputs;
use crate::model::tensors;
use crate::{Compiled, Definition, Model, Notice, Result, Target, cache, digest, quantize};

/// The seed of random weights. It is fixed, so that a run with them can be repeated.
const RANDOM_WEIGHTS_SEED: u64 = 0;

/// Compiles `model` and gives it weights, unless it cannot run on this machine.
pub fn with_weights(model: &Model) -> Result<(Compiled, Weights)> {
    ensure_device(model)?;
    if model.options.random_weights {
        return with_random(model);
    }
    let (compiled, weights) = with_mapped(model, Purpose::Running)?;
    if model.target == Target::Cpu {
        ensure_fit(model, &compiled)?;
    }
    let weights = match cache::root() {
        Ok(root) => weights.with_usage_folder(root.join(cache::USAGE_FOLDER)),
        Err(_) => weights,
    };
    Ok((with_disk(model, compiled)?, weights))
}

/// Quantises the weights, if `definition` asks for that and they are at hand. A first run would otherwise do it.
pub fn quantize_ahead(model: &Model, definition: &Definition) -> Result<()> {
    let dir = model.weights_path();
    // `Model::define` has warned of weights that cannot be used.
    match dir.filter(|_| definition.numerics().weights.is_some()).and_then(|dir| Checkpoint::open(&dir).ok()) {
        Some(checkpoint)
            if definition.written().is_none() && tensors::unread_tensors(&checkpoint, definition).is_ok() =>
        {
            quantize::get_or_make(&checkpoint, definition, &model.options).map(drop)
        }
        _ => Ok(()),
    }
}

fn with_random(model: &Model) -> Result<(Compiled, Weights)> {
    let compiled = compile_to_fit(model, model.define()?)?;
    ensure_fit(model, &compiled)?;
    let weights = random_weights(model, &compiled)?;
    Ok((with_disk(model, compiled)?, weights))
}

/// Random weights for `compiled`, which need not have its cubins.
pub fn random_weights(model: &Model, compiled: &Compiled) -> Result<Weights> {
    let (overlaps, packings) = (model.options.overlap_random_weights, packings(model, compiled));
    let random = Random { seed: RANDOM_WEIGHTS_SEED, overlaps, packings };
    Ok(Weights::random_with(&compiled.executable.weights, random, block_inputs(compiled)?)?)
}

fn block_inputs(compiled: &Compiled) -> Result<Vec<(String, Vec<u8>)>> {
    let Some(program) = compiled.definition.written() else { return Ok(Vec::new()) };
    let supplied = compiled.executable.weights.iter().filter(|weight| weight.role == Role::Supplied);
    let needed = supplied.map(|weight| weight.stored_bytes() as u64).fold(0, u64::saturating_add);
    if let Some(available) = available_memory().filter(|&available| available / 4 < needed) {
        return Err(dsc_runtime::Error::WeightsDoNotFit { needed: needed.saturating_mul(4), available }.into());
    }
    Ok(inputs::made_up(program, compiled.executable.limits.max_rows))
}

pub(super) fn packings(model: &Model, compiled: &Compiled) -> Packings {
    model.options.packings(model.target, &compiled.executable.weights)
}

/// The reason for which weights are mapped.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// The model is to run here, so it has to fit.
    Running,
    Bundling,
}

/// Compiles the model and maps its weights, fetching them if need be.
pub(super) fn with_mapped(model: &Model, purpose: Purpose) -> Result<(Compiled, Weights)> {
    let compile = |definition| match purpose {
        Purpose::Running => compile_to_fit(model, definition),
        Purpose::Bundling => model.compile_as(definition),
    };
    if let Some(bundle) = &model.bundle {
        let compiled = compile(model.define()?)?;
        let supplied = tensors::from_tokenizer(compiled.definition.config(), || bundle.text_files())?;
        let weights = comparable(model, &compiled, bundle.open()?, |tensors| {
            Ok(Weights::from_bundle(&compiled.executable.weights, tensors, bundle.tensors.version, supplied)?)
        })?;
        // A CPU has kernels for every packing, so it need not copy a bundle, which may be larger than its memory.
        let weights = if model.target == Target::Cpu { weights } else { weights.repacked(packings(model, &compiled)) };
        return Ok((compiled, weights));
    }
    let files = model.required_files()?;
    // The weights will be fetched in any case, so their own configuration need not be guessed at.
    files.fetch_config()?;
    let mut definition = model.define_without_weights()?;
    let dir = files.fetch_weights(|bytes| {
        let compiled = compile(definition.clone())?;
        let MemoryNeed { needed, available } = match purpose {
            Purpose::Running => ensure_fit(model, &compiled)?,
            Purpose::Bundling => MemoryNeed { needed: compiled.footprint(1).total(), available: None },
        };
        model.notify(Notice::Download { source: files.source().to_string(), bytes, needed, available });
        Ok(())
    })?;

    let mut checkpoint = Checkpoint::open(&dir)?;
    model.adopt(&checkpoint, &mut definition)?;
    if definition.config().is_some() {
        tensors::check_routes(&checkpoint, &definition.architecture())?;
    }
    let mut supplied =
        tensors::from_tokenizer(definition.config(), || Ok(files.text_files()?.unwrap_or(dir.as_path().into())))?;
    let compiled = compile(definition)?;
    supplied.extend(block_inputs(&compiled)?);
    if let Some(configured) = compiled.definition.configured() {
        for quantized in quantize::get_or_make(&checkpoint, &configured, &model.options)? {
            checkpoint.extend(quantized);
        }
    }
    let weights = comparable(model, &compiled, checkpoint, |tensors| {
        Ok(Weights::from_checkpoint(&compiled.executable.weights, tensors, supplied)?)
    })?;
    Ok((compiled, weights))
}

/// Makes weights of `tensors` with `map`. Ranks in other processes may have found other files under the same name, so
/// if there are such ranks, the weights get a digest to compare.
fn comparable(
    model: &Model,
    compiled: &Compiled,
    tensors: Checkpoint,
    map: impl FnOnce(Checkpoint) -> Result<Weights>,
) -> Result<Weights> {
    match model.options.world {
        Some(_) => digest::identified(tensors, &compiled.executable.weights, &model.options.notify, map),
        None => map(tensors),
    }
}
