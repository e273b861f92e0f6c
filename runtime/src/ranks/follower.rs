//! The loop of a follower, which is any rank other than 0. It carries out the orders that rank 0 sends.

use std::sync::Arc;

use dsc_abi::ExpertBudget;
use dsc_abi::TokenDim;
use dsc_abi::executable::Executable;
use dsc_kernels::Isa;
use miette::Diagnostic;
use serde::{Deserialize, Serialize};

use super::{Link, Order, Readiness, World};
use crate::artifact::fingerprint;
use crate::backend::{Backend, Portion, Setup};
use crate::backends;
use crate::error::{Error, Result};
use crate::kv::KvCacheManager;
use crate::options::SessionOptions;
use crate::sampling::Sampling;
use crate::tables::Tables;
use crate::weights::Weights;

/// The model and settings that a follower loads for itself. Its limits come from rank 0.
pub struct Member {
    pub executable: Arc<Executable>,
    pub weights: Arc<Weights>,
    pub threads: usize,
    pub isa: Isa,
    pub expert_cache: Option<ExpertBudget>,
}

/// The drafting that rank 0 has compiled for. That depends on its free memory, so a follower cannot work it out.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Lead {
    pub has_drafter: bool,
    pub max_outputs: usize,
}

/// The state with which a follower runs steps.
struct Follower {
    executable: Arc<Executable>,
    /// The follower's copy of its group's page table. Nothing else of the manager is used.
    kv_manager: KvCacheManager,
    tables: Tables,
    backend: Box<dyn Backend>,
}

/// Runs a follower, which is any rank but 0: it carries out rank 0's orders until that says to stop.
///
/// `prepare` is called only once rank 0 has its own model, so a mistake that all ranks share is reported once. Its
/// failure is reported by rank 0 too. This is not a method of [`World`], because the crate `dsc` re-exports that type
/// as stable.
pub fn follow(world: &World, prepare: impl FnOnce(Lead) -> Result<Member, String>) -> Result<()> {
    world.claim(false)?;
    follow_over(&Link::in_world(world), prepare)
}

/// Loads the model, answers rank 0, and then carries out the orders that come over `link`.
pub(super) fn follow_over(link: &Link, prepare: impl FnOnce(Lead) -> Result<Member, String>) -> Result<()> {
    let Order::Prepare { artifact, lead, weights: identity, limits, shared } = link.receive(0)? else { return Ok(()) };
    let started = prepare(lead).map_err(Readiness::Failed).and_then(|member| {
        let Member { executable, weights, threads, isa, expert_cache } = member;
        if fingerprint(&executable) != artifact {
            return Err(Readiness::OtherArtifact);
        }
        if !weights.identity().agrees_with(identity) {
            return Err(Readiness::OtherWeights);
        }
        let options =
            SessionOptions { threads, isa, limits, shared, expert_cache, resident_experts: None, show_progress: false };
        Follower::new(link, executable, &weights, &options).map_err(|error| {
            Readiness::Failed(error.help().map_or_else(|| error.to_string(), |help| format!("{error}; {help}")))
        })
    });
    link.send(0, started.as_ref().err().unwrap_or(&Readiness::Ready))?;
    let Ok(mut follower) = started else { return link.receive::<Order>(0).map(drop) };
    loop {
        match link.receive(0)? {
            Order::Stop => return Ok(()),
            order => follower.obey(link, order).map_err(|error| link.alarm.raise(link.rank, &error))?,
        }
    }
}

impl Follower {
    fn new(link: &Link, executable: Arc<Executable>, weights: &Weights, options: &SessionOptions) -> Result<Self> {
        backends::check(&executable, options)?;
        if weights.table() != executable.weights {
            return Err(Error::ForeignWeights);
        }
        let (group, weights) = (link.rank / executable.layout.tp, Arc::new(weights.for_rank(link.rank)));
        let kv_manager = KvCacheManager::of_group(group, options.limits, options.policy(&executable))?;
        let tables = Tables::new(&executable, options.limits, group)?;
        let (executable, weights, local) = (&executable, &weights, link.local);
        let backend =
            backends::start(Setup { executable, weights, options, kv_manager: &kv_manager, tables: &tables, local })?;
        Ok(Self { executable: Arc::clone(executable), kv_manager, tables, backend })
    }

    fn obey(&mut self, link: &Link, order: Order) -> Result<()> {
        let Self { executable, kv_manager, tables, backend } = self;
        match order {
            Order::Connect { ids } => link.connect(&mut **backend, executable.layout, &ids)?,
            Order::WarmUp => backend.touch_weights(&|| false),
            Order::Copy(moves) => backend.copy(&mut moves.into_iter())?,
            Order::Read { cache, bytes } => link.send_bytes(0, backend.read(cache, bytes)?)?,
            Order::Step { plan, step, pages, is_sampled } => {
                pages.iter().for_each(|(start, numbers)| kv_manager.copy_pages(*start, numbers));
                let mut stale = pages.iter().map(|(start, numbers)| *start..start + numbers.len());
                backend.send_pages(kv_manager.page_table(), &mut stale)?;
                tables.adopt(plan, step);
                backend.supply_step(&executable.plans[plan], tables)?;
                let rows = tables.count(TokenDim::Outputs);
                let answers = rows > 0 && link.rank.is_multiple_of(executable.layout.tp);
                if answers && is_sampled {
                    let rows: Vec<Sampling> = link.receive(0)?;
                    // SAFETY: rank 0 has checked the batch and its sampling against the same executable and limits,
                    // and given it pages.
                    return link.send(0, &unsafe { backend.run_sampling(plan, tables, &rows)? });
                }
                // SAFETY: rank 0 has checked the batch against the same executable and limits, and given it pages.
                unsafe { backend.run(plan, Portion::Whole, tables)? };
                if answers {
                    backend.fetch_logits(plan, rows)?;
                    for row in backend.logits(plan, rows).chunks(executable.vocabulary) {
                        link.send_bytes(0, row.iter().flat_map(|logit| logit.to_le_bytes()).collect())?;
                    }
                }
            }
            Order::Prepare { .. } | Order::Stop => {}
        }
        Ok(())
    }
}
