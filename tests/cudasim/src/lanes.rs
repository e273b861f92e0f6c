//! Holds a warp's registers, and lifts a function on values to a loop over 32 lanes that the compiler vectorises.

pub(crate) const LANES: usize = 32;

/// The index of a register in a warp's register file.
pub(crate) type Slot = u32;
/// An instruction's results and then its sources. Those that it does not have are slot 0.
pub(crate) type Slots = [Slot; 9];

/// One bit for each lane.
pub(crate) type Mask = u32;

/// An instruction from registers to one register.
pub(crate) struct Compute {
    all_lanes: Box<AllLanes>,
    wide: bool,
}

/// A function that writes the low and the high half of every lane's result. Departure the mask to the caller keeps the
/// many such loops small and simple.
type AllLanes = dyn Fn(&Registers, &Slots, &mut Row, &mut Row) + Send + Sync;

impl Compute {
    /// Executes the instruction in the lanes of `mask`. `scratch` holds the result until it is stored.
    #[inline(always)]
    pub(crate) fn run(&self, registers: &mut Registers, slots: &Slots, mask: Mask, scratch: &mut [Row; 2]) {
        let [low, high] = scratch;
        (self.all_lanes)(registers, slots, low, high);
        registers.low[slots[0] as usize].set(mask, &low.0);
        if self.wide {
            registers.high[slots[0] as usize].set(mask, &high.0);
        }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(crate) struct Row([u32; LANES]);

/// A warp's registers. The halves of 64-bit values lie apart, so that narrower values never bring the high ones into
/// the cache.
pub(crate) struct Registers {
    low: Vec<Row>,
    high: Vec<Row>,
}

impl Registers {
    pub(crate) fn new(slots: usize) -> Self {
        Self { low: vec![Row([!0; LANES]); slots], high: vec![Row([!0; LANES]); slots] }
    }

    pub(crate) fn slots(&self) -> Slot {
        self.low.len() as Slot
    }

    #[inline(always)]
    pub(crate) fn first_lane(&self, slot: Slot) -> u32 {
        self.low[slot as usize].0[0]
    }

    #[inline(always)]
    fn view<T: Value>(&self, slot: Slot) -> View<'_> {
        let low = &self.low[slot as usize].0;
        View { low, high: if T::WIDE { &self.high[slot as usize].0 } else { low } }
    }

    #[inline(always)]
    pub(crate) fn get<T: Value>(&self, slot: Slot) -> [T; LANES] {
        let view = self.view::<T>(slot);
        each(|lane| view.at(lane))
    }

    #[inline(always)]
    pub(crate) fn set<T: Value>(&mut self, slot: Slot, mask: Mask, values: [T; LANES]) {
        self.low[slot as usize].set(mask, &each(|lane| values[lane].bits() as u32));
        if T::WIDE {
            self.high[slot as usize].set(mask, &each(|lane| (values[lane].bits() >> 32) as u32));
        }
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub(crate) fn mask(&self, slot: Slot) -> Mask {
        let row = &self.low[slot as usize].0;
        mask_where(
            #[inline(always)]
            |lane| row[lane] != 0,
        )
    }
}

struct View<'a> {
    low: &'a [u32; LANES],
    high: &'a [u32; LANES],
}

impl View<'_> {
    #[inline(always)]
    fn at<T: Value>(&self, lane: usize) -> T {
        T::from_bits(u64::from(self.low[lane]) | u64::from(self.high[lane]) << 32)
    }
}

impl Row {
    #[inline(always)]
    fn set(&mut self, mask: Mask, values: &[u32; LANES]) {
        if mask == !0 { self.0 = *values } else { self.blend(mask, values) }
    }

    /// Stores `values` in the lanes of `mask`. It is kept out of line, because under AVX2 it would become masked
    /// stores, which are slow on AMD processors.
    #[inline(never)]
    fn blend(&mut self, mask: Mask, values: &[u32; LANES]) {
        for ((kept, value), bit) in self.0.iter_mut().zip(values).zip(BITS) {
            *kept ^= (*kept ^ value) & u32::from(mask & bit != 0).wrapping_neg();
        }
    }
}

const BITS: [Mask; LANES] = {
    let (mut bits, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

/// Like `array::from_fn`, but sure to be inlined, and so compiled for its caller's vector instructions.
#[inline(always)]
pub(crate) fn each<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, place) in values.iter_mut().enumerate() {
        *place = value(lane);
    }
    values
}

#[inline(always)]
pub(crate) fn mask_where(holds: impl Fn(usize) -> bool) -> Mask {
    let mut mask = 0;
    for (lane, bit) in BITS.iter().enumerate() {
        mask |= bit & u32::from(holds(lane)).wrapping_neg();
    }
    mask
}

pub(crate) fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// What a lane of a register can hold. Reading ignores any bits above the type's own.
pub(crate) trait Value: Copy + Default + 'static {
    const WIDE: bool = size_of::<Self>() == 8;
    fn from_bits(bits: u64) -> Self;
    fn bits(self) -> u64;
}

macro_rules! values {
    ($($ty:ty),*: |$bits:ident| $from:expr, |$value:ident| $to:expr) => {$(
        impl Value for $ty {
            #[inline(always)]
            fn from_bits($bits: u64) -> Self {
                $from
            }

            #[inline(always)]
            fn bits(self) -> u64 {
                let $value = self;
                $to
            }
        }
    )*};
}

values!(u8, u16, u32, i8, i16, i32, i64: |bits| bits as Self, |value| value as u64);
values!(u64: |bits| bits, |value| value);
values!(f32: |bits| f32::from_bits(bits as u32), |value| value.to_bits().into());
values!(f64: |bits| f64::from_bits(bits), |value| value.to_bits());
values!(bool: |bits| bits as u32 != 0, |value| value.into());

pub(crate) fn unary<A: Value, R: Value>(f: impl Fn(A) -> R + Send + Sync + 'static) -> Compute {
    quaternary(
        #[inline(always)]
        move |a, _: u32, _: u32, _: u32| f(a),
    )
}

pub(crate) fn binary<A: Value, B: Value, R: Value>(f: impl Fn(A, B) -> R + Send + Sync + 'static) -> Compute {
    quaternary(
        #[inline(always)]
        move |a, b, _: u32, _: u32| f(a, b),
    )
}

pub(crate) fn ternary<A: Value, B: Value, C: Value, R: Value>(
    f: impl Fn(A, B, C) -> R + Send + Sync + 'static,
) -> Compute {
    quaternary(
        #[inline(always)]
        move |a, b, c, _: u32| f(a, b, c),
    )
}

/// Lifts `f`, which must not panic on any bits, because it also runs in the lanes that are masked off.
pub(crate) fn quaternary<A: Value, B: Value, C: Value, D: Value, R: Value>(
    f: impl Fn(A, B, C, D) -> R + Send + Sync + 'static,
) -> Compute {
    Compute {
        wide: R::WIDE,
        all_lanes: vectorised(
            #[inline(always)]
            move |registers, slots, low, high| {
                let (a, b) = (registers.view::<A>(slots[1]), registers.view::<B>(slots[2]));
                let (c, d) = (registers.view::<C>(slots[3]), registers.view::<D>(slots[4]));
                for lane in 0..LANES {
                    let bits = f(a.at(lane), b.at(lane), c.at(lane), d.at(lane)).bits();
                    low.0[lane] = bits as u32;
                    if R::WIDE {
                        high.0[lane] = (bits >> 32) as u32;
                    }
                }
            },
        ),
    }
}

fn vectorised(run: impl Fn(&Registers, &Slots, &mut Row, &mut Row) + Send + Sync + 'static) -> Box<AllLanes> {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2(run: impl Fn(&Registers, &Slots, &mut Row, &mut Row) + Send + Sync + 'static) -> Box<AllLanes> {
            Box::new(move |registers, slots, low, high| run(registers, slots, low, high))
        }
        // SAFETY: `has_avx2` has found both features on this processor.
        return unsafe { with_avx2(run) };
    }
    Box::new(run)
}

#[cfg(target_arch = "x86_64")]
pub(crate) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}
