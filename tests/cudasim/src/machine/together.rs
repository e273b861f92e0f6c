//! Instructions that a whole warp carries out at once, and the work that is under way between them.
//!
//! An asynchronous copy or product leaves poison in its destination, and its result arrives only at the wait that covers
//! it. It counts as touching shared memory both when it starts and when it ends.

use std::ops::Range;

use super::Fault;
use super::access::{Site, Spaces, Target, Words, addresses};
use super::lanes::{LANES, Registers, each, lanes_of, mask_where};
use super::races::Kind;
use super::tensor::{self, Word};
use crate::error::Status;
use crate::program::{Access, Queue, SHARED_STRIDE, SHARED_WINDOW, Slot, Together};
use crate::ptx::{Space, Type};

const MATRIX_ROW: Access = Access { space: Space::Shared, ty: Type::U32, elements: 4, offset: 0 };
/// Those of `m16n8k16`.
const MULTIPLY_ADDS: u64 = 16 * 8 * 16;

/// What one warp has started and not yet waited for.
#[derive(Default)]
pub(super) struct UnderWay<'a> {
    /// For each [`Queue`], which is also the number of the group that is open.
    committed: [u64; 2],
    copies: Vec<Copy<'a>>,
    products: Vec<Product<'a>>,
    /// What the products of each group read, and may go on reading until it is waited for.
    operands: Vec<(u64, Site<'a>, Target)>,
    has_register_fence: bool,
    /// Covers the warp's plain stores to shared memory since its last proxy fence.
    pub unfenced: Option<Range<u32>>,
}

struct Copy<'a> {
    group: u64,
    at: Site<'a>,
    access: Access,
    target: Target,
    words: Words,
}

struct Product<'a> {
    group: u64,
    slots: &'a [Slot],
    sums: [[f32; LANES]; 32],
}

impl<'a> Spaces<'a> {
    #[inline(always)]
    pub(super) fn together(&mut self, at: Site<'a>, action: Together, registers: &mut Registers) -> Result<(), Fault> {
        let slots = &at.instruction.many_slots[..];
        if at.lanes != !0 && !slots.is_empty() {
            return Err(fault("this instruction needs all 32 lanes of its warp"));
        }
        match action {
            Together::LoadMatrices { rows, is_transposed } => {
                let target = self.locate_all(at, &addresses(registers, slots[4], &rows), &rows)?;
                self.watch(at, Kind::Read, &target, &rows, |_, _| false)?;
                self.count(at, Kind::Read, &target, &rows);
                for (&slot, matrix) in slots.iter().zip(tensor::deal_matrices(&target.read_wide(), is_transposed)) {
                    registers.set(slot, !0, matrix);
                }
            }
            Together::Multiply(ty) => {
                let (left, right) = (words(registers, &slots[4..]), words(registers, &slots[8..]));
                let mut sums = [0, 1, 2, 3].map(|nth| registers.get::<f32>(slots[10 + nth]));
                tensor::add_product(&tensor::left(ty, &left), &tensor::right(ty, &right), &mut sums);
                slots.iter().zip(sums).for_each(|(&slot, sums)| registers.set(slot, !0, sums));
                self.counts.iter_mut().for_each(|counts| counts.totals.tensor_multiply_adds += MULTIPLY_ADDS);
            }
            Together::MultiplyAsync => self.multiply_async(at, registers)?,
            Together::RegisterFence => self.under_way[at.warp].has_register_fence = true,
            Together::ProxyFence => self.under_way[at.warp].unfenced = None,
            Together::Commit(queue) => self.under_way[at.warp].committed[queue as usize] += 1,
            Together::Wait(queue, left) => {
                let first_left = self.under_way[at.warp].committed[queue as usize].saturating_sub(left);
                match queue {
                    Queue::Copies => self.finish_copies(at.warp, first_left)?,
                    Queue::Products => self.finish_products(at.warp, first_left, registers)?,
                }
            }
        }
        Ok(())
    }

    /// Bytes beyond those that are to be filled become zeros, and are not read.
    #[inline(always)]
    pub(super) fn copy_async(
        &mut self,
        at: Site<'a>,
        [to, from]: [&Access; 2],
        registers: &Registers,
    ) -> Result<(), Fault> {
        let (slots, bytes) = (&at.instruction.slots, from.bytes());
        let (sources, filled) = (addresses(registers, slots[1], from), registers.get::<u32>(slots[2]));
        let whole = at.lanes & mask_where(|lane| filled[lane] as usize == bytes);
        let (mut words, mut rest) = (Words::default(), whole);
        while rest != 0 {
            let source = self.locate(at.warp, rest, &sources, from)?;
            rest &= !source.lanes;
            self.count(at, Kind::Read, &source, from);
            for (nth, word) in words[..from.elements].iter_mut().enumerate() {
                let read = source.read::<u32>(4 * nth);
                *word = each(|lane| if source.lanes >> lane & 1 == 0 { word[lane] } else { read[lane] });
            }
        }
        for lane in lanes_of(at.lanes & !whole & mask_where(|lane| filled[lane] != 0)) {
            if filled[lane] as usize > bytes || !sources[lane].is_multiple_of(bytes as u64) {
                return Err(Fault::new(Status::MisalignedAddress, lane, "the copy is misaligned or overfull".into()));
            }
            let byte = Access { ty: Type::U8, elements: 1, ..*from };
            for nth in 0..filled[lane] as usize {
                let source = self.locate(at.warp, 1 << lane, &[sources[lane] + nth as u64; LANES], &byte)?;
                self.count(at, Kind::Read, &source, &byte);
                words[nth / 4][lane] |= (source.read::<u8>(0)[lane] & 0xff) << (nth % 4 * 8);
            }
        }
        let target = self.locate_all(at, &addresses(registers, slots[0], to), to)?;
        self.watch(at, Kind::Write, &target, to, |_, _| false)?;
        self.count(at, Kind::Write, &target, to);
        target.write(&[[!0; LANES]; 8], bytes);
        let under_way = &mut self.under_way[at.warp];
        let group = under_way.committed[Queue::Copies as usize];
        under_way.copies.push(Copy { group, at, access: *to, target, words });
        Ok(())
    }

    fn finish_copies(&mut self, warp: usize, first_left: u64) -> Result<(), Fault> {
        let mut copies = std::mem::take(&mut self.under_way[warp].copies);
        for Copy { at, access, target, words, .. } in copies.drain(..copies.partition_point(|it| it.group < first_left))
        {
            self.watch(at, Kind::Write, &target, &access, |_, _| true)?;
            target.write(&words, access.bytes());
        }
        self.under_way[warp].copies = copies;
        Ok(())
    }

    /// A warp's quarter of `m64n64k16`.
    #[inline(always)]
    fn multiply_async(&mut self, at: Site<'a>, registers: &mut Registers) -> Result<(), Fault> {
        let (slots, rest) = at.instruction.many_slots.split_at(32);
        let (descriptor, adds) = (registers.get::<u64>(rest[4])[0], registers.mask(rest[5]) != 0);
        let under_way = &mut self.under_way[at.warp];
        if !under_way.has_register_fence {
            return Err(fault("there has been no wgmma.fence since the registers were last in use"));
        }
        let group = under_way.committed[Queue::Products as usize];
        let mut product = match under_way.products.iter().position(|earlier| earlier.slots == slots) {
            Some(earlier) => Product { group, ..under_way.products.remove(earlier) },
            None => Product { group, slots, sums: std::array::from_fn(|nth| registers.get(slots[nth])) },
        };
        if !adds {
            product.sums.fill([0.0; LANES]);
        }
        let left = tensor::left(Type::Bf16, &words(registers, rest));
        for (quarter, sums) in product.sums.chunks_mut(8).enumerate() {
            let place =
                |lane: usize| tensor::described(descriptor, 16 * quarter + lane / 16 * 8 + lane % 8, lane / 8 % 2);
            place(0).ok_or_else(|| fault("the simulator knows only descriptors with the 128-byte swizzle"))?;
            let offsets: [u32; LANES] = each(|lane| place(lane).unwrap_or_default() as u32);
            let mut unfenced = self.under_way.iter().filter_map(|warp| warp.unfenced.as_ref());
            if unfenced.any(|stored| offsets.iter().any(|offset| stored.contains(offset))) {
                return Err(fault("its operand was stored with no fence.proxy.async since"));
            }
            let rows = each(|lane| SHARED_WINDOW + SHARED_STRIDE + u64::from(offsets[lane]));
            let target = self.locate_all(at, &rows, &MATRIX_ROW)?;
            self.watch(at, Kind::Read, &target, &MATRIX_ROW, |_, _| false)?;
            let [a, b, c, d] = tensor::deal_matrices(&target.read_wide(), false);
            tensor::add_product(&left, &tensor::right(Type::Bf16, &[a, b]), &mut sums[..4]);
            tensor::add_product(&left, &tensor::right(Type::Bf16, &[c, d]), &mut sums[4..]);
            self.under_way[at.warp].operands.push((group, at, target));
        }
        slots.iter().for_each(|&slot| registers.set(slot, !0, [u32::MAX; LANES]));
        self.under_way[at.warp].products.push(product);
        self.counts.iter_mut().for_each(|counts| counts.totals.tensor_multiply_adds += 8 * MULTIPLY_ADDS);
        Ok(())
    }

    fn finish_products(&mut self, warp: usize, first_left: u64, registers: &mut Registers) -> Result<(), Fault> {
        let under_way = &mut self.under_way[warp];
        under_way.has_register_fence = false;
        for Product { slots, sums, .. } in under_way.products.extract_if(.., |product| product.group < first_left) {
            slots.iter().zip(sums).for_each(|(&slot, sums)| registers.set(slot, !0, sums));
        }
        let read: Vec<_> = under_way.operands.extract_if(.., |(group, ..)| *group < first_left).collect();
        read.iter().try_for_each(|(_, at, target)| self.watch(*at, Kind::Read, target, &MATRIX_ROW, |_, _| false))
    }

    /// For accesses that all lie in one piece of shared memory.
    #[inline(always)]
    fn locate_all(&mut self, at: Site, addresses: &[u64; LANES], access: &Access) -> Result<Target, Fault> {
        let target = self.locate(at.warp, at.lanes, addresses, access)?;
        if target.lanes != at.lanes {
            self.locate(at.warp, at.lanes & !target.lanes, addresses, access)?;
            return Err(fault("the simulator needs all lanes to address one shared variable"));
        }
        Ok(target)
    }
}

#[inline(always)]
fn words<const N: usize>(registers: &Registers, slots: &[Slot]) -> [Word; N] {
    let mut words = [[0; LANES]; N];
    words.iter_mut().zip(slots).for_each(|(word, &slot)| *word = registers.get(slot));
    words
}

fn fault(cause: &str) -> Fault {
    Fault::new(Status::LaunchFailed, 0, cause.into())
}
