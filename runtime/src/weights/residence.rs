//! Places a CPU's weights in physical memory: each NUMA node's part in that node, and in huge pages where they fit.
//!
//! Nothing is copied. The weights stay in the page cache, at their addresses, and the kernel exchanges the pages.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::pages::{self, Advice, addresses, page_bytes};
use super::touch_pages;
use crate::threads::Team;
use crate::topology::{NodeThreads, Placement};

/// The most ranges that are given advice. Each splits a mapping, and a process may have only some tens of thousands.
const MAX_ADVISED_RANGES: usize = 4096;

/// The most time for joining small pages into huge ones. The next start goes on where this one stopped.
const COLLAPSE_BUDGET: Duration = Duration::from_secs(5);

/// The most bytes that a thread pages in or moves at a time.
const PIECE_BYTES: usize = 32 << 20;

/// How many misplaced pages a thread collects before it moves them, as each move interrupts every CPU.
const MOVE_BATCH_PAGES: usize = 16 << 10;

/// The addresses of weights that should be in huge pages.
#[derive(Default)]
pub(crate) struct HugePages {
    /// Ranges of whole huge pages, the longest first.
    ranges: Vec<Range<usize>>,
    bytes: usize,
}

impl HugePages {
    /// Finds the huge pages of `bytes` that hold only `weights`, and only what one node reads.
    pub(crate) fn new(weights: &[&[u8]], placement: &Placement, bytes: usize) -> Self {
        let of_node = |node| {
            let parts = weights.iter().map(|weight| part(weight, node, placement.threads(), page_bytes()));
            whole_huge_pages(parts.map(addresses).collect(), bytes)
        };
        let mut ranges: Vec<_> = placement.nodes.iter().flat_map(of_node).collect();
        ranges.sort_by_key(|range| Reverse(range.len()));
        Self { ranges, bytes }
    }

    /// Has the system use huge pages for what it has yet to page in.
    pub(crate) fn advise(&self) {
        for range in self.ranges.iter().take(MAX_ADVISED_RANGES) {
            pages::advise(range.clone(), Advice::HugePage);
        }
    }

    /// Joins the pages that were cached as small ones, stopping early if `is_enough` returns true.
    pub(crate) fn collapse(&self, is_enough: impl Fn() -> bool) {
        let deadline = Instant::now() + COLLAPSE_BUDGET;
        let starts = self.ranges.iter().flat_map(|range| range.clone().step_by(self.bytes));
        for start in starts.take_while(|_| !is_enough() && Instant::now() < deadline) {
            pages::advise(start..start + self.bytes, Advice::Collapse);
        }
    }
}

/// Pages `weights` in, with each node's part in that node's memory. Does nothing on a machine with one node, if a
/// node's part would not fit, or if the user has set a memory policy.
///
/// The threads that will read a part page it in, which puts most new pages in the right node. They then move the rest:
/// those that were cached already, and those that another node's thread read ahead.
pub(crate) fn distribute(weights: &[&[u8]], placement: &Placement, team: &mut Team) {
    let Some(shares) = Share::of_nodes(weights, placement).filter(|_| !pages::has_memory_policy()) else { return };
    team.run(&|member| {
        let node = placement.nodes.partition_point(|node| node.threads.end <= member.thread);
        shares[node].page_in();
        member.barrier();
        shares[node].gather();
    });
}

/// The pieces of the weights that one node should hold. Its threads take them in turn, in each of two passes.
struct Share<'a> {
    node: usize,
    /// The pieces in order of address, which suits a disk.
    pieces: Vec<&'a [u8]>,
    paged_in: AtomicUsize,
    gathered: AtomicUsize,
}

impl<'a> Share<'a> {
    /// The share of each node, unless one of them has no room for it.
    fn of_nodes(weights: &[&'a [u8]], placement: &Placement) -> Option<Vec<Self>> {
        let share = |node: &NodeThreads| {
            let memory = node.memory?;
            let parts = weights.iter().map(|weight| part(weight, node, placement.threads(), page_bytes()));
            let mut pieces: Vec<_> = parts.flat_map(|part| part.chunks(PIECE_BYTES)).collect();
            pieces.sort_by_key(|piece| piece.as_ptr());
            // A node that is filled to the brim would evict the start of its share to make room for the end.
            let needed: u64 = pieces.iter().map(|piece| piece.len() as u64).sum();
            let fits = memory.bytes.is_none_or(|bytes| needed <= bytes - bytes / 10);
            fits.then(|| Self { node: memory.id, pieces, paged_in: 0.into(), gathered: 0.into() })
        };
        placement.nodes.iter().map(share).collect()
    }

    /// Reads the pieces, and splits any large page that one shares with another node's, since a page moves as a whole.
    fn page_in(&self) {
        for piece in self.take(&self.paged_in) {
            touch_pages(piece);
            let mut pages = pages_of(piece);
            for page in pages::outside(self.node, pages.next().into_iter().chain(pages.next_back())) {
                pages::advise(page..page + page_bytes(), Advice::Cold);
            }
        }
    }

    /// Moves the pages that lie in other nodes.
    fn gather(&self) {
        let mut strays = Vec::new();
        for piece in self.take(&self.gathered) {
            // Splitting a file's page unmaps it, and only mapped pages can move.
            touch_pages(piece);
            strays.extend(pages::outside(self.node, pages_of(piece)));
            if strays.len() >= MOVE_BATCH_PAGES {
                pages::move_to(self.node, &std::mem::take(&mut strays));
            }
        }
        pages::move_to(self.node, &strays);
    }

    fn take(&self, taken: &AtomicUsize) -> impl Iterator<Item = &'a [u8]> {
        std::iter::from_fn(move || self.pieces.get(taken.fetch_add(1, Ordering::Relaxed)).copied())
    }
}

/// The part of `weight` that `node` reads, in a team of `threads`. Rows lie in order in every packing, so that is the
/// node's fraction of the bytes, as it is of the tiles. Parts meet at the nearest boundary between pages.
fn part<'a>(weight: &'a [u8], node: &NodeThreads, threads: usize, page_bytes: usize) -> &'a [u8] {
    let Range { start, end } = addresses(weight);
    let offset = |thread: usize| match thread {
        0 => 0,
        _ if thread == threads => weight.len(),
        _ => ((start + weight.len() * thread / threads + page_bytes / 2) & !(page_bytes - 1)).clamp(start, end) - start,
    };
    &weight[offset(node.threads.start)..offset(node.threads.end)]
}

/// The addresses of the pages that start within `piece`. So a page that two pieces share belongs to one of them.
fn pages_of(piece: &[u8]) -> impl DoubleEndedIterator<Item = usize> {
    let Range { start, end } = addresses(piece);
    (start.next_multiple_of(page_bytes())..end).step_by(page_bytes())
}

/// The aligned huge pages of `huge_bytes` that lie wholly within `ranges`, as ranges of addresses. Gaps of less than a
/// small page count as covered.
fn whole_huge_pages(mut ranges: Vec<Range<usize>>, huge_bytes: usize) -> Vec<Range<usize>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, run| {
        let is_joined = next.start < run.end + page_bytes();
        if is_joined {
            run.end = run.end.max(next.end);
        }
        is_joined
    });
    let inner = ranges.into_iter().map(|run| run.start.next_multiple_of(huge_bytes)..run.end / huge_bytes * huge_bytes);
    inner.filter(|run| !run.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::region;
    use crate::topology::machines::Machine;

    const MEBIBYTE: usize = 1 << 20;

    #[test]
    fn every_page_goes_to_the_node_that_has_its_rows() {
        let (memory, page) = (region::map(200 * page_bytes(), "a test").unwrap(), page_bytes());
        let (first, rest) = memory.split_at(100 * page + 8);
        let (tiny, second) = rest.split_at(16);
        let shares = Share::of_nodes(&[second, tiny, first], &Machine::new(4, 4, 4, 1).placement(16)).unwrap();
        let mut homes = vec![Vec::new(); 200];
        for share in shares {
            for address in share.pieces.iter().flat_map(|piece| pages_of(piece)) {
                homes[(address - memory.as_ptr().addr()) / page].push(share.node);
            }
        }
        // The page that the weights share starts in the first one's last quarter.
        assert_eq!(homes, Vec::from_iter((0..200).map(|page| [if page == 100 { 3 } else { page % 100 / 25 }])));
    }

    #[test]
    fn nothing_is_distributed_on_one_node_or_if_a_node_is_too_small() {
        let memory = region::map(100 * MEBIBYTE, "a test").unwrap();
        let is_distributed = |nodes, copies| {
            Share::of_nodes(&vec![&memory[..]; copies], &Machine::new(nodes, 4, 2, 1).placement(4)).is_some()
        };
        assert_eq!([is_distributed(1, 1), is_distributed(2, 18), is_distributed(2, 19)], [false, true, false]);
    }

    #[test]
    fn huge_pages_span_neighbours_but_neither_gaps_nor_nodes() {
        let memory = region::map(40 * MEBIBYTE, "a test").unwrap();
        let memory = &memory[memory.as_ptr().align_offset(2 * MEBIBYTE)..];
        let weights = [1..3, 3..9, 12..32].map(|span| &memory[span.start * MEBIBYTE..span.end * MEBIBYTE]);
        let found = |placement| {
            let mebibytes = |address: usize| (address - memory.as_ptr().addr()) / MEBIBYTE;
            let HugePages { ranges, .. } = HugePages::new(&weights, &placement, 2 * MEBIBYTE);
            Vec::from_iter(ranges.into_iter().map(|range| mebibytes(range.start)..mebibytes(range.end)))
        };
        assert_eq!(found(Placement::unpinned(4)), [12..32, 2..8]);
        assert_eq!(found(Machine::new(2, 2, 2, 1).placement(4)), [12..22, 22..32, 4..6, 6..8]);
    }

    /// The second node is made up, so the system refuses the moves to it.
    #[test]
    fn a_mapped_file_keeps_its_contents() {
        let bytes = Vec::from_iter((0..9 * MEBIBYTE).map(|index| (index % 251) as u8));
        let mut file = tempfile::tempfile().unwrap();
        std::io::Write::write_all(&mut file, &bytes).unwrap();
        // SAFETY: the file has no name, so nothing else can change it.
        let mapped = unsafe { memmap2::Mmap::map(&file) }.unwrap();
        let (weights, placement) = ([&mapped[40..5000], &mapped[5000..]], Machine::new(2, 2, 2, 1).placement(4));
        let huge_pages = HugePages::new(&weights, &placement, 2 * MEBIBYTE);
        huge_pages.advise();
        distribute(&weights, &placement, &mut Team::new(&placement).unwrap());
        huge_pages.collapse(|| false);
        assert!(mapped[..] == bytes);
    }
}
