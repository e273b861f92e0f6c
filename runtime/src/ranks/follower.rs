//! A follower: any rank other than rank 0, whose orders it carries out.

use std::sync::Arc;

use dsc_abi::TokenDim;
use dsc_abi::executable::Executable;
use dsc_kernels::Isa;
use miette::Diagnostic;

use super::{Connection, Link, Order, Readiness};
use crate::artifact::fingerprint;
use crate::error::{Error, Result};
use crate::session::{Device, KvCacheManager, Options, Portion, Tables};
use crate::weights::Weights;

/// The model and settings that a follower loads for itself. Its limits come from rank 0.
pub struct Member {
    pub executable: Arc<Executable>,
    pub weights: Arc<Weights>,
    pub threads: usize,
    pub isa: Isa,
}

struct Follower {
    executable: Arc<Executable>,
    /// Holds a copy of the group's page table. A follower uses nothing else of it.
    kv_manager: KvCacheManager,
    tables: Tables,
    device: Device,
}

pub(super) fn follow(link: &Link, prepare: impl FnOnce() -> Result<Member, String>) -> Result<()> {
    let Order::Prepare { artifact, weights: sample, limits, shared } = link.receive(0)? else { return Ok(()) };
    let started = prepare().map_err(Readiness::Failed).and_then(|Member { executable, weights, threads, isa }| {
        if fingerprint(&executable) != artifact {
            return Err(Readiness::OtherArtifact);
        }
        if weights.sample() != sample {
            return Err(Readiness::OtherWeights);
        }
        let options = Options { threads, isa, limits, shared, show_progress: false };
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
    fn new(link: &Link, executable: Arc<Executable>, weights: &Weights, options: &Options) -> Result<Self> {
        options.check(&executable)?;
        if weights.table() != executable.weights {
            return Err(Error::ForeignWeights);
        }
        let (group, weights) = (link.rank / executable.layout.tp, Arc::new(weights.for_rank(link.rank)));
        let kv_manager = KvCacheManager::of_group(group, options.limits, options.policy(&executable))?;
        let tables = Tables::new(&executable, options.limits, group)?;
        let device = Device::new(&executable, &weights, options, (&kv_manager, &tables), link.local)?;
        Ok(Self { executable, kv_manager, tables, device })
    }

    fn obey(&mut self, link: &Link, order: Order) -> Result<()> {
        let Self { executable, kv_manager, tables, device } = self;
        match order {
            Order::Connect { ids } => device.connect(Connection { link, ids: &ids })?,
            Order::WarmUp => device.touch_weights(|| false),
            Order::Copy(moves) => device.copy(moves.into_iter())?,
            Order::Step { plan, step, pages } => {
                pages.iter().for_each(|(start, numbers)| kv_manager.copy_pages(*start, numbers));
                device.send_pages(kv_manager, pages.iter().map(|(start, numbers)| *start..start + numbers.len()))?;
                tables.adopt(plan, step);
                // SAFETY: rank 0 has checked the batch against the same executable and limits, and given it pages.
                unsafe { device.run(plan, Portion::Whole, tables)? };
                if link.rank.is_multiple_of(executable.layout.tp) {
                    let rows = tables.count(TokenDim::Outputs);
                    device.fetch_logits(plan, rows)?;
                    for row in device.logits(plan, rows).chunks(executable.vocabulary) {
                        link.send_bytes(0, row.iter().flat_map(|logit| logit.to_le_bytes()).collect())?;
                    }
                }
            }
            Order::Prepare { .. } | Order::Stop => {}
        }
        Ok(())
    }
}
