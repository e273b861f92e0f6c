//! Attention and selection as whole streams of entries, on tensor cores. The sizes here are those of the prelude's
//! `Flash` and `Scorer`, which check that they are given room enough.

use dsc_ir::{Format, Products, Real};
use dsc_passes::Switch;

use super::calls::is_wide;
use super::dots::terms;
use super::encoded::{bf16_holds, entry_type};
use super::numbers::{literal, number_type};
use super::translate::Translator;
use super::{ROOM_BYTES, THREADS, WARPS};
use crate::kernel::{Attention, Composite, Entries, EntrySet, Search, Strided, Whole};

/// The most registers for a thread's part of the queries and their sums, with one set of entries and with several. The
/// assembler needs the rest.
const MOST_HELD: [usize; 2] = [168, 128];
/// The queries of one warp.
pub(super) const WARP_QUERIES: usize = 16;
/// About the widest key and value, taken together, that a warp holds with two terms. With one it holds twice as much.
pub(super) const WARP_WIDTH: usize = 144;
const TILE_ENTRIES: usize = 32;
/// The most parts of a set of entries, and so the most blocks in the split group of an attention. One block has to join
/// the sums of all. The bits of invariant plans depend on this.
pub(super) const MOST_PARTS: usize = 32;
/// The fewest blocks that repay sending the sums of every part through memory.
const LEAST_ATTENDING: usize = 4;
/// The most scores of a turn, and the most heads whose products a warp holds.
const TURN_ENTRIES: usize = 1024;
const MOST_SCORING_HEADS: usize = 64;
/// Groups of keys that a warp has in shared memory, or on their way there.
const MOST_AHEAD: usize = 4;

impl Translator<'_> {
    /// Emits a whole attention or selection as one call of a template. Entries that the templates cannot take, such as
    /// f32 for attention, go a tile at a time without them.
    pub(super) fn composite(&mut self, Composite { setup, whole, parts, is_alone }: &Composite) {
        let members = if *is_alone { self.setting.most_members } else { 1 };
        let room = match whole {
            Whole::Attention(attention) => attention_room(attention),
            Whole::Search(search) => search_room(search).map(|(room, _)| room),
        };
        let Some(room) = room else { return self.statements(parts) };
        self.reserve_room(room);
        self.statements(setup);
        match whole {
            Whole::Attention(attention) => {
                let is_split = members >= LEAST_ATTENDING && self.setting.uses(Switch::SplitKv);
                self.attention(attention, room, if is_split { members.min(MOST_PARTS) } else { 1 });
            }
            Whole::Search(search) => self.search(search, members),
        }
        self.meet();
    }

    fn attention(&mut self, attention: &Attention, room: usize, members: usize) {
        let &Attention {
            ref queries, ref rows, ref position, scale, ref sets, ref sink, value_width, ref output, ..
        } = attention;
        let (heads, key_width, slices) = (queries.first.shape[0], queries.first.shape[1], slices(attention));
        let parts = if self.setting.is_invariant { MOST_PARTS } else { members };
        self.hold(held(attention, members == 1 && parts > 1) / slices + 64);
        let passes = (self.most_rows(rows) * heads).div_ceil(WARP_QUERIES * WARPS / slices);
        let part_words = (2 * value_width.div_ceil(16 * slices) + 1) * THREADS * 4;
        let split_group =
            self.split_group(members, "float4", passes * (sets.len() * parts).div_ceil(members) * part_words);
        let sink = match sink {
            Some(sink) => format!("widen({})", self.element(&sink.address, &format!("head * {}", sink.strides[0]))),
            None => literal(Real::new(f32::NEG_INFINITY)),
        };
        let mut by_head = |rows: &Strided| format!("{{{}, {}}}", self.rows(rows), rows.first.strides[0]);
        let (with_log_sum, from, to) = (output.first.shape[1] > value_width, by_head(queries), by_head(output));
        self.note_write(&output.first.address);

        let state = format!("Flash<{heads}, {key_width}, {value_width}, {}, {slices}, {room}>", f16_terms(attention));
        let (rows, position) = (self.index(rows), self.index(position));
        self.line(format!("if (!attend<{state}, {heads}, {parts}, {with_log_sum}>("));
        self.line(format!("    {split_group}, shared, {from}, {rows}, {position}, {},", literal(scale)));
        self.line(format!("    LAMBDA(int head) {{ return {sink}; }}, {to}"));
        for EntrySet { count, keys, values, position } in sets {
            let (is_packed, count) = (keys.address.format.is_encoded(), self.index(count));
            self.line(format!("    , entry_set<{}, {is_packed}, {}>({count},", stored(keys), values.is_some()));
            self.locator(keys, ",");
            match values {
                Some(values) => self.locator(values, ","),
                None => self.line("      nullptr,"),
            }
            let position = self.index(position);
            self.line(format!("      LAMBDA(i64 {}) {{ return {position}; }})", keys.nth));
        }
        self.line(")) return;");
    }

    fn search(&mut self, search: &Search, members: usize) {
        let Search { options, queries, weights, keys, seen, listed, output } = search;
        let (room, ahead) = search_room(search).expect("it fits");
        let (k, picks, format) = (options.k, options.picks.map_or(0, |pool| pool.older), keys.address.format);
        let is_wide = keys.len.is_multiple_of(8) && format.block_float().is_none_or(|it| it.columns.is_multiple_of(8));
        let (heads, width) = (queries.shape[0], keys.len);
        let scorer =
            format!("Scorer<{}, {}, {is_wide}, {heads}, {width}, {ahead}, {room}>", stored(keys), terms(format));
        self.hold(3 * heads / 4 + 16);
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
    fn locator(&mut self, Entries { nth, steps, address, .. }: &Entries, after: &str) {
        self.line(format!("      LAMBDA(i64 {nth}) {{"));
        self.indented(4, |this| {
            this.statements(steps);
            let pointer = this.pointer(address);
            this.line(format!("return (const char*)({pointer});"));
        });
        self.line(format!("      }}{after}"));
    }
}

/// The template arguments that describe a cache entry: the prelude's reader for it, and its size in bytes.
fn stored(entries: &Entries) -> String {
    match entries.address.format.block_float() {
        Some(format) => format!("{}, {}", entry_type(format, entries.len), entry_bytes(entries)),
        None => format!("Plain<{}>, {}", number_type(entries.address.format), entry_bytes(entries)),
    }
}

fn entry_bytes(Entries { address, len, .. }: &Entries) -> usize {
    address.format.block_float().map_or(len * address.format.bytes(), |format| format.row_bytes(*len))
}

/// How many terms of f16 stand for each query and each weight of the softmax.
fn f16_terms(attention: &Attention) -> usize {
    if attention.products == Products::F16 { 1 } else { 2 }
}

/// The registers that queries and sums would take in each thread, if one warp had their whole width. A block that
/// `joins` parts as it goes has two sets of sums.
fn held(attention: &Attention, joins: bool) -> usize {
    f16_terms(attention) * attention.queries.first.shape[1] / 4 + attention.value_width * (1 + usize::from(joins)) / 2
}

/// Into how many slices the warps that share a query cut its width. That decides the order of a sum, so it is the same
/// for every size of step.
fn slices(attention: &Attention) -> usize {
    held(attention, true).div_ceil(MOST_HELD[usize::from(attention.sets.len() > 1)]).next_power_of_two()
}

/// The shared memory that the attention template needs, if it can take these entries.
fn attention_room(attention: &Attention) -> Option<usize> {
    let fits_f16 = |entries: &Entries| match entries.address.format {
        Format::F16 => is_wide(&entries.address, 0, entries.len),
        Format::Encoded(format) => {
            bf16_holds(format) && entries.len.is_multiple_of(8) && format.geometry().block_columns.is_multiple_of(8)
        }
        _ => false,
    };
    let suits = |set: &EntrySet| {
        fits_f16(&set.keys) && set.values.iter().all(|values| fits_f16(values) && !values.address.format.is_encoded())
    };
    let stride = |width: usize| 2 * width.next_multiple_of(16) + 16;
    let has_values = attention.sets.iter().any(|set| set.values.is_some());
    let row = stride(attention.queries.first.shape[1]) + if has_values { stride(attention.value_width) } else { 0 };
    let room = 2 * TILE_ENTRIES * row + if slices(attention) > 1 { 64 * THREADS } else { 0 };
    (attention.sets.iter().all(suits) && slices(attention) <= WARPS && room <= ROOM_BYTES).then_some(room)
}

fn block_size(search: &Search) -> usize {
    search.options.within.or(search.options.picks).map_or(1, |pool| pool.size)
}

/// The shared memory that the search template needs, and how many groups of keys each warp has room for, if it can take
/// these entries.
fn search_room(search: &Search) -> Option<(usize, usize)> {
    let (heads, bytes) = (search.queries.shape[0], entry_bytes(&search.keys));
    let fixed = 4 * TURN_ENTRIES + 3 * 2 * heads.next_multiple_of(8) * search.keys.len.next_multiple_of(64);
    let groups = WARPS * 16 * (bytes.div_ceil(16) | 1) * 16;
    let ahead = (ROOM_BYTES.saturating_sub(fixed) / groups).min(MOST_AHEAD);
    let suits = bytes.is_multiple_of(4) && heads <= MOST_SCORING_HEADS && block_size(search) <= TURN_ENTRIES;
    (suits && ahead > 0).then_some((fixed + ahead * groups, ahead))
}
