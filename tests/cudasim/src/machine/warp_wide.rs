//! Executes the instructions that a whole warp carries out at once, and tracks the asynchronous work that is in flight.
//!
//! An asynchronous copy or product leaves poison in its destination, and its result arrives only at the wait that
//! covers it. It counts as touching shared memory both when it starts and when it ends.

use std::ops::Range;

use super::Fault;
use super::access::{Site, Spaces, Target, Words, addresses};
use super::races::Kind;
use super::tensor::{self, Word};
use super::watch::Fidelity;
use super::wgmma::Products;
use crate::error::Status;
use crate::lanes::{LANES, Registers, each, lanes_of, mask_where};
use crate::program::{Access, Queue, Slot, WarpWide};
use crate::ptx::Type;

/// The multiply-adds of one `mma` of the shape `m16n8k16`.
pub(super) const MULTIPLY_ADDS: u64 = 16 * 8 * 16;

/// What one warp has started and not yet waited for.
#[derive(Default)]
pub(super) struct InFlight<'a> {
    /// The number of groups committed to each [`Queue`], which is also the number of the group that is open.
    pub committed: [u64; 2],
    copies: Vec<Copy<'a>>,
    pub products: Products<'a>,
    /// A range that covers the warp's plain stores to shared memory since its last proxy fence.
    pub unfenced: Option<Range<u32>>,
}

struct Copy<'a> {
    group: u64,
    at: Site<'a>,
    access: Access,
    target: Target,
    words: Words,
}

impl<'a> Spaces<'a> {
    #[inline(always)]
    pub(super) fn warp_wide(&mut self, at: Site<'a>, action: WarpWide, registers: &mut Registers) -> Result<(), Fault> {
        let slots = &at.instruction.many_slots[..];
        if at.lanes != !0 && !slots.is_empty() {
            return Err(fault("this instruction needs all 32 lanes of its warp"));
        }
        match action {
            WarpWide::LoadMatrices { rows, count, is_transposed } => {
                let target = self.locate_rows(at, &rows, count, registers)?;
                self.watch(at, Kind::Read, &target, &rows, |_, _| false)?;
                self.count(at, Kind::Read, &target, &rows);
                if self.fidelity != Fidelity::Full {
                    return Ok(());
                }
                let matrices = tensor::deal_matrices(&target.read_wide(), is_transposed);
                slots[..count].iter().zip(matrices).for_each(|(&slot, matrix)| registers.set(slot, !0, matrix));
            }
            WarpWide::StoreMatrices { rows, count, is_transposed } => {
                let (target, mut stored) = (self.locate_rows(at, &rows, count, registers)?, Words::default());
                stored[..4].copy_from_slice(&tensor::collect_rows(&words(registers, &slots[..count]), is_transposed));
                self.put(at, &target, &rows, &stored)?;
            }
            WarpWide::Transpose => registers.set(slots[0], !0, tensor::transposed(&registers.get(slots[1]))),
            WarpWide::Multiply { ty, depth } => {
                if let Some(counts) = &mut self.counts {
                    counts.totals.tensor_multiply_adds += MULTIPLY_ADDS / 16 * depth;
                }
                if self.fidelity != Fidelity::Full {
                    slots[..4].iter().for_each(|&slot| registers.set(slot, !0, [u32::MAX; LANES]));
                    return Ok(());
                }
                let (left, right) = (words(registers, &slots[4..]), words(registers, &slots[8..]));
                let mut sums = [0, 1, 2, 3].map(|nth| registers.get::<f32>(slots[10 + nth]));
                tensor::add_product(&tensor::left(ty, &left), &tensor::right(ty, &right), &mut sums);
                slots.iter().zip(sums).for_each(|(&slot, sums)| registers.set(slot, !0, sums));
            }
            WarpWide::MultiplyAsync(form) => self.multiply_async(at, form, registers)?,
            WarpWide::RegisterFence => self.in_flight[at.warp].products.has_register_fence = true,
            WarpWide::ProxyFence => self.in_flight[at.warp].unfenced = None,
            WarpWide::Commit(queue) => self.in_flight[at.warp].committed[queue as usize] += 1,
            WarpWide::Wait(queue, left) => {
                let first_left = self.in_flight[at.warp].committed[queue as usize].saturating_sub(left);
                match queue {
                    Queue::Copies => self.finish_copies(at.warp, first_left)?,
                    Queue::Products => self.finish_products(at.warp, first_left, registers)?,
                }
            }
        }
        Ok(())
    }

    /// Starts a `cp.async`. Bytes beyond those that are to be filled become zeros, and are not read.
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
            self.watch(at, Kind::Read, &source, from, |_, _| false)?;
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
                self.watch(at, Kind::Read, &source, &byte, |_, _| false)?;
                self.count(at, Kind::Read, &source, &byte);
                words[nth / 4][lane] |= (source.read::<u8>(0)[lane] & 0xff) << (nth % 4 * 8);
            }
        }
        let target = self.locate_all(at, &addresses(registers, slots[0], to), to)?;
        self.watch(at, Kind::Write, &target, to, |_, _| false)?;
        self.count(at, Kind::Write, &target, to);
        target.write(&[[!0; LANES]; 8], bytes);
        let in_flight = &mut self.in_flight[at.warp];
        let group = in_flight.committed[Queue::Copies as usize];
        in_flight.copies.push(Copy { group, at, access: *to, target, words });
        Ok(())
    }

    fn finish_copies(&mut self, warp: usize, first_left: u64) -> Result<(), Fault> {
        let mut copies = std::mem::take(&mut self.in_flight[warp].copies);
        for Copy { at, access, target, words, .. } in copies.drain(..copies.partition_point(|it| it.group < first_left))
        {
            self.watch(at, Kind::Write, &target, &access, |_, _| true)?;
            target.write(&words, access.bytes());
        }
        self.in_flight[warp].copies = copies;
        Ok(())
    }

    /// Checks a request to bring bytes into the L2 cache, which has no other effect.
    pub(super) fn prefetch(&mut self, at: Site, access: &Access, registers: &Registers) -> Result<(), Fault> {
        let slots = &at.instruction.slots;
        let (starts, sizes) = (addresses(registers, slots[0], access), registers.get::<u32>(slots[1]));
        for lane in lanes_of(at.lanes & mask_where(|lane| sizes[lane] != 0)) {
            // The last 16 bytes are misaligned unless the size is a multiple of 16, as it must be.
            for address in [starts[lane], starts[lane].wrapping_add(sizes[lane].into()).wrapping_sub(16)] {
                self.locate(at.warp, 1 << lane, &[address; LANES], access)?;
            }
        }
        Ok(())
    }

    /// The rows of `count` matrices, to which the first lanes point.
    #[inline(always)]
    fn locate_rows(&mut self, at: Site, rows: &Access, count: usize, registers: &Registers) -> Result<Target, Fault> {
        let addresses = addresses(registers, at.instruction.many_slots[count], rows);
        self.locate_all(Site { lanes: !0 >> (LANES - 8 * count), ..at }, &addresses, rows)
    }

    /// Checks an access whose lanes all have to lie in one piece of shared memory.
    #[inline(always)]
    pub(super) fn locate_all(&mut self, at: Site, addresses: &[u64; LANES], access: &Access) -> Result<Target, Fault> {
        let target = self.locate(at.warp, at.lanes, addresses, access)?;
        if target.lanes != at.lanes {
            self.locate(at.warp, at.lanes & !target.lanes, addresses, access)?;
            return Err(fault("the simulator needs all lanes to address one shared variable"));
        }
        Ok(target)
    }
}

#[inline(always)]
pub(super) fn words<const N: usize>(registers: &Registers, slots: &[Slot]) -> [Word; N] {
    let mut words = [[0; LANES]; N];
    words.iter_mut().zip(slots).for_each(|(word, &slot)| *word = registers.get(slot));
    words
}

pub(super) fn fault(cause: &str) -> Fault {
    Fault::new(Status::LaunchFailed, 0, cause.into())
}
