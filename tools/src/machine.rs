//! Measures the two limits of this machine that bound a model's speed, each in a fraction of a second.
//!
//! Both time the runtime's own dot primitive on all threads at once: one row against a pool far larger than the CPU's
//! caches for bandwidth, and many rows against a matrix that stays in cache for arithmetic. The best sample counts.

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use dsc_abi::cpu::{Dot, DotEncoded, EncodedDot, INT8_BLOCK_BYTES, Primitive, PrimitiveFn, Storage, WORKSPACE_BYTES};
use dsc_abi::encoding::INT8_BLOCK;
use dsc_abi::executable::{Code, Executable};
use dsc_kernels::{Isa, Selection, best_packing};
use dsc_runtime::available_memory;

use crate::measure::KernelProfile;

const DEPTH: usize = 1024;
const COLUMNS: usize = 64;
const MATRIX_BYTES: usize = COLUMNS * DEPTH * Storage::Bf16.bytes();

/// The memory read to measure bandwidth. The threads share it, unless there are so many that each would get less than
/// its part of a server's cache.
const POOL_BYTES: usize = 512 << 20;
const MIN_POOL_BYTES_PER_THREAD: usize = 32 << 20;
const BANDWIDTH_SAMPLES: usize = 6;

/// The rows of the matmul that measures peak arithmetic: a multiple of the register tiles of every instruction set.
const PEAK_ROWS: usize = 192;
const PEAK_CALLS: usize = 32;
const PEAK_SAMPLES: usize = 12;

/// The most that the CPU can do in a second.
pub struct Limits {
    /// The bytes that it can read from memory.
    pub bandwidth: f64,
    float_peak: f64,
    /// The operations per second of the model's fastest kind of integer matmul, if it has any.
    integer_peak: Option<f64>,
}

impl Limits {
    /// Measures the CPU's limits. Returns `None` unless the code is for the CPU.
    pub fn measure(executable: &Executable, isa: Isa, threads: usize) -> Option<Self> {
        let Code::Cpu(code) = &executable.code else { return None };
        let has_pairs = code
            .imports
            .iter()
            .any(|dot| matches!(dot, Primitive::DotBf16 | Primitive::DotEncoded(_, EncodedDot::Bf16)));
        let peak = |&dot: &Primitive| arithmetic_peak(dot, isa, threads);
        Some(Self {
            bandwidth: read_bandwidth(isa, threads),
            float_peak: peak(&if has_pairs { Primitive::DotBf16 } else { Primitive::Dot(Storage::Bf16) }),
            integer_peak: code
                .imports
                .iter()
                .filter(|dot| matches!(dot, Primitive::DotEncoded(_, EncodedDot::Int8)))
                .map(peak)
                .reduce(f64::max),
        })
    }

    /// The peak operations per second of the kind that does most of the model's work.
    pub fn peak(&self) -> f64 {
        self.integer_peak.unwrap_or(self.float_peak)
    }

    /// How long a kernel would take at whichever limit bounds it.
    pub fn least_seconds(&self, kernel: &KernelProfile) -> f64 {
        let floats = kernel.operations - kernel.integer_operations;
        (kernel.bytes / self.bandwidth).max(floats / self.float_peak + kernel.integer_operations / self.peak())
    }
}

/// Bytes per second that `threads` can read from memory.
fn read_bandwidth(isa: Isa, threads: usize) -> f64 {
    let spare = available_memory().map_or(usize::MAX, |bytes| bytes as usize / 2);
    let pool_bytes = POOL_BYTES.max(threads * MIN_POOL_BYTES_PER_THREAD).min(spare);
    let matrices = (pool_bytes / threads / MATRIX_BYTES).max(1);
    let seconds = best_time(threads, BANDWIDTH_SAMPLES, || {
        let mut operands = Operands::new(Primitive::Dot(Storage::Bf16), isa, 1, matrices);
        move || (0..matrices).for_each(|matrix| operands.multiply(matrix))
    });
    (threads * matrices * MATRIX_BYTES) as f64 / seconds
}

/// Operations per second that `threads` can do with `dot`.
fn arithmetic_peak(dot: Primitive, isa: Isa, threads: usize) -> f64 {
    let seconds = best_time(threads, PEAK_SAMPLES, || {
        let mut operands = Operands::new(dot, isa, PEAK_ROWS, 1);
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

/// One thread's memory for matmuls of `rows` inputs with any of its matrices.
struct Operands {
    dot: PrimitiveFn,
    is_integer: bool,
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
    fn new(dot: Primitive, isa: Isa, rows: usize, matrices: usize) -> Self {
        let encoding = match dot {
            Primitive::DotEncoded(encoding, EncodedDot::Int8) => Some(encoding),
            Primitive::DotBf16 | Primitive::Dot(Storage::Bf16) => None,
            _ => unreachable!("{dot:?} has other operands"),
        };
        let packings = encoding.into_iter().map(|encoding| (encoding, best_packing(encoding, isa))).collect();
        // This byte makes a small, normal number both as bf16 and as f32. Writing it also makes each page real.
        let filled = |bytes: usize| vec![Line([0x3C; 64]); bytes / size_of::<Line>()];
        Self {
            dot: Selection { packings, ..isa.into() }.resolve(dot),
            is_integer: encoding.is_some(),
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
            prefetch: dsc_codegen::cpu::target().prefetch,
            workspace: self.workspace.as_mut_ptr().cast(),
        };
        let Dot { input, weights, output, output_stride, rows, columns, depth, prefetch, workspace, .. } = arguments;
        let (input_stride, codes, scales) =
            (DEPTH / INT8_BLOCK * INT8_BLOCK_BYTES + size_of::<Line>(), weights, weights);
        let blocks = DotEncoded {
            input,
            input_stride,
            codes,
            scales,
            row_len: DEPTH,
            block_rows: 1,
            block_columns: INT8_BLOCK,
            first_row: 0,
            first_column: 0,
            output,
            output_stride,
            rows,
            columns,
            depth,
            prefetch,
            workspace,
        };
        // SAFETY: `dot` takes these arguments, with weights of at most 16 bits and inputs of at most 32, and `new`
        // sized each buffer for these dimensions. The workspace is aligned to 64.
        unsafe { (self.dot)(if self.is_integer { (&raw const blocks).cast() } else { (&raw const arguments).cast() }) }
    }
}
