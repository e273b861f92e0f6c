//! Streaming top-k, with which sparse attention selects its cache entries.
//!
//! Candidates are appended in order of id. When there are twice too many, a selection in linear time drops the worse
//! half, and the worst remaining score becomes the threshold that later scores have to beat.

use std::slice;

use dsc_abi::cpu::{BestBegin, BestEnd, BestOffer, best_state_bytes};

/// The header of the state. Three arrays of `capacity` words follow it.
#[repr(C, align(64))]
struct Header {
    k: usize,
    capacity: usize,
    len: usize,
    /// The threshold: a candidate is kept only if its rank is higher.
    bar: u32,
}

struct Candidates<'a> {
    header: &'a mut Header,
    ids: &'a mut [u32],
    ranks: &'a mut [u32],
    /// Scratch memory for the selection, which would otherwise spoil the order of the ranks.
    spare: &'a mut [u32],
}

impl Candidates<'_> {
    /// Views the candidates in `state`, which [`begin`] must have initialised.
    unsafe fn new(state: *mut u8) -> Self {
        // SAFETY: `begin` wrote the header, and chose a capacity that fits the state.
        let (header, words) = unsafe {
            let header = &mut *state.cast::<Header>();
            let words = slice::from_raw_parts_mut(state.add(size_of::<Header>()).cast::<u32>(), 3 * header.capacity);
            (header, words)
        };
        let (ids, words) = words.split_at_mut(header.capacity);
        let (ranks, spare) = words.split_at_mut(header.capacity);
        Self { header, ids, ranks, spare }
    }

    /// Drops all but the best `k`.
    fn trim(&mut self) {
        let Header { k, len, .. } = *self.header;
        if len <= k {
            return;
        }
        let spare = &mut self.spare[..len];
        spare.copy_from_slice(&self.ranks[..len]);
        let (_, &mut bar, above) = spare.select_nth_unstable(len - k);
        let mut ties_left = 1 + above.iter().filter(|&&rank| rank == bar).count();
        let mut kept = 0;
        // Half of the candidates are kept, so a branch here would be mispredicted.
        for index in 0..len {
            let rank = self.ranks[index];
            (self.ranks[kept], self.ids[kept]) = (rank, self.ids[index]);
            let wins_tie = (rank == bar) & (ties_left > 0);
            ties_left -= usize::from(wins_tie);
            kept += usize::from((rank > bar) | wins_tie);
        }
        (self.header.len, self.header.bar) = (kept, bar);
    }
}

/// Maps a score to an integer above zero that has the same order.
fn rank(score: f32) -> u32 {
    // `max` turns NaN into its other operand, and adding zero turns -0 into +0.
    let bits = (score.max(f32::NEG_INFINITY) + 0.0).to_bits();
    if bits >> 31 == 0 { bits | 1 << 31 } else { !bits }
}

pub(crate) unsafe extern "C" fn begin(arguments: *const u8) {
    // SAFETY: the caller passes a `BestBegin`, whose state is aligned and has room for a header.
    unsafe {
        let BestBegin { state, k } = arguments.cast::<BestBegin>().read_unaligned();
        let capacity = (best_state_bytes(k) - size_of::<Header>()) / size_of::<[u32; 3]>();
        state.cast::<Header>().write(Header { k, capacity, len: 0, bar: 0 });
    }
}

pub(crate) unsafe extern "C" fn offer(arguments: *const u8) {
    // SAFETY: the caller passes a `BestOffer`.
    let BestOffer { state, scores, count, first } = unsafe { arguments.cast::<BestOffer>().read_unaligned() };
    // SAFETY: the state has been begun.
    let mut candidates = unsafe { Candidates::new(state) };
    let mut done = 0;
    while done < count {
        // With less room than this, the loop below would be too short to pay for itself.
        if candidates.header.capacity - candidates.header.len < 32 {
            candidates.trim();
        }
        let Header { capacity, mut len, bar, .. } = *candidates.header;
        let end = count.min(done + capacity - len);
        for index in done..end {
            // SAFETY: the caller vouches for `count` scores.
            let rank = rank(unsafe { scores.add(index).read_unaligned() });
            (candidates.ranks[len], candidates.ids[len]) = (rank, (first + index) as u32);
            len += usize::from(rank > bar);
        }
        (candidates.header.len, done) = (len, end);
    }
}

pub(crate) unsafe extern "C" fn end(arguments: *const u8) {
    // SAFETY: the caller passes a `BestEnd`, whose state has been begun and whose output has room for `k` ids.
    unsafe {
        let BestEnd { state, output } = arguments.cast::<BestEnd>().read_unaligned();
        let mut candidates = Candidates::new(state);
        candidates.trim();
        let Header { k, len, .. } = *candidates.header;
        candidates.ids[len..k].fill(0);
        output.cast::<u8>().copy_from_nonoverlapping(candidates.ids.as_ptr().cast(), size_of::<u32>() * k);
    }
}
