//! Measures the two limits of this machine that bound a model's speed, each in a fraction of a second.
//!
//! Both time the runtime's own dot primitive on all threads at once: one row against a pool far larger than the CPU's
//! caches for bandwidth, and many rows against a matrix that stays in cache for arithmetic. The best sample counts.

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use dsc::Isa;
use dsc_runtime::abi::{Dot, Primitive, PrimitiveFn, Storage, WORKSPACE_BYTES};
use dsc_runtime::available_memory;
use dsc_runtime::primitives::resolve;

const DEPTH: usize = 1024;
const COLUMNS: usize = 64;
const MATRIX_BYTES: usize = COLUMNS * DEPTH * Storage::Bf16.bytes();

/// Shared among the threads, unless there are so many that each would get less than its part of a server's cache.
const POOL_BYTES: usize = 512 << 20;
const MIN_POOL_BYTES_PER_THREAD: usize = 32 << 20;
const BANDWIDTH_SAMPLES: usize = 6;

/// A multiple of the register tiles of every instruction set.
const PEAK_ROWS: usize = 192;
const PEAK_CALLS: usize = 32;
const PEAK_SAMPLES: usize = 12;

/// Bytes per second that `threads` can read from memory.
pub(super) fn read_bandwidth(isa: Isa, threads: usize) -> f64 {
    let spare = available_memory().map_or(usize::MAX, |bytes| bytes as usize / 2);
    let pool_bytes = POOL_BYTES.max(threads * MIN_POOL_BYTES_PER_THREAD).min(spare);
    let matrices = (pool_bytes / threads / MATRIX_BYTES).max(1);
    let dot = resolve(Primitive::Dot(Storage::Bf16), isa);
    let seconds = best_time(threads, BANDWIDTH_SAMPLES, || {
        let mut operands = Operands::new(dot, 1, matrices);
        move || (0..matrices).for_each(|matrix| operands.multiply(matrix))
    });
    (threads * matrices * MATRIX_BYTES) as f64 / seconds
}

/// Floating-point operations per second that `threads` can do with `dot`, which has to take 16-bit weights.
pub(super) fn arithmetic_peak(dot: Primitive, isa: Isa, threads: usize) -> f64 {
    assert!(matches!(dot, Primitive::DotBf16 | Primitive::Dot(Storage::Bf16)), "the operands would not suit {dot:?}");
    let dot = resolve(dot, isa);
    let seconds = best_time(threads, PEAK_SAMPLES, || {
        let mut operands = Operands::new(dot, PEAK_ROWS, 1);
        move || (0..PEAK_CALLS).for_each(|_| operands.multiply(0))
    });
    (threads * PEAK_CALLS * 2 * PEAK_ROWS * COLUMNS * DEPTH) as f64 / seconds
}

/// The least time in which all threads did the work that each has made for itself with `prepare`.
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

/// One thread's memory for products of `rows` inputs with any of its bf16 matrices.
struct Operands {
    dot: PrimitiveFn,
    rows: usize,
    input: Vec<Line>,
    weights: Vec<Line>,
    output: Vec<Line>,
    workspace: Vec<Line>,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "the primitive reads it")] [u8; 64]);

impl Operands {
    fn new(dot: PrimitiveFn, rows: usize, matrices: usize) -> Self {
        // This byte makes a small, normal number both as bf16 and as f32. Writing it also makes each page real.
        let filled = |bytes: usize| vec![Line([0x3C; 64]); bytes / size_of::<Line>()];
        Self {
            dot,
            rows,
            input: filled(rows * DEPTH * size_of::<f32>()),
            weights: filled(matrices * MATRIX_BYTES),
            output: filled(rows * COLUMNS * size_of::<f32>()),
            workspace: filled(WORKSPACE_BYTES),
        }
    }

    fn multiply(&mut self, matrix: usize) {
        let lines = MATRIX_BYTES / size_of::<Line>();
        let arguments = Dot {
            input: self.input.as_ptr().cast(),
            input_stride: DEPTH,
            weights: self.weights[matrix * lines..][..lines].as_ptr().cast(),
            weight_stride: DEPTH,
            output: self.output.as_mut_ptr().cast(),
            output_stride: COLUMNS,
            rows: self.rows,
            columns: COLUMNS,
            depth: DEPTH,
            workspace: self.workspace.as_mut_ptr().cast(),
        };
        // SAFETY: `dot` takes a `Dot` with 16-bit weights and inputs of at most 32 bits, and `new` sized each buffer
        // for these dimensions. The workspace is aligned to 64.
        unsafe { (self.dot)((&raw const arguments).cast()) }
    }
}
