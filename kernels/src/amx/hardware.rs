//! The AMX instructions, in assembly, as stable Rust has no intrinsics for them.

use std::arch::asm;
use std::marker::PhantomData;

use super::{Shape, Tiles};
use crate::matrix::{F32, Matrix};

/// The CPU's tile registers, which belong to one thread.
pub(crate) struct Amx(PhantomData<*const ()>);

/// The operand of `ldtilecfg`.
#[derive(Default)]
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Tiles for Amx {
    #[inline(always)]
    unsafe fn configure(shapes: [Shape; 8]) -> Self {
        let mut configuration = Configuration { palette: 1, ..Configuration::default() };
        for (tile, Shape { rows, lanes }) in shapes.into_iter().enumerate() {
            (configuration.rows[tile], configuration.row_bytes[tile]) = (rows as u8, 4 * lanes as u16);
        }
        // SAFETY: the caller vouches for the CPU and the shapes, and compiled Rust never uses these registers.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &raw const configuration, options(nostack, readonly, preserves_flags))
        };
        Self(PhantomData)
    }

    #[inline(always)]
    fn zero<const TILE: usize>(&mut self) {
        // SAFETY: `self` shows that the registers are configured.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nostack, nomem, preserves_flags)) };
    }

    #[inline(always)]
    unsafe fn load<const TILE: usize>(&mut self, source: Matrix<F32>) {
        // SAFETY: the caller vouches that the source covers the tile's shape.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {} * 1]", const TILE, in(reg) source.address(0, 0), in(reg) source.row_bytes(),
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn store<const TILE: usize>(&mut self, target: Matrix<F32>) {
        // SAFETY: the caller vouches that the target covers the tile's shape.
        unsafe {
            asm!(
                "tilestored [{} + {} * 1], tmm{}", in(reg) target.address(0, 0), in(reg) target.row_bytes(), const TILE,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn add_pairs<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        // SAFETY: the caller vouches for the shapes.
        unsafe {
            asm!(
                "tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT,
                options(nostack, nomem, preserves_flags),
            );
        }
    }

    #[inline(always)]
    unsafe fn add_bytes<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        // SAFETY: the caller vouches for the shapes.
        unsafe {
            asm!(
                "tdpbssd tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT,
                options(nostack, nomem, preserves_flags),
            );
        }
    }
}

impl Drop for Amx {
    /// Releases the registers. While in use, they are saved at each context switch, and keep a core from its deepest
    /// sleep.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `self` shows that the CPU has the instruction.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}
