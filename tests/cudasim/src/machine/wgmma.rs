//! Executes `wgmma`, the asynchronous matrix products of a warpgroup. Each warp computes its own 16 rows.
//!
//! Until the wait that covers a product, its registers hold placeholders: NaNs whose bits say which sum they stand for.
//! The compiler copies accumulators between PTX registers that the assembler later merges, so the wait puts the results
//! wherever the placeholders have got to. Any arithmetic on one gives a plain NaN, which stays.

use super::Fault;
use super::access::{Site, Spaces, Target};
use super::races::Kind;
use super::tensor::{self, Word};
use super::warp_wide::{MULTIPLY_ADDS, fault, words};
use super::watch::Fidelity;
use crate::lanes::{LANES, Registers, each};
use crate::program::{Access, Queue, SHARED_STRIDE, SHARED_WINDOW, Slot, Wgmma};
use crate::ptx::Space;

const MATRIX_ROW: Access = Access::words(Space::Shared, 4, 0);
/// The high bits of a placeholder. Below them lie its product's number, the index of its sum, and its lane.
const PLACEHOLDER: u32 = 0xffc0_0000;
const NUMBERS: u32 = 1 << 9;

/// The products that one warp has started and not yet waited for.
#[derive(Default)]
pub(super) struct Products<'a> {
    pub has_register_fence: bool,
    started: u32,
    running: Vec<Product>,
    /// The operands of each group's products, which they may go on reading until the group is waited for.
    operands: Vec<(u64, Site<'a>, Target)>,
}

struct Product {
    group: u64,
    number: u32,
    sums: Vec<[f32; LANES]>,
}

impl Product {
    /// The placeholder for the `nth` sum. Its lanes are permuted, so that no likely row of integers looks the same.
    #[inline(always)]
    fn placeholder(&self, nth: usize) -> Word {
        each(|lane| PLACEHOLDER | self.number << 12 | (nth as u32) << 5 | ((11 * lane as u32 + 5) % 32))
    }

    #[inline(always)]
    fn is_in(&self, slots: &[Slot], registers: &Registers) -> bool {
        let is_placeholder = |(nth, &slot)| registers.get::<u32>(slot) == self.placeholder(nth);
        slots.len() == self.sums.len() && slots.iter().enumerate().all(is_placeholder)
    }
}

impl<'a> Spaces<'a> {
    #[inline(always)]
    pub(super) fn multiply_async(&mut self, at: Site<'a>, form: Wgmma, registers: &mut Registers) -> Result<(), Fault> {
        if (at.warp | 3) >= self.in_flight.len() {
            return Err(fault("this instruction needs all four warps of a warpgroup"));
        }
        let (slots, rest) = at.instruction.many_slots.split_at(form.columns / 2);
        if let Some(counts) = &mut self.counts {
            counts.totals.tensor_multiply_adds += form.columns as u64 / 8 * MULTIPLY_ADDS;
        }
        if self.fidelity != Fidelity::Full {
            slots.iter().for_each(|&slot| registers.set(slot, !0, [u32::MAX; LANES]));
            return Ok(());
        }
        let (left, rest) = rest.split_at(rest.len() - 2);
        let (descriptor, adds) = (registers.get::<u64>(rest[0])[0], registers.mask(rest[1]) != 0);
        let group = self.in_flight[at.warp].committed[Queue::Products as usize];
        let products = &mut self.in_flight[at.warp].products;
        let earlier = products.running.iter().position(|earlier| earlier.is_in(slots, registers));
        // Only the sums of a running product of the same shape may be used again with no fence.
        if !products.has_register_fence && (earlier.is_none() || left.len() > 1) {
            return Err(fault("there has been no wgmma.fence since the registers were last in use"));
        }
        let mut product = match earlier {
            Some(earlier) => Product { group, ..products.running.remove(earlier) },
            None => {
                products.started += 1;
                let sums = slots.iter().map(|&slot| registers.get(slot)).collect();
                Product { group, number: products.started % NUMBERS, sums }
            }
        };
        if !adds {
            product.sums.fill([0.0; LANES]);
        }
        let left = match *left {
            [descriptor] => {
                let matrix = |nth: usize| [2 * (at.warp % 4) + nth % 2, nth / 2];
                self.described(at, registers.get::<u64>(descriptor)[0], form.is_transposed[0], matrix)?
            }
            _ => words(registers, left),
        };
        let signs = if form.is_negated { 0x8000_8000 } else { 0 };
        let left = tensor::left(form.ty, &left.map(|word| each(|lane| word[lane] ^ signs)));
        for (pair, sums) in product.sums.chunks_mut(8).enumerate() {
            let matrix = |nth: usize| [(2 * pair + nth / 2).min(form.columns / 8 - 1), nth % 2];
            let [a, b, c, d] = self.described(at, descriptor, form.is_transposed[1], matrix)?;
            for (sums, right) in sums.chunks_mut(4).zip([[a, b], [c, d]]) {
                tensor::add_product(&left, &tensor::right(form.ty, &right), sums);
            }
        }
        slots.iter().enumerate().for_each(|(nth, &slot)| registers.set(slot, !0, product.placeholder(nth)));
        self.in_flight[at.warp].products.running.push(product);
        Ok(())
    }

    /// Reads four 8 x 8 matrices of an operand. `matrix` gives each one's eight rows or columns, and its half of the
    /// depth.
    #[inline(always)]
    fn described(
        &mut self,
        at: Site<'a>,
        descriptor: u64,
        is_transposed: bool,
        matrix: impl Fn(usize) -> [usize; 2],
    ) -> Result<[Word; 4], Fault> {
        let layout = tensor::Layout::new(descriptor, is_transposed)
            .ok_or_else(|| fault("the simulator knows only descriptors with no base offset"))?;
        let offsets: [u32; LANES] = each(|lane| layout.row(matrix(lane / 8), lane % 8));
        let mut unfenced = self.in_flight.iter().filter_map(|warp| warp.unfenced.as_ref());
        if unfenced.any(|stored| offsets.iter().any(|offset| stored.contains(offset))) {
            return Err(fault("its operand was stored with no fence.proxy.async since"));
        }
        let rows = each(|lane| SHARED_WINDOW + SHARED_STRIDE + u64::from(offsets[lane]));
        let target = self.locate_all(at, &rows, &MATRIX_ROW)?;
        self.watch(at, Kind::Read, &target, &MATRIX_ROW, |_, _| false)?;
        let matrices = tensor::deal_matrices(&target.read_wide(), is_transposed);
        let in_flight = &mut self.in_flight[at.warp];
        in_flight.products.operands.push((in_flight.committed[Queue::Products as usize], at, target));
        Ok(matrices)
    }

    pub(super) fn finish_products(
        &mut self,
        warp: usize,
        first_left: u64,
        registers: &mut Registers,
    ) -> Result<(), Fault> {
        let products = &mut self.in_flight[warp].products;
        products.has_register_fence = false;
        for product in products.running.extract_if(.., |product| product.group < first_left) {
            for slot in 0..registers.slots() {
                let bits = registers.first_lane(slot);
                let nth = (bits >> 5 & 127) as usize;
                if bits >> 12 == PLACEHOLDER >> 12 | product.number
                    && let Some(&sums) = product.sums.get(nth)
                    && registers.get::<u32>(slot) == product.placeholder(nth)
                {
                    registers.set(slot, !0, sums);
                }
            }
        }
        let read: Vec<_> = products.operands.extract_if(.., |(group, ..)| *group < first_left).collect();
        read.iter().try_for_each(|(_, at, target)| self.watch(*at, Kind::Read, target, &MATRIX_ROW, |_, _| false))
    }
}
