//! Measures the two limits of this machine that bound a model's speed, each in a fraction of a second.
//!
//! Neither depends on dsc's kernels. All threads at once read a pool far larger than the CPU's caches, or repeat the
//! CPU's best vector instruction on registers. The best sample counts.

use std::hint::black_box;
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Instant;

use dsc_abi::cpu::{EncodedDot, Primitive};
use dsc_abi::executable::{Code, Executable};
use dsc_driver::{Target, compile};
use dsc_kernels::limits::{Line, Multiplier, read};
use dsc_runtime::available_memory;
use memmap2::MmapMut;

use crate::figures::Figures;

/// The memory read to measure bandwidth. The threads share it, unless there are so many that each would get less than
/// its part of a server's cache.
const POOL_BYTES: usize = 512 << 20;
const MIN_POOL_BYTES_PER_THREAD: usize = 32 << 20;
const BANDWIDTH_SAMPLES: usize = 3;

/// The numbers of streams that a thread tries reading side by side. Which is best differs from CPU to CPU.
const STREAMS: [usize; 4] = [1, 4, 8, 16];

const PEAK_CALLS: usize = 16;
const PEAK_SAMPLES: usize = 12;

/// The peak bandwidth and arithmetic of a device.
#[derive(Clone, Copy, Debug)]
pub struct Roofline {
    /// The bytes per second that the device can read from memory.
    pub bandwidth: f64,
    float_peak: f64,
    /// The int8 operations per second, if the model has matmuls in integers.
    integer_peak: Option<f64>,
}

impl Roofline {
    /// Measures the CPU's limits. Returns `None` unless the code is for the CPU, and there is memory to measure with.
    pub fn measure(executable: &Executable, threads: usize) -> Option<Self> {
        let Code::Cpu(code) = &executable.code else { return None };
        let has_integers = code.imports.iter().any(|dot| matches!(dot, Primitive::DotEncoded(_, EncodedDot::Int8)));
        Self::of_cpu(threads, has_integers)
    }

    /// The limits that kernels for `target` are held to: a CPU's as they are measured, and a GPU's nominal ones.
    pub fn of(target: Target, threads: usize) -> Option<Self> {
        let costs = compile::costs(target);
        let (bandwidth, float_peak) = (costs.bytes_per_second, 2.0 * costs.multiply_adds_per_second);
        if target == Target::Cpu {
            Self::of_cpu(threads, true)
        } else {
            Some(Self { bandwidth, float_peak, integer_peak: None })
        }
    }

    fn of_cpu(threads: usize, has_integers: bool) -> Option<Self> {
        let peak = |multiplier| arithmetic_peak(multiplier, threads);
        Some(Self {
            bandwidth: read_bandwidth(threads)?,
            float_peak: Multiplier::of_floats().into_iter().map(peak).fold(0.0, f64::max),
            integer_peak: has_integers.then(|| peak(Multiplier::of_integers())),
        })
    }

    /// The peak operations per second of the kind that does most of the model's work.
    pub fn peak(&self) -> f64 {
        self.integer_peak.unwrap_or(self.float_peak)
    }

    /// The peak operations per second on floats, in which a vision tower does all its work.
    pub fn float_peak(&self) -> f64 {
        self.float_peak
    }

    /// The time that this `work` would take at whichever limit bounds it.
    pub fn least_seconds(&self, work: &Figures) -> f64 {
        (work.bytes / self.bandwidth).max(self.computing_seconds(work))
    }

    /// The least time for a kernel that does this `work`, and a word for the limit that sets it.
    pub fn bound(&self, work: &Figures) -> (f64, &'static str) {
        match self.least_seconds(work) {
            0.0 => (work.activation_bytes / self.bandwidth, "moving"),
            least => (least, if least > self.computing_seconds(work) { "reading" } else { "computing" }),
        }
    }

    fn computing_seconds(&self, work: &Figures) -> f64 {
        (work.operations - work.integer_operations) / self.float_peak + work.integer_operations / self.peak()
    }
}

/// Measures the bytes per second that `threads` can read from memory.
fn read_bandwidth(threads: usize) -> Option<f64> {
    let spare = available_memory().map_or(usize::MAX, |bytes| bytes as usize / 2);
    let pool_bytes = POOL_BYTES.max(threads * MIN_POOL_BYTES_PER_THREAD).min(spare);
    let lines = (pool_bytes / threads / size_of::<Line>()).max(1).next_multiple_of(STREAMS[STREAMS.len() - 1]);
    let mut memory = MmapMut::map_anon(threads * lines * size_of::<Line>()).ok()?;
    // Weights get huge pages too, where the system has them.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    let pools = Mutex::new(memory.chunks_mut(lines * size_of::<Line>()));
    let seconds = best_time(threads, BANDWIDTH_SAMPLES * STREAMS.len(), || {
        let pool = pools.lock().expect("nothing panics under this lock").next().expect("each thread has a pool");
        // Writing makes each page real, and these bytes make a small, normal number.
        pool.fill(0x3C);
        let mut streams = STREAMS.into_iter().cycle();
        move || _ = black_box(read(pool.as_chunks().0, streams.next().expect("a cycle has no end")))
    });
    Some((threads * lines * size_of::<Line>()) as f64 / seconds)
}

/// Measures the operations per second that `threads` can do with `multiplier`.
fn arithmetic_peak(multiplier: Multiplier, threads: usize) -> f64 {
    let seconds = best_time(threads, PEAK_SAMPLES, || move || (0..PEAK_CALLS).for_each(|_| _ = multiplier.run()));
    (threads * PEAK_CALLS * 2 * multiplier.run()) as f64 / seconds
}

/// The least time, over `samples` tries, in which all threads did the work that each has made for itself with
/// `prepare`. The threads are its own and not a pool's, as they must all run at once.
fn best_time<Work: FnMut()>(threads: usize, samples: usize, prepare: impl Fn() -> Work + Sync) -> f64 {
    let barrier = Barrier::new(threads);
    let spans = || {
        let mut work = prepare();
        let sample = |_| {
            barrier.wait();
            let start = Instant::now();
            work();
            (start, Instant::now())
        };
        (0..samples).map(sample).collect::<Vec<_>>()
    };
    let spans: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(spans)).collect();
        workers.into_iter().map(|worker| worker.join().expect("a measurement does not panic")).collect()
    });
    let seconds = |sample: usize| {
        let start = spans.iter().map(|thread| thread[sample].0).min()?;
        let end = spans.iter().map(|thread| thread[sample].1).max()?;
        Some((end - start).as_secs_f64())
    };
    (0..samples).filter_map(seconds).fold(f64::INFINITY, f64::min)
}
