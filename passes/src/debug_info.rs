//! What an executable keeps of the IR that it was compiled from, so that no tool has to compile it again.

use dsc_abi::executable::Executable;
use dsc_ir::Program;

use crate::Planned;

/// The program and the plans behind an executable. Plans, launches and calls are in the executable's order.
#[derive(Clone, Debug)]
pub struct DebugInfo {
    pub program: Program,
    pub planned: Planned,
}

/// Debug information that does not describe its executable.
#[derive(Clone, Debug, thiserror::Error)]
pub enum BadDebugInfo {
    #[error("the artifact's record of its IR cannot be decoded ({0})")]
    Undecodable(#[from] postcard::Error),
    #[error("the artifact's record of its IR has other launches than its code")]
    OtherLaunches,
}

impl DebugInfo {
    /// The bytes for [`Executable::debug_info`]. A change to their form needs a new format version of artifacts.
    pub fn encode(program: &Program, planned: &Planned) -> Vec<u8> {
        postcard::to_stdvec(&(program, planned)).expect("postcard encodes every type in a plan")
    }

    /// Decodes the debug information of `executable`, and checks that it has the same launches.
    pub fn of(executable: &Executable) -> Result<Self, BadDebugInfo> {
        let (program, planned): (Program, Planned) = postcard::from_bytes(&executable.debug_info)?;
        let recorded = planned.plans.iter().flat_map(|plan| &plan.launches).map(Vec::len);
        let compiled = executable.plans.iter().flat_map(|plan| &plan.launches).map(Vec::len);
        if recorded.eq(compiled) { Ok(Self { program, planned }) } else { Err(BadDebugInfo::OtherLaunches) }
    }
}
