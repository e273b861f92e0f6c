//! Tests how many launches a decode step takes at real widths, in the plans for each chip.

use std::iter::zip;

use dsc::{Chips, Target};
use dsc_abi::Limits;
use dsc_driver::compile::{CompileOptions, numerics, plan};
use dsc_kernels::Isa;
use dsc_models::families::deepseek_v41::{DeepseekV41, LayerMode};
use dsc_models::{Architecture, Settings};
use dsc_passes::{Invocation, Passes};

use crate::support::{DEFAULT, built_in, program};

const CHIPS: [u16; 3] = [80, 90, 120];

/// The launches of a default decode step on `chip`, and those of each layer but the first. Engram's lookups and their
/// projections run between two layers, and count for neither.
fn launches(model: &Architecture, chip: u16) -> (usize, Vec<usize>) {
    let target = Target::Cuda(Chips::new(&[chip]).unwrap());
    let (limits, passes) = (Limits { max_rows: 1, ..DEFAULT.limits }, Passes { invariant: true, ..Passes::ALL });
    let program = program(model, numerics(target, &Settings::default(), Isa::Portable));
    let step = &plan(&program, CompileOptions { target, limits, passes }).unwrap().plans[0];
    let ends = step.layers.iter().map(|state| *step.buffers[state.0].live.start());
    let is_own = |launch: &&Vec<Invocation>| !launch.iter().any(|call| call.keys.block.starts_with("lookup"));
    let between = |(before, end): (usize, usize)| step.launches[before + 1..=end].iter().filter(is_own).count();
    (step.launches.len(), zip(ends.clone(), ends.skip(1)).map(between).collect())
}

#[test]
fn v2_lite_takes_eight_for_a_layer_with_experts() {
    for chip in CHIPS {
        let (step, layers) = launches(&built_in("deepseek-v2-lite"), chip);
        assert!(step <= 222 && layers.len() == 26, "sm_{chip}: {step} for {layers:?}");
        assert!(layers.iter().all(|count| (1..=8).contains(count)), "sm_{chip}: {layers:?}");
    }
}

#[test]
fn v41_takes_at_most_twelve_for_a_reuse_layer() {
    let model = built_in("deepseek-v4.1-flash");
    let modes = &model.family::<DeepseekV41>().unwrap().layers[1..];
    for chip in CHIPS {
        let reusing = zip(modes, launches(&model, chip).1).filter(|&(&mode, _)| mode == LayerMode::Reuse);
        let counts: Vec<usize> = reusing.map(|(_, count)| count).collect();
        assert!(!counts.is_empty() && counts.iter().all(|count| (1..=12).contains(count)), "sm_{chip}: {counts:?}");
    }
}
