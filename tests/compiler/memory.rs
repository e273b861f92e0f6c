//! Tests the arena's memory plan, and sequences that share a step.

use std::process::{Command, Stdio};

use dsc::Target;
use dsc_abi::Limits;
use dsc_driver::compile::{CompileOptions, Numerics, compile, plan};
use dsc_passes::{Passes, Plan};
use dsc_runtime::Segment;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::{DEFAULT, FAST, built_in, case_weights, largest_difference, program, session, tiny};

#[test]
fn the_arena_is_close_to_the_peak_of_live_bytes() {
    let batch = CompileOptions { limits: Limits { max_batch: 8, max_outputs: 8, ..DEFAULT.limits }, ..DEFAULT };
    for architecture in [built_in("deepseek-v2-lite"), built_in("smollm2-135m"), tiny("v2")] {
        for options in [DEFAULT, batch, CompileOptions { passes: Passes::fusing(false), ..DEFAULT }] {
            let planned = plan(&program(&architecture, FAST), options).unwrap();
            let peak = planned.plans.iter().map(Plan::peak_live_bytes).max().unwrap();
            let ratio = planned.arena_bytes() as f64 / peak as f64;
            assert!((1.0..=1.15).contains(&ratio), "{ratio} for {options:?}");
        }
    }
}

#[test]
fn sequences_in_a_ragged_batch_give_what_each_gives_alone() {
    // For each step, the tokens that each sequence brings: chunks and single tokens, on both sides of page ends.
    const STEPS: [[usize; 4]; 6] =
        [[150, 1, 63, 0], [1, 1, 1, 1], [0, 200, 1, 30], [3, 1, 0, 9], [42, 1, 70, 1], [0, 0, 1, 0]];
    let limits = Limits { max_context: 256, max_batch: 4, max_rows: 256, max_outputs: 4 };
    for name in ["v2-lite", "llama"] {
        let architecture = tiny(name);
        let executable = compile(
            &program(&architecture, Numerics::EXACT),
            CompileOptions { target: Target::Cpu, limits, passes: Passes::ALL },
        )
        .unwrap();
        let weights = case_weights(name, &executable);
        let mut session = session(executable, weights);
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let mut draw =
            |count| (0..count).map(|_| random.random_range(0..architecture.vocab as u32)).collect::<Vec<_>>();
        let tokens = STEPS.map(|step| step.map(&mut draw));

        let sequences = [(); 4].map(|()| session.open().unwrap());
        let mut together = [const { Vec::new() }; 4];
        for step in &tokens {
            let active: Vec<usize> = (0..4).filter(|&index| !step[index].is_empty()).collect();
            let segment = |&index: &usize| Segment { sequence: sequences[index], tokens: &step[index], outputs: 1 };
            let logits = session.step(&active.iter().map(segment).collect::<Vec<_>>()).unwrap();
            for (&index, row) in active.iter().zip(logits.chunks(architecture.vocab)) {
                together[index].extend_from_slice(row);
            }
        }
        sequences.into_iter().for_each(|sequence| session.close(sequence));

        for (index, together) in together.iter().enumerate() {
            let (sequence, mut alone) = (session.open().unwrap(), Vec::<f32>::new());
            for tokens in tokens.iter().map(|step| &step[index]).filter(|tokens| !tokens.is_empty()) {
                alone.extend(session.step(&[Segment { sequence, tokens, outputs: 1 }]).unwrap());
            }
            session.close(sequence);
            // Plans differ in the order of their sums. That moves these logits by some 1e-5.
            let error = largest_difference(together, alone.into_iter().map(f64::from));
            assert!(error <= 2e-4, "{name}, sequence {index}: off by {error}");
        }
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct, 270 MB, unless the hub's cache has it; scripts/test runs it"]
fn a_process_stays_within_the_private_memory_that_was_planned() {
    let cache = tempfile::tempdir().unwrap();
    let dsc = |arguments: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dsc"));
        command.args(arguments).args(["smollm2-135m", "--target", "cpu", "--max-context", "1024", "--json"]);
        command.env("DSC_CACHE_DIR", cache.path()).stdout(Stdio::piped()).spawn().unwrap()
    };
    let run = ["run", "--max-tokens", "8", "--prompt", &"1,".repeat(480)];
    assert!(dsc(&run).wait_with_output().unwrap().status.success());
    let plan: serde_json::Value = serde_json::from_slice(&dsc(&["plan"]).wait_with_output().unwrap().stdout).unwrap();

    let (mut child, mut peak) = (dsc(&run), 0);
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let kib =
            status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
        peak = peak.max(1024 * kib.unwrap_or(0));
    }
    let planned: u64 = plan["private_bytes"].as_u64().unwrap();
    assert!((planned / 2..=planned).contains(&peak), "{peak} bytes, where {planned} were planned");
}
