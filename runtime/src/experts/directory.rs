//! Decides which experts a pool of fixed size holds, by counts of use that decay.

/// The half-life of a use, measured in how often the layer's average expert has been chosen since. Measuring time in
/// that way keeps counts equally certain, however sparse the routing.
const HALF_LIFE: f32 = 16.0;
/// The factor by which an expert's count must exceed another's, with [`LEAD`] added, to replace it. Experts of about
/// equal use would otherwise keep changing places.
const RATIO: f32 = 1.25;
const LEAD: f32 = 2.0;

/// The number and the size of one layer's routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerShape {
    pub experts: usize,
    /// The size of the slot that each expert takes.
    pub bytes: usize,
}

/// An expert, and the slot that it is to be copied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    pub layer: usize,
    pub expert: usize,
    /// The offset of the slot in the pool.
    pub offset: usize,
}

/// The size of a pool of experts, and its hits and misses so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct PoolStatistics {
    pub bytes: u64,
    /// The size of all the experts that it could hold.
    pub all_bytes: u64,
    /// The number of times that a token has chosen an expert.
    pub choices: u64,
    /// The number of those choices whose expert was in the pool.
    pub hits: u64,
    /// The bytes that have been copied into the pool, not counting a filling at the start.
    pub moved_bytes: u64,
}

/// The record of which expert is in which slot of a pool. It makes the decisions, and its owner does the copying.
pub struct Directory {
    layers: Vec<Layer>,
    classes: Vec<SizeClass>,
    statistics: PoolStatistics,
}

struct Layer {
    class: usize,
    uses: Vec<f32>,
    states: Vec<State>,
}

/// The slots of one size. Layers need slots of different sizes if their encodings differ.
struct SizeClass {
    bytes: usize,
    free: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Absent,
    Arriving,
    At(usize),
}

impl Directory {
    /// An empty pool of at most `budget` bytes, which has room for the same share of the experts of each size.
    pub fn new(shapes: &[LayerShape], budget: u64) -> Self {
        Self::with_least(shapes, budget, |_| 0)
    }

    /// Like [`Self::new`], but any one layer fits whole, even if that takes more than `budget`.
    pub(crate) fn with_room_for_a_layer(shapes: &[LayerShape], budget: u64) -> Self {
        Self::with_least(shapes, budget, |bytes| of_size(shapes, bytes).max().unwrap_or(0))
    }

    fn with_least(shapes: &[LayerShape], budget: u64, least: impl Fn(usize) -> usize) -> Self {
        let mut sizes: Vec<usize> = shapes.iter().map(|shape| shape.bytes).collect();
        sizes.sort_unstable();
        sizes.dedup();
        let all_bytes = all_bytes(shapes);
        let reserved: u64 = sizes.iter().map(|&bytes| (least(bytes) * bytes) as u64).sum();
        let (spare, wanted) = (budget.clamp(reserved, all_bytes) - reserved, all_bytes - reserved);
        let mut end = 0;
        let class = |&bytes: &usize| {
            let others = (of_size(shapes, bytes).sum::<usize>() - least(bytes)) as u128;
            let slots = least(bytes) + (others * u128::from(spare) / u128::from(wanted.max(1))) as usize;
            let start = end;
            end += slots * bytes;
            SizeClass { bytes, free: (0..slots).rev().map(|slot| start + slot * bytes).collect() }
        };
        let layer = |&LayerShape { experts, bytes }: &LayerShape| Layer {
            class: sizes.partition_point(|&size| size < bytes),
            uses: vec![0.0; experts],
            states: vec![State::Absent; experts],
        };
        let (classes, layers) = (sizes.iter().map(class).collect(), shapes.iter().map(layer).collect());
        Self {
            layers,
            classes,
            statistics: PoolStatistics { bytes: end as u64, all_bytes, ..PoolStatistics::default() },
        }
    }

    pub fn statistics(&self) -> PoolStatistics {
        self.statistics
    }

    /// Where the expert lies in the pool, if it is there.
    pub fn offset(&self, layer: usize, expert: usize) -> Option<usize> {
        if let Some(&State::At(offset)) = self.layers[layer].states.get(expert) { Some(offset) } else { None }
    }

    /// Counts the top-k ids that a step has chosen in `layer`. An id that names none of its experts is left out.
    pub fn record(&mut self, layer: usize, choices: impl Iterator<Item = usize> + Clone) {
        let Layer { uses, states, .. } = &mut self.layers[layer];
        let choices = choices.filter(|&expert| expert < states.len());
        let decay = (-(choices.clone().count() as f32) / (HALF_LIFE * states.len() as f32)).exp2();
        // Counts stop short of subnormal numbers, which are slow.
        uses.iter_mut().for_each(|count| *count = (*count * decay).max(1e-20));
        for expert in choices {
            uses[expert] += 1.0;
            self.statistics.choices += 1;
            self.statistics.hits += u64::from(matches!(states[expert], State::At(_)));
        }
    }

    /// Gives every free slot to the most used experts. With no counts, all layers get equally many.
    pub fn fill(&mut self) -> Vec<Arrival> {
        let mut absent: Vec<_> = self.experts().filter(|&(_, state, _)| state == State::Absent).collect();
        absent.sort_by(|((_, a), _, of_a), ((_, b), _, of_b)| of_b.total_cmp(of_a).then(a.cmp(b)));
        let place = |((layer, expert), ..): ((usize, usize), _, _)| {
            let offset = self.classes[self.layers[layer].class].free.pop()?;
            self.layers[layer].states[expert] = State::At(offset);
            Some(Arrival { layer, expert, offset })
        };
        absent.into_iter().filter_map(place).collect()
    }

    /// Evicts the least used expert for the most used of those that are absent, if that is clearly better. The new one
    /// counts as absent until it has [arrived](Self::arrive).
    pub fn promote(&mut self) -> Option<Arrival> {
        (0..self.classes.len()).find_map(|class| {
            let absent = self.of_class(class).filter(|&(_, state, _)| state == State::Absent);
            let ((layer, expert), _, uses) = absent.max_by(|a, b| a.2.total_cmp(&b.2))?;
            let (victim, _) = self.least_used(class, |_| true).filter(|&(_, least)| uses > RATIO * least + LEAD)?;
            let offset = self.evict(victim);
            self.layers[layer].states[expert] = State::Arriving;
            Some(Arrival { layer, expert, offset })
        })
    }

    /// Finds slots for the experts of `layer` that are `needed` now and absent. Each arrival comes with the layer and
    /// the id of any expert that was evicted for it. The pool must have [room for a
    /// layer](Self::with_room_for_a_layer), and nothing may be arriving.
    pub(crate) fn admit(&mut self, layer: usize, needed: &[bool]) -> Vec<(Arrival, Option<(usize, usize)>)> {
        let is_lacking = |&expert: &usize| needed[expert] && self.offset(layer, expert).is_none();
        let lacking: Vec<usize> = (0..needed.len()).filter(is_lacking).collect();
        lacking.into_iter().map(|expert| self.admit_one(layer, expert, needed)).collect()
    }

    fn admit_one(&mut self, layer: usize, expert: usize, needed: &[bool]) -> (Arrival, Option<(usize, usize)>) {
        let class = self.layers[layer].class;
        let (offset, victim) = match self.classes[class].free.pop() {
            Some(offset) => (offset, None),
            None => {
                let may_go = |(own, other): (usize, usize)| own != layer || !needed[other];
                let (victim, _) = self.least_used(class, may_go).expect("the pool has room for a whole layer");
                (self.evict(victim), Some(victim))
            }
        };
        self.layers[layer].states[expert] = State::Arriving;
        (Arrival { layer, expert, offset }, victim)
    }

    /// Takes note that the expert has been copied to its slot.
    pub fn arrive(&mut self, Arrival { layer, expert, offset }: Arrival) {
        self.layers[layer].states[expert] = State::At(offset);
        self.statistics.moved_bytes += self.classes[self.layers[layer].class].bytes as u64;
    }

    /// Frees the slot of an expert that could not be copied.
    pub(crate) fn abandon(&mut self, Arrival { layer, expert, offset }: Arrival) {
        self.layers[layer].states[expert] = State::Absent;
        self.classes[self.layers[layer].class].free.push(offset);
    }

    /// The count of each expert, layer by layer.
    pub(crate) fn uses(&mut self) -> impl Iterator<Item = &mut f32> {
        self.layers.iter_mut().flat_map(|layer| &mut layer.uses)
    }

    fn evict(&mut self, (layer, expert): (usize, usize)) -> usize {
        let offset = self.offset(layer, expert).expect("only an expert that is there is evicted");
        self.layers[layer].states[expert] = State::Absent;
        offset
    }

    fn least_used(&self, class: usize, may_go: impl Fn((usize, usize)) -> bool) -> Option<((usize, usize), f32)> {
        let held = self.of_class(class).filter(|&(id, state, _)| matches!(state, State::At(_)) && may_go(id));
        held.min_by(|a, b| a.2.total_cmp(&b.2)).map(|(id, _, uses)| (id, uses))
    }

    fn of_class(&self, class: usize) -> impl Iterator<Item = ((usize, usize), State, f32)> {
        self.experts().filter(move |&((layer, _), ..)| self.layers[layer].class == class)
    }

    /// Each expert's layer and id, with its state and its count.
    fn experts(&self) -> impl Iterator<Item = ((usize, usize), State, f32)> {
        self.layers.iter().enumerate().flat_map(|(layer, Layer { uses, states, .. })| {
            states.iter().zip(uses).enumerate().map(move |(expert, (&state, &uses))| ((layer, expert), state, uses))
        })
    }
}

pub(crate) fn all_bytes(shapes: &[LayerShape]) -> u64 {
    shapes.iter().map(|shape| (shape.experts * shape.bytes) as u64).sum()
}

/// The number of experts of each layer whose slots have this size.
fn of_size(shapes: &[LayerShape], bytes: usize) -> impl Iterator<Item = usize> {
    shapes.iter().filter(move |shape| shape.bytes == bytes).map(|shape| shape.experts)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPES: [LayerShape; 3] = [
        LayerShape { experts: 8, bytes: 10 },
        LayerShape { experts: 8, bytes: 30 },
        LayerShape { experts: 8, bytes: 10 },
    ];

    fn held(directory: &Directory, layer: usize) -> Vec<usize> {
        (0..8).filter(|&expert| directory.offset(layer, expert).is_some()).collect()
    }

    #[test]
    fn a_cold_pool_is_shared_evenly_and_its_slots_do_not_overlap() {
        let mut directory = Directory::new(&SHAPES, 105);
        let mut slots: Vec<_> =
            directory.fill().iter().map(|it| it.offset..it.offset + SHAPES[it.layer].bytes).collect();
        slots.sort_by_key(|slot| slot.start);
        assert_eq!(slots, [0..10, 10..20, 20..30, 30..40, 40..70, 70..100]);
        assert_eq!([0, 1, 2].map(|layer| held(&directory, layer)), [[0, 1]; 3]);
        assert_eq!([0, 400, u64::MAX].map(|budget| Directory::new(&SHAPES, budget).statistics().bytes), [0, 400, 400]);
    }

    #[test]
    fn the_pool_follows_a_change_of_topic_and_then_rests() {
        let mut directory = Directory::new(&SHAPES[..1], 20);
        directory.fill();
        for favourites in [[5, 6], [2, 7]] {
            for token in 0..1000 {
                directory.record(0, favourites.into_iter().chain([token % 8, 99]));
                if let Some(arrival) = directory.promote() {
                    assert_eq!(directory.offset(0, arrival.expert), None);
                    directory.arrive(arrival);
                }
            }
            assert_eq!(held(&directory, 0), favourites);
        }
        let PoolStatistics { choices, moved_bytes, .. } = directory.statistics();
        assert_eq!((choices, moved_bytes), (6000, 40));
    }

    #[test]
    fn an_expert_that_is_needed_evicts_the_least_used_of_those_that_are_not() {
        let mut directory = Directory::with_room_for_a_layer(&SHAPES, 0);
        assert_eq!(directory.statistics().bytes, 320);
        directory.record(0, [3, 3].into_iter());
        for (layer, count) in [(0, 8), (2, 7)] {
            let needed = Vec::from_iter((0..8).map(|expert| expert < count));
            directory.admit(layer, &needed).into_iter().for_each(|(arrival, _)| directory.arrive(arrival));
        }
        assert_eq!((held(&directory, 0), held(&directory, 2).len()), (vec![3], 7));
    }
}
