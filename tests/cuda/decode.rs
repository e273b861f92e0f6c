//! Tests what a decode step costs the host, and that wrong guesses leave nothing behind.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use dsc_abi::{Limits, PAGE_POSITIONS};
use dsc_driver::compile::{CompileOptions, Numerics, compile};
use dsc_driver::load::{Loaded, load};
use dsc_engine::Engine;
use dsc_passes::Passes;
use dsc_runtime::{Sampling, Segment};
use dsc_serve::{Access, Listener, Model, Server, Settings};
use libloading::Library;
use serde_json::{Value, json};

use crate::rollback::assert_rollback_changes_nothing;
use crate::sandbox::Sandbox;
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
            let sampling = [Sampling { temperature, top_k: 40, top_p: 0.9, seed: 1, ..Sampling::default() }];
            let mut step = || {
                token =
                    session.step_sampling(&[Segment { sequence, tokens: &[token], outputs: 1 }], &sampling).unwrap()[0]
                        .token;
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

#[test]
fn a_server_copies_no_logits_to_the_host() {
    isolated("decode::a_server_copies_no_logits_to_the_host", || {
        let sandbox = Sandbox::with(&["llama"]);
        sandbox
            .simulate("compile llama --target cuda --max-context 128 --max-batch 2 --prefill-chunk 2", &[])
            .succeeded();
        let model = dsc_driver::Model::open(sandbox.path("llama.dsc"), Default::default()).unwrap();
        let Loaded { name, instance, text } = load(&model).unwrap();
        let (input, mut engine) = (text.input_processor(&instance), Engine::new(instance.session));
        let (listener, row_bytes) = (Listener::bind("127.0.0.1", 0).unwrap(), 4 * input.vocabulary() as u64);
        let (address, keep_alive) = (listener.address(), Duration::from_secs(100));
        // Reasoning is free of the schema, and random weights never end it.
        let think = input.tokenizer().unwrap().encode("<think>").unwrap()[0].to_string();
        let settings = Settings {
            access: Access::default(),
            read_timeout: Duration::from_secs(60),
            max_batch: 2,
            max_queue: 0,
            queue_bytes: 1 << 20,
            max_body_bytes: 1 << 16,
            keep_alive,
        };
        let server = Server::start(listener, Model { name, requires_name: false, input }, &engine, settings).unwrap();

        let client = thread::spawn(move || {
            let body = json!({
                "messages": [{"role": "user", "content": "Hi"}], "n": 2, "max_tokens": 5, "seed": 1,
                "temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01,
                "repetition_penalty": 1.1, "frequency_penalty": 0.5, "logit_bias": {think: -100},
                "response_format": {"type": "json_object"}, "logprobs": true, "top_logprobs": 3,
            })
            .to_string();
            let (mut socket, mut response) = (TcpStream::connect(address).unwrap(), String::new());
            write!(socket, "POST /v1/chat/completions HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len())
                .unwrap();
            socket.read_to_string(&mut response).unwrap();
            // SAFETY: this takes no memory, and the server handles the signal by stopping.
            unsafe { libc::raise(libc::SIGTERM) };
            response
        });
        let before = Counters::now();
        server.run(&mut engine).unwrap();
        let (response, after) = (client.join().unwrap(), Counters::now());
        let response: Value = serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
        let tokens = response["usage"]["completion_tokens"].as_u64().unwrap();
        let answer = response["choices"][1]["message"]["content"].as_str().unwrap();
        assert!(serde_json::from_str::<Value>(answer).is_ok_and(|json| json.is_object()), "{response}");
        // Each token brings its id and room for twenty rivals, which is far less than even this model's row of logits.
        let each = (after.bytes_from_device - before.bytes_from_device) / tokens;
        assert!(each <= 172 && 8 * each < row_bytes, "{each} bytes for each token");
    });
}

#[test]
fn wrong_guesses_leave_the_logits_of_plain_decoding() {
    isolated("decode::wrong_guesses_leave_the_logits_of_plain_decoding", || {
        assert_rollback_changes_nothing("v4", sm_90(), [54, 72], &[0]);
    });
}
