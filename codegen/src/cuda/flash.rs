//! Chooses a form of flash attention, and emits the call of it.
//!
//! The sizes here mirror those of the prelude's `Flash` and `LatentFlash`, which assert that they are given enough
//! shared memory.

use dsc_ir::{Format, Products, Real};
use dsc_passes::{Latents, Switch};

use super::calls::is_wide;
use super::encoded::bf16_holds;
use super::numbers::literal;
use super::stages::Need;
use super::streams::stored;
use super::translate::Translator;
use super::{ROOM_BYTES, THREADS, WARPS};
use crate::kernel::{Attention, Entries, EntrySet, Memory, Strided};

/// The most registers for a thread's part of the queries and their sums: first with one set of entries, and then with
/// several. The assembler needs the rest.
const MOST_HELD: [usize; 2] = [168, 128];
/// The queries of one warp.
pub(super) const WARP_QUERIES: usize = 16;
/// About the greatest width of a key and a value together that a warp holds when queries are two f16 terms. With one
/// term, it holds twice as much.
pub(super) const WARP_WIDTH: usize = 144;
/// The most parts that split-KV cuts a set of entries into, and so the most thread blocks that share an attention. It
/// is limited because one block has to join the sums of all. Changing it, or the length of a run, changes the bits of
/// invariant plans.
pub(super) const MOST_PARTS: usize = 32;
/// The fewest thread blocks for which split-KV repays sending the sums of every part through memory.
const LEAST_ATTENDING: usize = 4;

/// The shapes that the prelude's `LatentFlash` supports.
pub(super) const LATENTS: Latents = Latents { key_widths: [512, 576], value_width: 512, queries: [WARP_QUERIES, 64] };

/// The prelude's template that computes one attention, with its sizes.
pub(super) struct Flash {
    state: String,
    room: usize,
    /// The number of warps that share a query, each with a slice of the value's columns.
    slices: usize,
    /// The number of consecutive tiles of entries that go to one part.
    run: usize,
    /// The registers that a thread needs, without and with a second set of sums.
    held: [usize; 2],
    /// Whether a block that is alone keeps the sums of its earlier parts in scratch memory.
    joins_in_memory: bool,
}

impl Flash {
    /// The template for `attention`, or `None` if no template reads its entries. The order of its sums follows from the
    /// chip and the widths, and so is the same for every size of step.
    pub(super) fn choose(attention: &Attention, translator: &Translator) -> Option<Self> {
        let fits_f16 = |entries: &Entries| match entries.address.format {
            Format::F16 => is_wide(&entries.address, 0, entries.len),
            Format::Encoded(format) => {
                bf16_holds(format) && entries.len.is_multiple_of(8) && format.geometry().block_columns.is_multiple_of(8)
            }
            _ => false,
        };
        let suits = |set: &EntrySet| {
            fits_f16(&set.keys) && set.values.iter().all(|it| fits_f16(it) && !it.address.format.is_encoded())
        };
        attention.sets.iter().all(suits).then_some(())?;
        Self::latent(attention, translator).or_else(|| Self::general(attention))
    }

    fn general(attention: &Attention) -> Option<Self> {
        const TILE_ENTRIES: usize = 32;
        let (&[heads, key_width], value_width) = (&attention.queries.first.shape[..], attention.value_width) else {
            unreachable!("queries are a matrix")
        };
        let terms = if attention.products == Products::F16 { 1 } else { 2 };
        let whole = [1, 2].map(|sets_of_sums| terms * key_width / 4 + value_width * sets_of_sums / 2);
        let slices = whole[1].div_ceil(MOST_HELD[usize::from(attention.sets.len() > 1)]).next_power_of_two();
        let stride = |width: usize| 2 * width.next_multiple_of(16) + 16;
        let row = stride(key_width) + if has_own_values(attention) { stride(value_width) } else { 0 };
        let room = 2 * TILE_ENTRIES * row + if slices > 1 { 64 * THREADS } else { 0 };
        (slices <= WARPS && room <= ROOM_BYTES).then(|| Self {
            state: format!("Flash<{heads}, {key_width}, {value_width}, {terms}, {slices}, {room}>"),
            room,
            slices,
            run: 4,
            held: whole.map(|numbers| numbers / slices + 64),
            joins_in_memory: false,
        })
    }

    fn latent(attention: &Attention, translator: &Translator) -> Option<Self> {
        const BAND_BYTES: usize = 64 * 128;
        const EXCHANGE_BYTES: usize = 12 << 10;
        let Attention { queries: Strided { first: queries, row_stride }, rows, value_width, .. } = attention;
        let (heads, key_width, setting) = (queries.shape[0], queries.shape[1], translator.setting);
        let is_latent = LATENTS.has(key_width, *value_width, attention.products);
        let suits = is_latent && !has_own_values(attention) && setting.uses(Switch::Latents);
        (suits && setting.chip.is_all_hopper).then_some(())?;

        let by_warpgroups = translator.most_rows(rows) * heads > 2 * WARP_QUERIES && setting.uses(Switch::Wgmma);
        let is_wide = [*row_stride, queries.strides[0]].iter().all(|&by| is_wide(&queries.address, by, key_width));
        let bands = key_width / 64;
        // A warpgroup keeps some bands of its queries in registers, and leaves enough of those for finding and decoding
        // entries.
        let is_plain = matches!(&attention.sets[..], [only] if !only.keys.address.format.is_encoded());
        let held_bands = if by_warpgroups { 1 + usize::from(is_plain) } else { bands };
        let room = (3 * bands - held_bands) * BAND_BYTES + EXCHANGE_BYTES;
        Some(Self {
            state: format!(
                "LatentFlash<{heads}, {key_width}, {value_width}, {by_warpgroups}, {held_bands}, {is_wide}, {room}>"
            ),
            room,
            slices: if by_warpgroups { 2 } else { WARPS },
            run: if attention.sets.len() > 1 { 2 } else { 4 },
            held: [192; 2],
            joins_in_memory: by_warpgroups,
        })
    }
}

fn has_own_values(attention: &Attention) -> bool {
    attention.sets.iter().any(|set| set.values.is_some())
}

impl Translator<'_> {
    /// Emits an attention that up to `most_members` blocks may share.
    pub(super) fn attention(&mut self, attention: &Attention, flash: Flash, most_members: usize) {
        let &Attention {
            ref queries, ref rows, ref position, scale, ref sets, ref sink, value_width, ref output, ..
        } = attention;
        let Flash { state, room, slices, run, held, joins_in_memory } = flash;
        let is_split = most_members >= LEAST_ATTENDING && self.setting.uses(Switch::SplitKv);
        let members = if is_split { most_members.min(MOST_PARTS) } else { 1 };
        let (heads, parts) = (queries.first.shape[0], if self.setting.is_invariant { MOST_PARTS } else { members });
        let joins_alone = members == 1 && parts > 1;
        self.reserve_room(room);
        self.need_registers(held[usize::from(joins_alone)]);

        let passes = (self.most_rows(rows) * heads).div_ceil(WARP_QUERIES * WARPS / slices);
        let part_words = (2 * value_width.div_ceil(16 * slices) + 1) * THREADS * 4;
        let split_group = if joins_alone && joins_in_memory {
            format!("SplitGroup<1>{{}}, (float4*){}", self.add_storage(Format::F32, part_words, Need::Global))
        } else {
            self.split_group(members, "float4", passes * (sets.len() * parts).div_ceil(members) * part_words)
        };
        let sink = match sink {
            Some(sink) => format!("widen({})", self.element(&sink.address, &format!("head * {}", sink.strides[0]))),
            None => literal(Real::new(f32::NEG_INFINITY)),
        };
        let mut by_head = |rows: &Strided| format!("{{{}, {}}}", self.rows(rows), rows.first.strides[0]);
        let (with_log_sum, from, to) = (output.first.shape[1] > value_width, by_head(queries), by_head(output));
        self.note_write(&output.first.address);
        let is_common = matches!(output.first.address.memory, Memory::Param(_));

        let (rows, position) = (self.index(rows), self.index(position));
        self.line(format!("if (!attend<{state}, {heads}, {run}, {parts}, {with_log_sum}, {is_common}>("));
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
            self.line(format!("      LAMBDA(int64 {}) {{ return {position}; }})", keys.nth));
        }
        self.line(")) return;");
    }
}
