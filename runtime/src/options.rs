//! The options of a session: the choices that are left until a compiled model is run.

use dsc_abi::cpu::Primitive;
use dsc_abi::executable::{Code, CudaCode, Executable};
use dsc_abi::{ExpertBudget, Limits, Pools};
use dsc_kernels::Isa;

use crate::error::{Error, Result};
use crate::host;
use crate::kv::PagePolicy;
use crate::threads::MAX_THREADS;
use crate::topology::Topology;

/// The settings with which a [`crate::Session`] runs its executable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionOptions {
    /// The number of threads for each rank, from 1 to 1024. The thread that calls for a step is one of them.
    pub threads: usize,
    /// The instruction set of the primitives.
    pub isa: Isa,
    /// The limits to run with: the executable's, or lower.
    pub limits: Limits,
    /// The sizes of KV cache pools that sequences share, which also turns the prefix cache on. With `None`, each
    /// sequence has room for a whole context.
    pub shared: Option<Pools>,
    /// The amount of their host's experts that the GPUs cache. With `None`, they cache as many as they have room for.
    pub expert_cache: Option<ExpertBudget>,
    /// The amount of experts that the CPU keeps in a pool of its own, reading the others from disk. With `None`, it
    /// uses them where they are mapped.
    pub resident_experts: Option<ExpertBudget>,
    /// Whether to show a progress bar on a terminal while weights are uploaded to a GPU.
    pub show_progress: bool,
}

impl SessionOptions {
    /// The default options: an equal share of the cores, the best instruction set, and the limits that the executable
    /// was compiled for.
    pub fn new(executable: &Executable) -> Self {
        Self {
            threads: (Topology::detect().default_threads() / executable.layout.ranks()).clamp(1, MAX_THREADS),
            isa: Isa::detect(),
            limits: executable.limits,
            shared: None,
            expert_cache: None,
            resident_experts: None,
            show_progress: false,
        }
    }

    /// The sizes of the KV cache pools of each group of ranks.
    pub fn pools(&self) -> Pools {
        self.shared.unwrap_or(self.limits.pools())
    }

    pub(crate) fn policy(&self, executable: &Executable) -> PagePolicy {
        match (&executable.code, self.shared) {
            (Code::Cuda(_), None) => PagePolicy::Fixed,
            _ => PagePolicy::OnDemand { pages: self.pools().pages },
        }
    }

    /// Refuses what the executable or this CPU does not allow.
    pub(crate) fn check(&self, executable: &Executable) -> Result<()> {
        let Self { threads, isa, limits, .. } = *self;
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::ThreadCount { threads });
        }
        if !Isa::supported().contains(&isa) {
            return Err(Error::UnsupportedIsa { isa });
        }
        if let Code::Cuda(CudaCode { host: Some(host), .. }) = &executable.code
            && host.imports.iter().any(|primitive| matches!(primitive, Primitive::RoundToInt8(_)))
            && !isa.fuses_multiply_adds()
        {
            return Err(Error::UnlikeHost { isa });
        }
        if self.resident_experts.is_some() && executable.layout.ranks() > 1 {
            return Err(Error::ExpertsNotInFiles);
        }
        for ((name, requested), (_, compiled)) in limits.by_name().into_iter().zip(executable.limits.by_name()) {
            if !(1..=compiled).contains(&requested) {
                return Err(Error::LimitOutOfRange { name, requested, compiled });
            }
        }
        let (pages, least) = (self.pools().pages, limits.pages_per_sequence());
        if !(least..=i32::MAX as usize).contains(&pages) {
            return Err(Error::PoolSize { pages, least });
        }
        executable.cpu_code().map(host::check_cpu).transpose()?;
        Ok(())
    }
}
