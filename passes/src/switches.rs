//! The optimisations for GPUs that can be turned off one by one, so that hardware can judge each.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// An optimisation for GPUs. Only [`Self::OneTerm`] and [`Self::Latents`] change a bit of an invariant plan's results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    /// Several thread blocks share the KV cache of one attention.
    SplitKv,
    /// The warps of a thread block share the reduction dimension of a matmul with few rows.
    SplitK,
    /// A matmul with few columns has a work item for each part of its reduction dimension.
    SplitDepth,
    /// The copies of one expert's weights start while those of the last are multiplied.
    DotPipeline,
    /// A thread block asks for its first weights or cache entries as soon as it knows where they lie.
    Prefetch,
    /// A launch starts while the one before it still runs.
    DependentLaunch,
    /// A kernel does what it can before it waits for the launch before its own.
    LateWait,
    /// Element-wise loops and reductions use the whole thread block, and have many loads in flight.
    WideLoops,
    /// A loop over a few numbers keeps them in the registers of one warp.
    WarpLoops,
    /// Matmuls of many rows use `wgmma` on sm_90.
    Wgmma,
    /// The two warpgroups of such a matmul take turns at the tensor cores.
    PingPong,
    /// An expert's matmul has code for more counts of rows, and so multiplies less padding.
    RaggedRows,
    /// Light kernels are held to the registers that leave room for a second thread block.
    TwoBlocks,
    /// Stages use all the shared memory of the chip, and not only what every chip has.
    SharedMemory,
    /// Attention takes each query and each softmax weight as one f16, where the numerics allow that, and not as a sum
    /// of two.
    OneTerm,
    /// Several thread blocks share the element-wise work of one long row.
    SplitRows,
    /// Several thread blocks share the columns of one tile of a matmul.
    SplitColumns,
    /// On sm_90, attention over wide latents has a form of its own.
    Latents,
    /// A matmul's sums go from registers into its epilogue, and not by way of a stage.
    RegisterEpilogue,
}

/// The smallest unit for which tuning can flip a [`Switch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Kernel,
    /// The switch decides which kernels a block has.
    Block,
    /// The switch decides how the launches of a plan follow each other.
    Step,
    /// The switch changes results, so tuning may not flip it.
    Model,
}

/// Each switch with its name.
const NAMES: [(Switch, &str); 19] = [
    (Switch::SplitKv, "split-kv"),
    (Switch::SplitK, "split-k"),
    (Switch::SplitDepth, "split-depth"),
    (Switch::DotPipeline, "dot-pipeline"),
    (Switch::Prefetch, "prefetch"),
    (Switch::DependentLaunch, "dependent-launch"),
    (Switch::LateWait, "late-wait"),
    (Switch::WideLoops, "wide-loops"),
    (Switch::WarpLoops, "warp-loops"),
    (Switch::Wgmma, "wgmma"),
    (Switch::PingPong, "ping-pong"),
    (Switch::RaggedRows, "ragged-rows"),
    (Switch::TwoBlocks, "two-blocks"),
    (Switch::SharedMemory, "shared-memory"),
    (Switch::OneTerm, "one-term"),
    (Switch::SplitRows, "split-rows"),
    (Switch::SplitColumns, "split-columns"),
    (Switch::Latents, "latents"),
    (Switch::RegisterEpilogue, "register-epilogue"),
];

impl Switch {
    /// Every switch.
    pub fn all() -> impl Iterator<Item = Self> {
        NAMES.into_iter().map(|(switch, _)| switch)
    }

    fn scope(self) -> Scope {
        match self {
            Self::SplitKv | Self::SplitK | Self::SplitRows | Self::DotPipeline | Self::Prefetch => Scope::Kernel,
            Self::WideLoops | Self::WarpLoops | Self::Wgmma | Self::RegisterEpilogue => Scope::Kernel,
            Self::PingPong | Self::RaggedRows | Self::TwoBlocks | Self::SharedMemory => Scope::Kernel,
            Self::LateWait | Self::SplitColumns => Scope::Kernel,
            Self::SplitDepth => Scope::Block,
            Self::DependentLaunch => Scope::Step,
            Self::OneTerm | Self::Latents => Scope::Model,
        }
    }
}

/// A set of switches. Its text is their names, with commas between.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Switches(u32);

/// A name that no switch has.
#[derive(Clone, Debug, thiserror::Error)]
#[error("`{0}` is not one of {names}", names = NAMES.map(|(_, name)| name).join(", "))]
pub struct UnknownSwitch(String);

impl Switches {
    pub const NONE: Self = Self(0);

    pub fn has(self, switch: Switch) -> bool {
        self.0 >> switch as u32 & 1 == 1
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::NONE
    }

    /// Adds `switch` if the set lacks it, and else removes it.
    pub fn flipped(self, switch: Switch) -> Self {
        Self(self.0 ^ 1 << switch as u32)
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The switches of this set that have this `scope`. A file of tuning results may name others, which must have no
    /// effect.
    pub(crate) fn within(self, scope: Scope) -> Self {
        Switch::all().filter(|&switch| self.has(switch) && switch.scope() == scope).collect()
    }
}

impl FromIterator<Switch> for Switches {
    fn from_iter<I: IntoIterator<Item = Switch>>(switches: I) -> Self {
        Self(switches.into_iter().fold(0, |bits, switch| bits | 1 << switch as u32))
    }
}

impl FromStr for Switches {
    type Err = UnknownSwitch;

    fn from_str(text: &str) -> Result<Self, UnknownSwitch> {
        let named = |name: &str| {
            let found = NAMES.into_iter().find(|(_, known)| *known == name);
            found.map(|(switch, _)| switch).ok_or_else(|| UnknownSwitch(name.to_owned()))
        };
        text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(named).collect()
    }
}

impl fmt::Display for Switches {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<&str> =
            NAMES.into_iter().filter(|&(switch, _)| self.has(switch)).map(|(_, name)| name).collect();
        f.write_str(&names.join(","))
    }
}

impl From<Switches> for String {
    fn from(switches: Switches) -> Self {
        switches.to_string()
    }
}

impl TryFrom<String> for Switches {
    type Error = UnknownSwitch;

    fn try_from(text: String) -> Result<Self, UnknownSwitch> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_in_any_order_and_an_unknown_one_is_refused() {
        let switches: Switches = "wgmma, split-k,wgmma,".parse().unwrap();
        assert_eq!(switches.to_string(), "split-k,wgmma");
        assert!(switches.has(Switch::SplitK) && !switches.has(Switch::SplitKv));
        let error = "wgmma,tma".parse::<Switches>().unwrap_err().to_string();
        assert!(error.starts_with("`tma` is not one of split-kv, split-k, "), "{error}");
    }
}
