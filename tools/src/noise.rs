//! Random inputs on which a model is checked and timed: tokens, and images for a vision tower.

use dsc_abi::vision::{CHANNELS, Grid, VisionTower};
use dsc_runtime::{Pixels, Session};
use rand::{Rng, RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Draws `count` token ids from the vocabulary of the model that `session` runs.
pub(crate) fn random_tokens(session: &Session, count: usize, random: &mut impl Rng) -> Vec<u32> {
    (0..count).map(|_| random.random_range(0..session.executable().vocabulary as u32)).collect()
}

/// An image whose bytes are random.
#[derive(Clone, Debug)]
pub struct Noise {
    pub patches: Grid,
    side: usize,
    rgb: Vec<u8>,
}

impl Noise {
    /// An image of these `patches` that is the same every time.
    pub fn seeded(tower: VisionTower, patches: Grid) -> Self {
        Self::new(tower, patches, &mut ChaCha8Rng::seed_from_u64(0))
    }

    fn new(tower: VisionTower, patches: Grid, random: &mut impl RngCore) -> Self {
        let mut rgb = vec![0; patches.count() * tower.patch.pow(2) * CHANNELS];
        random.fill_bytes(&mut rgb);
        Self { patches, side: tower.patch, rgb }
    }

    /// A nearly square image of about this many `patches`, or as many as `tower` takes. Its last cells are not full.
    pub(crate) fn of_about(tower: VisionTower, patches: usize, random: &mut impl RngCore) -> Self {
        let cells = patches.div_ceil(tower.cell.pow(2)).min(tower.max_cells);
        let [rows, columns] = [cells.isqrt(), cells / cells.isqrt()].map(|count| (count * tower.cell - 1).max(1));
        Self::new(tower, Grid { rows, columns }, random)
    }

    pub fn pixels(&self) -> Pixels<'_> {
        Pixels { width: self.patches.columns * self.side, height: self.patches.rows * self.side, rgb: &self.rgb }
    }
}
