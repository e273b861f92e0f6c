//! The multipliers of Engram's hashes. The model was trained with draws of NumPy's default generator, so this
//! reproduces its seeding (`SeedSequence`), its stream (PCG64) and its way of drawing from a range.

use std::{array, iter};

use rand_pcg::Pcg64;
use rand_pcg::rand_core::RngCore;

/// `count` odd numbers whose products with a token below `folded_vocab` fit an `i64`.
pub(super) fn multipliers(layer: usize, count: usize, folded_vocab: usize) -> Vec<i64> {
    let mut generator = seeded(10007 * layer as u32);
    // The vocabulary's limit keeps this above 2^32, below which NumPy draws half words.
    let bound = i64::MAX as u64 / folded_vocab as u64 / 2;
    // Lemire's method: the high half of the product is uniform once the lowest low halves are rejected.
    iter::repeat_with(|| u128::from(generator.next_u64()) * u128::from(bound))
        .filter(|&product| product as u64 >= bound.wrapping_neg() % bound)
        .map(|product| 2 * (product >> 64) as i64 + 1)
        .take(count)
        .collect()
}

fn seeded(seed: u32) -> Pcg64 {
    let mut scramble = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed, 0, 0, 0].map(&mut scramble);
    for from in 0..pool.len() {
        for to in (0..pool.len()).filter(|&to| to != from) {
            let other = scramble(pool[from]).wrapping_mul(0x4973_f715);
            pool[to] = fold(pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(other));
        }
    }
    let mut expand = hasher(0x8b51_f9dd, 0x58f3_8ded);
    let [state, stream] = array::from_fn(|_| {
        let [a, b, c, d] = pool.map(&mut expand).map(u128::from);
        (b << 96) | (a << 64) | (d << 32) | c
    });
    Pcg64::new(state, stream)
}

/// A hash whose `key` is multiplied by `step` in each use.
fn hasher(mut key: u32, step: u32) -> impl FnMut(u32) -> u32 {
    move |value| {
        let keyed = value ^ key;
        key = key.wrapping_mul(step);
        fold(keyed.wrapping_mul(key))
    }
}

fn fold(value: u32) -> u32 {
    value ^ (value >> 16)
}
