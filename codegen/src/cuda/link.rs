//! Generates a program's CUDA modules, and links their cubins into an executable.

use std::collections::BTreeSet;
use std::iter::zip;

use dsc_abi::Limits;
use dsc_abi::executable::{Code, Executable};
use dsc_ir::Program;
use dsc_passes::Planned;

use super::chips::Profile;
use super::encoded::grids_for;
use super::launches::code;
use super::{Nvrtc, PRELUDE, Slowdown, standalone};
use crate::link::LoweredProgram;
use crate::{Error, cpu};

/// The source of the functions that the runtime launches by name, such as the sampler.
const SUPPORT: &str = include_str!("support.cuh");

/// A program as CUDA C++.
#[derive(Clone, Debug)]
pub struct Generated {
    /// The executable, which is complete except that it has no cubins.
    pub executable: Executable,
    /// The translation unit of each module.
    pub units: Vec<String>,
    entries: Vec<String>,
}

/// Compiles `planned` for each of `chips`. Returns the executable, which keeps launches and calls in their order, and
/// anything that the assembler says will make it slow.
pub fn link(
    nvrtc: &Nvrtc,
    program: &Program,
    planned: &Planned,
    limits: Limits,
    chips: &[u16],
) -> Result<(Executable, Vec<Slowdown>), Error> {
    let Generated { mut executable, units, .. } = generate(program, planned, limits, chips)?;
    let Code::Cuda(code) = &mut executable.code else { unreachable!("it was generated for CUDA") };
    let (chips, slowdowns) = nvrtc.cubins(&units, chips)?;
    code.chips = chips;
    Ok((executable, slowdowns))
}

/// Generates the source of `planned`, which is the part of [`link`] that needs no NVRTC.
pub fn generate(program: &Program, planned: &Planned, limits: Limits, chips: &[u16]) -> Result<Generated, Error> {
    let lowered = LoweredProgram::new(planned, limits)?;
    let (mut units, mut entries) = (Vec::new(), Vec::new());
    let executable = lowered.link(program, limits, |plans| {
        let (mut code, sources) = code(plans, planned, &lowered.distinct, limits, Profile::of(chips));
        let hosted = plans.iter().flat_map(|plan| plan.host_launches.iter().flat_map(|&launch| &plan.launches[launch]));
        let hosted: BTreeSet<usize> = hosted.map(|call| call.kernel).collect();
        if !hosted.is_empty() {
            code.host = Some(cpu::compile(&lowered.distinct, |kernel| hosted.contains(&kernel))?);
        }
        units = vec![String::new(); code.support_module];
        zip(&code.functions, &sources).for_each(|(function, source)| units[function.module].extend(["\n", source]));
        units.iter_mut().for_each(|unit| *unit = with_prelude(unit));
        entries = sources;
        Ok(Code::Cuda(code))
    })?;
    units.push(SUPPORT.to_owned());
    Ok(Generated { executable, units, entries })
}

impl Generated {
    /// The generated code as a file to read and to compile alone, which opens with this `title`.
    pub fn standalone(&self, title: &str) -> String {
        let kernels = self.entries.join("\n");
        let helpers = standalone::needed_of(PRELUDE, &(grids_for(&kernels) + &kernels)) + &grids_for(&kernels);
        // The heading and the comment before the kernels add six lines.
        let line = helpers.lines().count() + 6;
        format!(
            "// {title}. It was written by dsc, and needs no header.\n// The kernels start at line {line}, after their helpers.\n\n\
             {helpers}// The kernels.\n\n{kernels}"
        )
    }

    /// The generated code as one file.
    pub fn text(&self) -> String {
        with_prelude(&format!("\n{}", self.entries.join("\n")))
    }
}

fn with_prelude(entries: &str) -> String {
    [PRELUDE, &grids_for(entries), entries].concat()
}
