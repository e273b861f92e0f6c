//! Translates a [`Composite`] attention or selection to one template, which streams all its entries through tensor
//! cores.
//!
//! The sizes here mirror those of the prelude's `Scorer`, which asserts that it is given enough shared memory.

use super::encoded::entry_type;
use super::flash::Flash;
use super::numbers::number_type;
use super::operands::terms;
use super::translate::Translator;
use super::{ROOM_BYTES, WARPS};
use crate::kernel::{Composite, Entries, Search, Whole};

/// The most entries that a search scores in one iteration, and the most heads whose products a warp holds.
const SCORED_AT_ONCE: usize = 1024;
const MOST_SCORING_HEADS: usize = 64;
/// The most groups of 16 keys that a warp has in shared memory, or on their way there.
const MOST_AHEAD: usize = 4;

impl Translator<'_> {
    /// Emits a whole attention or selection as one call of a template. If no template reads its entries, as with
    /// attention over f32, its loops over tiles are emitted instead.
    pub(super) fn composite(&mut self, Composite { setup, whole, parts, is_alone }: &Composite) {
        let members = if *is_alone { self.setting.most_members } else { 1 };
        match whole {
            Whole::Attention(attention) => {
                let Some(flash) = Flash::choose(attention, self) else { return self.statements(parts) };
                self.statements(setup);
                self.attention(attention, flash, members);
            }
            Whole::Search(search) if search_room(search).is_some() => {
                self.statements(setup);
                self.search(search, members);
            }
            Whole::Search(_) => return self.statements(parts),
        }
        self.barrier();
    }

    fn search(&mut self, search: &Search, members: usize) {
        let Search { options, queries, weights, keys, seen, listed, output } = search;
        let (room, ahead) = search_room(search).expect("it fits");
        self.reserve_room(room);
        let (k, picks, format) = (options.k, options.picks.map_or(0, |pool| pool.older), keys.address.format);
        let is_wide = keys.len.is_multiple_of(8) && format.block_float().is_none_or(|it| it.columns.is_multiple_of(8));
        let (heads, width) = (queries.shape[0], keys.len);
        let scorer =
            format!("Scorer<{}, {}, {is_wide}, {heads}, {width}, {ahead}, {room}>", stored(keys), terms(format));
        self.need_registers(3 * heads / 4 + 16);
        let most_listed = options.within.map_or(-1, |pool| pool.older as i64);

        let (split_group, best) = (self.split_group(members, "uint2", 2 * (k + picks)), self.best(k));
        let blocks = if picks > 0 { self.best(picks) } else { "nullptr".to_owned() };
        let listed = listed.as_ref().map_or("nullptr".to_owned(), |listed| self.pointer(listed));
        self.note_write(output);
        let [first, weights, output] = [&queries.address, weights, output].map(|address| self.pointer(address));
        let seen = self.index(seen);
        self.line(format!("if (!search<{scorer}, {k}, {picks}, {most_listed}, {}>(", block_size(search)));
        self.line(format!("    {split_group}, shared, {best}, {blocks},"));
        self.line(format!("    {{{first}, {}}}, {weights}, {seen}, {listed}, {output},", queries.strides[0]));
        self.locator(keys, ")) return;");
    }

    /// Emits a lambda from the number of an entry to its address.
    pub(super) fn locator(&mut self, Entries { nth, steps, address, .. }: &Entries, after: &str) {
        self.line(format!("      LAMBDA(int64 {nth}) {{"));
        self.indented(4, |this| {
            this.lets(steps);
            let pointer = this.pointer(address);
            this.line(format!("return (const char*)({pointer});"));
        });
        self.line(format!("      }}{after}"));
    }
}

/// The template arguments that describe a cache entry: the prelude's reader for it, and its size in bytes.
pub(super) fn stored(entries: &Entries) -> String {
    match entries.address.format.block_float() {
        Some(format) => format!("{}, {}", entry_type(format, entries.len), entry_bytes(entries)),
        None => format!("Plain<{}>, {}", number_type(entries.address.format), entry_bytes(entries)),
    }
}

pub(super) fn entry_bytes(Entries { address, len, .. }: &Entries) -> usize {
    address.format.block_float().map_or(len * address.format.bytes(), |format| format.row_bytes(*len))
}

fn block_size(search: &Search) -> usize {
    search.options.within.or(search.options.picks).map_or(1, |pool| pool.size)
}

/// The shared memory that the search template needs, and how many groups of keys each warp has room for. It is `None`
/// if the template does not support this search.
fn search_room(search: &Search) -> Option<(usize, usize)> {
    let (heads, bytes) = (search.queries.shape[0], entry_bytes(&search.keys));
    let fixed = 4 * SCORED_AT_ONCE + 3 * 2 * heads.next_multiple_of(8) * search.keys.len.next_multiple_of(64);
    let groups = WARPS * 16 * (bytes.div_ceil(16) | 1) * 16;
    let ahead = (ROOM_BYTES.saturating_sub(fixed) / groups).min(MOST_AHEAD);
    let suits = bytes.is_multiple_of(4) && heads <= MOST_SCORING_HEADS && block_size(search) <= SCORED_AT_ONCE;
    (suits && ahead > 0).then_some((fixed + ahead * groups, ahead))
}
