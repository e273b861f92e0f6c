//! Finds out whether a model's GPU is the CUDA simulator, and starts a sampled check on it.

use std::sync::Arc;

use dsc_driver::load::{self, Instance};
use dsc_driver::{Model, Target, is_simulator};
use dsc_engine::Drafting;
use dsc_runtime::cuda::{CudaError, SpotChecker, first_device};

use crate::{Result, check, ensure_single_rank};

/// Starts a sampled check. Returns an instance in which the CPU stands in for the model's CUDA code, and that code on
/// the simulator.
pub fn start_sampled(model: &Model) -> Result<(Instance, SpotChecker)> {
    ensure_single_rank(model, "a sampled check")?;
    if !is_simulated(model)? {
        return Err(dsc_runtime::Error::from(CudaError::CannotSample).into());
    }
    let (compiled, weights) = load::with_weights(model)?;
    let stand_in = check::stand_in(compiled.executable())?;
    let session = load::session(model, &compiled, Arc::new(stand_in), weights)?;
    let spot_checker = session.spot_checker(Arc::clone(compiled.executable()))?;
    Ok((Instance { compiled, session, drafting: Drafting::default() }, spot_checker))
}

/// Whether `model` would run on the simulator.
pub(crate) fn is_simulated(model: &Model) -> Result<bool> {
    Ok(model.target() != Target::Cpu && is_simulator(&first_device()?.name))
}
