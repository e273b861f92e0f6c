//! The resources and peak rates of each chip, and the cost model's view of them.
//!
//! The figures are those of one common card with each chip, as its maker states them, rounded. None of them decides the
//! order of a sum, so results do not depend on them.

use dsc_abi::PAGE_POSITIONS;
use dsc_passes::{Gpu, Host, ProductCosts, Target};

use super::dots::MOST_HOPPER_ROWS;
use super::{STAGE_BYTES, THREADS, WARPS, flash};

/// The resources and the peak rates of a chip.
#[derive(Clone, Copy, Debug)]
pub(super) struct Profile {
    sm: u16,
    pub(super) multiprocessors: usize,
    /// The threads and the kilobytes of shared memory of one multiprocessor.
    threads: usize,
    shared_kilobytes: usize,
    pub(super) l2_bytes: usize,
    /// The bandwidths of memory and of the L2 cache, in terabytes a second.
    bandwidths: [f64; 2],
    /// The peak rates in TFLOP/s: of bf16 on the tensor-core instructions that dsc uses, and of f32 without tensor
    /// cores.
    rates: [f64; 2],
    pub(super) has_wgmma: bool,
    /// Whether the code is for sm_90 alone, so that it may count on `wgmma` and on all its shared memory.
    pub(super) is_all_hopper: bool,
}

#[rustfmt::skip]
const PROFILES: [Profile; 8] = [
    Profile::new(80,  [108, 2048, 164, 40],  [2.0, 4.3],  [312.0, 19.5]), // A100
    Profile::new(86,  [82,  1536, 100, 6],   [0.94, 2.2], [71.0, 36.0]), // RTX 3090
    Profile::new(87,  [16,  1536, 164, 4],   [0.2, 0.6],  [43.0, 5.3]), // AGX Orin
    Profile::new(89,  [128, 1536, 100, 72],  [1.0, 5.0],  [165.0, 83.0]), // RTX 4090
    Profile::new(90,  [132, 2048, 228, 50],  [3.35, 5.5], [990.0, 67.0]), // H100 SXM
    Profile::new(100, [148, 2048, 228, 126], [8.0, 12.0], [600.0, 75.0]), // B200
    Profile::new(110, [20,  1536, 228, 32],  [0.27, 0.8], [65.0, 8.0]), // AGX Thor
    Profile::new(120, [170, 1536, 100, 96],  [1.8, 7.0],  [210.0, 105.0]), // RTX 5090
];

/// The registers of a multiprocessor, on every chip.
const REGISTERS: usize = 64 << 10;
/// About how many instructions one operation of element-wise code takes, with its loads and addresses.
const INSTRUCTIONS_PER_MAP: f64 = 8.0;

impl Profile {
    const fn new(sm: u16, sizes: [usize; 4], bandwidths: [f64; 2], rates: [f64; 2]) -> Self {
        let [multiprocessors, threads, shared_kilobytes, l2_megabytes] = sizes;
        let (l2_bytes, has_wgmma) = (l2_megabytes << 20, sm == 90);
        Self {
            sm,
            multiprocessors,
            threads,
            shared_kilobytes,
            l2_bytes,
            bandwidths,
            rates,
            has_wgmma,
            is_all_hopper: has_wgmma,
        }
    }

    /// The profile for code that all of `chips` run: that of the oldest, with no more shared memory than any has.
    /// Code for wgmma falls back to mma on the chips that lack it.
    pub(super) fn of(chips: &[u16]) -> Self {
        let own = |&chip: &u16| PROFILES.into_iter().rfind(|profile| profile.sm <= chip).unwrap_or(PROFILES[0]);
        let oldest = own(chips.iter().min().expect("a target has a chip"));
        let least = chips.iter().map(|chip| own(chip).shared_kilobytes).fold(usize::MAX, usize::min);
        let (has_wgmma, is_all_hopper) = (chips.contains(&90), chips.iter().all(|&chip| chip == 90));
        Self { shared_kilobytes: least, has_wgmma, is_all_hopper, ..oldest }
    }

    /// The shared memory that a thread block can have if so many `blocks` share a multiprocessor. The driver keeps a
    /// kilobyte for each.
    pub(super) fn shared_bytes(&self, blocks: usize) -> usize {
        (self.shared_kilobytes / blocks - 1) << 10
    }

    /// How many thread blocks one multiprocessor holds at once, given each thread's `registers` and each block's
    /// `shared_bytes`.
    pub(super) fn resident_blocks(&self, registers: usize, shared_bytes: usize) -> usize {
        let by_registers = REGISTERS / (registers.max(1).next_multiple_of(8) * THREADS);
        (self.threads / THREADS).min(by_registers).min(self.shared_kilobytes / (shared_bytes.div_ceil(1024) + 1))
    }
}

/// How many thread blocks one multiprocessor of `chip` holds at once, given each thread's `registers` and each block's
/// `shared_bytes`.
pub fn resident_blocks(chip: u16, registers: u32, shared_bytes: u32) -> u32 {
    Profile::of(&[chip]).resident_blocks(registers as usize, shared_bytes as usize) as u32
}

/// The cost model's view of `chips`, which share one plan.
pub fn target(chips: &[u16]) -> Target {
    let Profile { multiprocessors, l2_bytes, bandwidths: [memory, l2], rates: [tensor, scalar], is_all_hopper, .. } =
        Profile::of(chips);
    let multiply_adds = |teraflops: f64| teraflops * 1e12 / 2.0;
    Target {
        workers: multiprocessors,
        launch_seconds: 2e-6,
        bytes_per_second: memory * 1e12,
        multiply_adds_per_second: multiply_adds(tensor),
        // The tensor cores take an f32 as three terms of bf16 in a matmul, and as two of f16 in attention.
        product_costs: ProductCosts {
            f32: 3.0,
            bf16: 1.0,
            int8: 3.0,
            attention_f32: 2.0,
            attention_narrow: 1.0,
            decoding: 0.0,
        },
        maps_per_second: multiply_adds(scalar) / INSTRUCTIONS_PER_MAP,
        keeps_prologue: false,
        gpu: Some(Gpu {
            l2_bytes,
            l2_bytes_per_second: l2 * 1e12,
            // A multiprocessor loads about 64 bytes in each cycle.
            worker_bytes_per_second: 100e9,
            scalar_multiply_adds_per_second: multiply_adds(scalar),
            latency_seconds: 1e-6,
            attention_workers: flash::MOST_PARTS,
            attention_queries: flash::WARP_QUERIES * WARPS,
            latents: is_all_hopper.then_some(flash::LATENTS),
            pipelines_matmuls: true,
            splits_depth: true,
        }),
        row_kernel_rows: 1,
        attention_parts: 32,
        // The back end splits the KV cache of invariant attention itself, so that prefill does not send partial sums
        // through memory.
        invariant_attention_parts: 1,
        page_positions: PAGE_POSITIONS,
        block_rows: if is_all_hopper { MOST_HOPPER_ROWS } else { 128 },
        tile_columns: [64, 128],
        attention_bytes: 4 * flash::WARP_QUERIES * WARPS * flash::WARP_WIDTH,
        prefetch: 2 * STAGE_BYTES,
        // This is the bandwidth of sixteen lanes of PCIe 4.
        host: Some(Box::new(Host { target: crate::cpu::target(), link_bytes_per_second: 25e9 })),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::{CHIPS, SHARED_BYTES};

    #[test]
    fn each_chip_has_its_own_profile_and_several_have_what_all_do() {
        assert_eq!(CHIPS.map(|chip| Profile::of(&[chip]).sm), CHIPS);
        assert_eq!(Profile::of(&[90]).shared_bytes(1), 227 << 10);
        assert_eq!(Profile::of(&CHIPS).shared_bytes(1), SHARED_BYTES);
        assert_eq!((target(&[90, 120]).workers, target(&[120]).workers), (132, 170));
    }
}
