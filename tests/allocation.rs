//! A step allocates nothing, on any thread. This is a binary of its own because it counts for the whole process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dsc::Target;
use dsc_abi::Limits;
use dsc_driver::compile::{CompileOptions, compile, numerics};
use dsc_models::Config;
use dsc_passes::Passes;
use dsc_runtime::{Segment, Session, SessionOptions, Weights};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes on unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller keeps the contract of `alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got the pointer from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn steps_allocate_nothing() {
    for case in ["v2-lite", "llama"] {
        let file = format!("{}/tests/data/{case}/config.json", env!("CARGO_MANIFEST_DIR"));
        let config = Config::load(file.as_ref(), &Default::default()).unwrap();
        let program = dsc_driver::compile::program(
            config.architecture(),
            numerics(Target::Cpu, &Default::default(), dsc::Isa::detect()),
            &|_| None,
        );
        let limits = Limits { max_context: 512, max_batch: 2, max_rows: 200, max_outputs: 2 };
        let executable =
            Arc::new(compile(&program, CompileOptions { target: Target::Cpu, limits, passes: Passes::ALL }).unwrap());
        let weights = Arc::new(Weights::random(&executable.weights, 0, Vec::new()).unwrap());
        let options = SessionOptions { threads: 2, ..SessionOptions::new(&executable) };
        let mut session = Session::new(executable, weights, options).unwrap();
        let [first, second] = [(); 2].map(|()| session.open().unwrap());
        let segment = |sequence, tokens| Segment { sequence, tokens, outputs: 1 };
        // A thread allocates as it starts, and only a step makes sure that it has.
        session.step(&[segment(first, &[1])]).unwrap();

        let before = ALLOCATIONS.load(Ordering::Relaxed);
        assert!(before > 0, "the allocator does not count");
        for _ in 0..140 {
            session.step(&[segment(first, &[7])]).unwrap();
        }
        session.step(&[segment(first, &[7]), segment(second, &[3; 190])]).unwrap();
        session.step(&[segment(first, &[7]), segment(second, &[3])]).unwrap();
        assert_eq!(ALLOCATIONS.load(Ordering::Relaxed), before, "{case}");
    }
}
