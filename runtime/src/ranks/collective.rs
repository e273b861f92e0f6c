//! An exchange as calls that both NCCL and MPI have. Groups differ in their rows, so each is the root of a call.

use crate::executable::{Exchange, Filled, Layout};
use crate::session::Tables;

/// One call. `from` and `to` are places in the arena, and the two do not overlap.
#[derive(Clone, Copy)]
pub(crate) struct Collective {
    pub(crate) kind: Kind,
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) bytes: usize,
}

/// The first is among the ranks of a group. The others are among those that have the same place in theirs.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    AllReduce,
    /// Only the rank of this group reads `from`.
    Broadcast {
        root: usize,
    },
    /// Only the rank of this group writes `to`.
    Reduce {
        root: usize,
    },
}

impl Collective {
    /// Every rank knows the rows of every group, so all leave out the same empty calls.
    pub(crate) fn calls(
        exchange: Exchange,
        from: Filled,
        to: usize,
        layout: Layout,
        rank: usize,
        tables: &Tables,
    ) -> impl Iterator<Item = Self> {
        let own = rank / layout.tp;
        let groups = if exchange == Exchange::Sum { own..own + 1 } else { 0..layout.dp };
        let calls = groups.scan(0, move |pooled, root| {
            let bytes = tables.rows_of(root, from.space) * from.row_bytes;
            let start = std::mem::replace(pooled, *pooled + bytes);
            Some(match exchange {
                Exchange::Sum => Self { kind: Kind::AllReduce, from: from.offset, to, bytes },
                Exchange::Pool => Self { kind: Kind::Broadcast { root }, from: from.offset, to: to + start, bytes },
                Exchange::Return => Self { kind: Kind::Reduce { root }, from: from.offset + start, to, bytes },
            })
        });
        calls.filter(|call| call.bytes > 0)
    }
}
