//! Samples on the CPU. The vocabulary is never sorted, and most tokens cost at most a hash.

use std::array;
use std::cmp::Reverse;
use std::f32::consts::LN_2;

use super::{Adjustment, Logprobs, NonFinite, Sample, Sampling, TokenLogprob, check_finite};

/// The log-probability, relative to the best token's, below which no noise could make a token win.
const NEGLIGIBLE_LOG_WEIGHT: f32 = -29.0;

/// The number of logits that are tested together, so that most need no test of their own.
const BLOCK: usize = 64;

/// Samples rows of logits that are on the host. It keeps nothing from row to row but its buffers.
#[derive(Debug, Default)]
pub struct Sampler {
    /// A copy of the logits, if they have to be changed.
    altered: Vec<f32>,
    keys: Vec<Reverse<SortKey>>,
}

/// A key that orders the tokens of a row. A larger logit has the larger key, as does the lower id among equal logits.
/// Positive and negative zero are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SortKey(u64);

impl SortKey {
    const LOWEST: Self = Self(0);

    fn new(logit: f32, id: u32) -> Self {
        let (middle, magnitude) = (1 << 31, logit.abs().to_bits());
        let ordered: u32 = if logit.is_sign_negative() { middle - magnitude } else { middle + magnitude };
        Self(u64::from(ordered) << 32 | u64::from(!id))
    }

    fn id(self) -> u32 {
        !(self.0 as u32)
    }
}

impl Sampler {
    /// Samples the token that follows `position`, from that position's `logits`.
    ///
    /// # Panics
    /// If `sampling` names a token that has no logit.
    pub fn sample(&mut self, logits: &[f32], sampling: &Sampling, position: usize) -> Result<Sample, NonFinite> {
        check_finite(logits, logits.len())?;
        let token = sampling.given.unwrap_or_else(|| {
            let logits = if sampling.alters_logits() { alter(logits, sampling, &mut self.altered) } else { logits };
            draw(logits, sampling, position as u32, &mut self.keys)
        });
        let logprobs = sampling.logprobs.map(|count| {
            let best = logits[best_token(logits) as usize];
            let log_mass = logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
            let score = |id: u32| TokenLogprob { id, logprob: logits[id as usize] - best - log_mass };
            select_best(logits, count, &mut self.keys);
            self.keys.sort_unstable();
            Logprobs { chosen: score(token), top: self.keys.iter().map(|key| score(key.0.id())).collect() }
        });
        Ok(Sample { token, logprobs })
    }
}

/// The logits with their adjustments. A token that is not allowed gets minus infinity.
fn alter<'a>(logits: &[f32], sampling: &Sampling, altered: &'a mut Vec<f32>) -> &'a [f32] {
    logits.clone_into(altered);
    for &Adjustment { token, is_repeated, offset } in &sampling.adjustments {
        let (logit, penalty) =
            (&mut altered[token as usize], if is_repeated { sampling.repetition_penalty } else { 1.0 });
        *logit = (if *logit > 0.0 { *logit / penalty } else { *logit * penalty } + offset).clamp(f32::MIN, f32::MAX);
    }
    for (logits, word) in altered.chunks_mut(32).zip(sampling.allowed.iter().flatten()) {
        (0..).zip(logits).filter(|(bit, _)| word >> bit & 1 == 0).for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
    }
    altered
}

fn draw(logits: &[f32], sampling: &Sampling, position: u32, keys: &mut Vec<Reverse<SortKey>>) -> u32 {
    let &Sampling { temperature, top_k, top_p, min_p, seed, .. } = sampling;
    let top = best_token(logits);
    if temperature == 0.0 {
        return top;
    }
    let row = Row { logits, best: logits[top as usize], temperature, stream: hash(hash(seed, 0), position) };
    let mut floor = SortKey::LOWEST;
    if (1..logits.len()).contains(&top_k) {
        floor = select_best(logits, top_k, keys);
    }
    let least_log_weight = min_p.ln().max(NEGLIGIBLE_LOG_WEIGHT);
    let nucleus_mass = (top_p < 1.0).then(|| f64::from(top_p) * row.mass_from(floor));
    loop {
        let winner = row.race(floor, least_log_weight);
        // A winner within the top-p nucleus would also have won among the nucleus alone. One outside it shows that the
        // nucleus lies above it, so the draw is repeated there. That is quicker than finding where the nucleus ends.
        floor = SortKey(SortKey::new(logits[winner as usize], winner).0 + 1);
        if winner == top || nucleus_mass.is_none_or(|mass| row.mass_from(floor) < mass) {
            return winner;
        }
    }
}

/// A row of logits that is being drawn from.
struct Row<'a> {
    logits: &'a [f32],
    best: f32,
    temperature: f32,
    /// The seed of the noise at this row's position.
    stream: u64,
}

impl Row<'_> {
    /// The logarithm of a token's probability, relative to the best token's.
    fn log_weight(&self, logit: f32) -> f32 {
        (logit - self.best) / self.temperature
    }

    fn mass_from(&self, floor: SortKey) -> f64 {
        let above =
            (0..).zip(self.logits).filter(|&(id, &logit)| floor == SortKey::LOWEST || SortKey::new(logit, id) >= floor);
        let weighed = above.map(|(_, &logit)| self.log_weight(logit));
        weighed.filter(|&log_weight| log_weight >= NEGLIGIBLE_LOG_WEIGHT).map(|it| f64::from(it.exp())).sum()
    }

    /// The token whose log-weight plus Gumbel noise is largest. Only tokens count whose key is at least `floor`, and
    /// whose log-weight is at least `least_log_weight`.
    fn race(&self, floor: SortKey, least_log_weight: f32) -> u32 {
        let (mut winner, mut lead) = (0, f32::MIN);
        for (start, block) in (0..).step_by(BLOCK).zip(self.logits.chunks(BLOCK)) {
            let heaviest = self.log_weight(largest(block));
            if heaviest < least_log_weight {
                continue;
            }
            // The noise is below `-ln(uniform)`, which the leading zeros bound, so few tokens need its logarithms. One
            // zero fewer is asked for than would do, to allow for rounding.
            let zeros = ((lead - heaviest) / LN_2 - 1.0) as u32;
            let Some(most_bits) = u32::MAX.checked_shr(zeros.saturating_sub(1)) else { continue };
            for (id, &logit) in (start..).zip(block) {
                let bits = (hash(self.stream, id) >> 32) as u32;
                if bits <= most_bits && SortKey::new(logit, id) >= floor && self.log_weight(logit) >= least_log_weight {
                    let score = self.log_weight(logit) + gumbel(bits);
                    if score > lead {
                        (winner, lead) = (id, score);
                    }
                }
            }
        }
        winner
    }
}

fn gumbel(bits: u32) -> f32 {
    // The largest values would round to 1, whose noise is infinite.
    let uniform = ((bits as f32 + 0.5) / 2f32.powi(32)).min(1f32.next_down());
    -(-(-uniform).ln_1p()).ln()
}

fn largest(logits: &[f32]) -> f32 {
    // Separate maxima, and a comparison that ignores NaN, let this vectorise.
    let larger = |one: f32, other: f32| if one > other { one } else { other };
    let (chunks, rest) = logits.as_chunks::<8>();
    let lanes =
        chunks.iter().fold([f32::NEG_INFINITY; 8], |lanes, chunk| array::from_fn(|at| larger(lanes[at], chunk[at])));
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger)
}

/// SplitMix64's output for one value of its counter.
fn hash(seed: u64, counter: u32) -> u64 {
    let mut bits = seed.wrapping_add((u64::from(counter) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// The first of the largest logits.
fn best_token(logits: &[f32]) -> u32 {
    let mut best = (0, f32::NEG_INFINITY);
    for (start, block) in (0..).step_by(BLOCK).zip(logits.chunks(BLOCK)) {
        // This test has no branches, so it vectorises, and few blocks pass it.
        if block.iter().fold(false, |any, &logit| any | (logit > best.1)) {
            best =
                (start..).zip(block).fold(best, |best, (id, &logit)| if logit > best.1 { (id, logit) } else { best });
        }
    }
    best.0
}

/// Leaves the keys of the `count` best tokens in `keys`, in no order, and returns a key that only they reach.
fn select_best(logits: &[f32], count: usize, keys: &mut Vec<Reverse<SortKey>>) -> SortKey {
    keys.clear();
    let Some(last) = count.min(logits.len()).checked_sub(1) else { return SortKey(u64::MAX) };
    let cut = |keys: &mut Vec<Reverse<SortKey>>| {
        let worst = keys.select_nth_unstable(last).1.0;
        keys.truncate(last + 1);
        worst
    };
    let mut floor = SortKey::LOWEST;
    for key in (0..).zip(logits).map(|(id, &logit)| SortKey::new(logit, id)) {
        if key >= floor {
            keys.push(Reverse(key));
            // Raising the floor on the way turns most of the row away with one comparison.
            if keys.len() / 4 > last {
                floor = cut(keys);
            }
        }
    }
    cut(keys)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn a_race_has_the_winner_that_scoring_every_token_gives() {
        let random = &mut ChaCha8Rng::seed_from_u64(7);
        for stream in 0..400 {
            let (len, spread) = (random.random_range(1..3000), [0.1, 3.0, 20.0][stream as usize % 3]);
            let logits: Vec<f32> = (0..len).map(|_| spread * random.random::<f32>().ln()).collect();
            let row = Row { logits: &logits, best: largest(&logits), temperature: 0.7, stream };
            let score = |id: &u32| row.log_weight(logits[*id as usize]) + gumbel((hash(stream, *id) >> 32) as u32);
            let expected = (0..len).rev().max_by(|one, other| score(one).total_cmp(&score(other)));
            assert_eq!(Some(row.race(SortKey::LOWEST, NEGLIGIBLE_LOG_WEIGHT)), expected);
        }
    }
}
