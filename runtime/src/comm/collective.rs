//! Expresses a collective as calls that both NCCL and MPI have. Groups differ in their number of rows, so an all-gather
//! is a broadcast from each group, and a reduce-scatter is a reduce to each.

use dsc_abi::executable::Filled;
use dsc_abi::{Collective, ParallelConfig};

use crate::tables::Tables;

/// One call to NCCL or MPI. `from` and `to` are offsets in the arena, and the two ranges do not overlap.
#[derive(Clone, Copy)]
pub(crate) struct CollectiveCall {
    pub(crate) kind: Kind,
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) bytes: usize,
}

/// The kind of a collective call. An all-reduce is among the ranks of a group. A broadcast or a reduce is among the
/// ranks that have the same index within their groups.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    AllReduce,
    /// Part of an all-gather. Only the rank in the group `root` reads `from`.
    Broadcast {
        root: usize,
    },
    /// Part of a reduce-scatter. Only the rank in the group `root` writes `to`.
    Reduce {
        root: usize,
    },
}

impl CollectiveCall {
    /// The calls that `rank` makes for a collective. Every rank knows the rows of every group, so all leave out the
    /// same empty calls.
    pub(crate) fn calls(
        collective: Collective,
        from: Filled,
        to: usize,
        layout: ParallelConfig,
        rank: usize,
        tables: &Tables,
    ) -> impl Iterator<Item = Self> {
        let own = rank / layout.tp;
        let groups = if collective == Collective::AllReduce { own..own + 1 } else { 0..layout.dp };
        let calls = groups.scan(0, move |pooled, root| {
            let bytes = tables.rows_of(root, from.dim) * from.row_bytes;
            let start = std::mem::replace(pooled, *pooled + bytes);
            Some(match collective {
                Collective::AllReduce => Self { kind: Kind::AllReduce, from: from.buffer, to, bytes },
                Collective::AllGather => {
                    Self { kind: Kind::Broadcast { root }, from: from.buffer, to: to + start, bytes }
                }
                Collective::ReduceScatter(_) => {
                    Self { kind: Kind::Reduce { root }, from: from.buffer + start, to, bytes }
                }
            })
        });
        calls.filter(|call| call.bytes > 0)
    }
}
