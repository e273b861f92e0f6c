//! What a decode step costs the host.

use dsc::compile::{CompileOptions, Numerics, Passes, compile};
use dsc_abi::{Limits, PAGE_POSITIONS};
use dsc_runtime::{Sampling, Segment};
use libloading::Library;

use crate::simulator::{driver, isolated, sm_90};
use crate::support::{case_weights, program, session, tiny};

/// Running totals of the simulator.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Counters {
    kernel_launches: u64,
    graph_launches: u64,
    device_allocations: u64,
    host_allocations: u64,
    bytes_to_device: u64,
    bytes_from_device: u64,
    unused: [u64; 2],
}

impl Counters {
    fn now() -> Self {
        let mut counters = Self::default();
        // SAFETY: the session has this library loaded already, and the function writes eight u64.
        unsafe {
            let simulator = Library::new(driver()).unwrap();
            simulator.get::<unsafe extern "C" fn(*mut Self)>("dscsimCounters").unwrap()(&raw mut counters);
        }
        counters
    }
}

#[test]
fn a_decode_step_is_one_graph_launch_that_moves_only_token_ids() {
    isolated("decode::a_decode_step_is_one_graph_launch_that_moves_only_token_ids", || {
        let limits = Limits { max_context: 2 * PAGE_POSITIONS, max_batch: 1, max_rows: 16, max_outputs: 1 };
        let options = CompileOptions { target: sm_90(), limits, passes: Passes::ALL };
        let executable = compile(&program(&tiny("v2-lite"), Numerics::EXACT), options).unwrap();
        let weights = case_weights("v2-lite", &executable);
        let mut session = session(executable, weights);
        let sequence = session.open().unwrap();
        for tokens in [7; PAGE_POSITIONS - 8].chunks(limits.max_rows) {
            session.step(&[Segment { sequence, tokens, outputs: 0 }]).unwrap();
        }

        let mut token = 5;
        // The end of the page is crossed while sampling.
        for temperature in [0.0, 0.8] {
            let sampling = Sampling { temperature, top_k: 40, top_p: 0.9, min_p: 0.0, seed: 1 };
            let mut step = || {
                token =
                    session.step_sampling(&[Segment { sequence, tokens: &[token], outputs: 1 }], &sampling).unwrap()[0];
                Counters::now()
            };
            // The first step of its kind may send the settings.
            let mut before = step();
            for _ in 0..5 {
                let after = step();
                let added = |count: fn(Counters) -> u64| count(after) - count(before);
                assert_eq!((added(|c| c.graph_launches), added(|c| c.kernel_launches)), (1, 0));
                assert_eq!((added(|c| c.device_allocations), added(|c| c.host_allocations)), (0, 0));
                assert!(added(|c| c.bytes_to_device) <= 4, "{} bytes were sent", added(|c| c.bytes_to_device));
                assert_eq!(added(|c| c.bytes_from_device), 4);
                before = after;
            }
        }
        assert!(session.length(sequence) > PAGE_POSITIONS + 1);
    });
}
