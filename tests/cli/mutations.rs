//! Tests that randomly damaged configurations, safetensors headers and artifacts never crash dsc. `DSC_TEST_SEEDS=N`
//! runs more seeds.

use std::os::unix::process::CommandExt;

use dsc_runtime::Artifact;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::sandbox::{Done, SHORT, Sandbox, data};

const CASES: [&str; 11] =
    ["llama", "qwen2", "qwen3", "v2-lite", "v2", "v3-fp8", "v32", "v4", "v41-text", "v41-engram", "granite-moe"];

/// The memory that a command may take. Planning a built-in model takes under a tenth of it. A process that wants more
/// is stopped, and so fails the test.
const ADDRESS_SPACE_BYTES: u64 = 1 << 30;
/// The CPU time that a command may take, so that one without end fails the test instead of hanging it.
const CPU_SECONDS: u64 = 120;

fn seeds(default: u64) -> impl Iterator<Item = (u64, ChaCha8Rng)> {
    let count = std::env::var("DSC_TEST_SEEDS").map_or(default, |count| count.parse().unwrap());
    (0..count).map(|seed| (seed, ChaCha8Rng::seed_from_u64(seed)))
}

/// Runs `dsc`, and returns whether it succeeded. If it failed, this asserts that it blamed its input.
#[track_caller]
fn ends_cleanly(sandbox: &Sandbox, line: &str, damage: &str) -> bool {
    let mut command = sandbox.command(&format!("{line} --threads 2"));
    let confine = || {
        for (resource, most) in [(libc::RLIMIT_AS, ADDRESS_SPACE_BYTES), (libc::RLIMIT_CPU, CPU_SECONDS)] {
            // SAFETY: the limit outlives the call.
            if unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur: most, rlim_max: most }) } != 0 {
                return Err(std::io::Error::last_os_error());
            }
        }
        Ok(())
    };
    // SAFETY: `confine` makes only system calls, which a forked child may.
    let Done { status, stderr, .. } = Done::of(unsafe { command.pre_exec(confine) });
    let is_refusal = status == Some(1) && stderr.contains("error: ") && stderr.contains("\n  help: ");
    let is_clean = status == Some(0) || (is_refusal && !stderr.contains("please report"));
    assert!(is_clean, "`dsc {line}` ended with {status:?} after {damage}:\n{stderr}");
    status == Some(0)
}

/// The JSON pointer of each number in `value`.
fn numbers(value: &Value, pointer: &str) -> Vec<String> {
    let within = |(key, value): (String, &Value)| numbers(value, &format!("{pointer}/{key}"));
    match value {
        Value::Number(_) => vec![pointer.to_owned()],
        Value::Array(items) => (0..).map(|index: usize| index.to_string()).zip(items).flat_map(within).collect(),
        Value::Object(table) => table.iter().map(|(key, value)| (key.clone(), value)).flat_map(within).collect(),
        _ => Vec::new(),
    }
}

/// Moves one number a little, or to the edge of some limit, and says what it did.
fn change_a_number(root: &mut Value, random: &mut ChaCha8Rng) -> String {
    let pointer = numbers(root, "").choose(random).unwrap().clone();
    let number = root.pointer_mut(&pointer).unwrap();
    let old = number.as_f64().unwrap() as u64;
    let near = [old.saturating_add(1), old.saturating_add(2), old / 2, old.saturating_mul(3), 1, 2];
    let far = [0, 256, 1024, 4096, 1 << 17, 1 << 18, 1 << 20, 1 << 22, 1 << 27, 1 << 32, u64::MAX];
    *number = json!(if random.random() { near.choose(random) } else { far.choose(random) });
    format!("{pointer} = {number}; ")
}

#[test]
fn a_changed_configuration_is_planned_or_refused() {
    let sandbox = Sandbox::with(&[]);
    for (seed, mut random) in seeds(10) {
        let case = CASES[seed as usize % CASES.len()];
        let file = data(case).join("config.json");
        let mut config: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let mut damage = format!("{case}: ");
        // Changes pile up for as long as they are accepted, so that planning sees many at once.
        for _ in 0..16 {
            let mut changed = config.clone();
            let change = change_a_number(&mut changed, &mut random);
            if dsc_models::Config::parse(&changed.to_string(), case, &Default::default()).is_ok() {
                (config, damage) = (changed, damage + &change);
            }
        }
        sandbox.write("changed/config.json", config.to_string());
        ends_cleanly(&sandbox, "plan changed", &damage);
    }
}

#[test]
fn a_changed_header_is_run_or_refused() {
    let cases = ["qwen2", "v32", "v4"];
    let sandbox = Sandbox::with(&cases);
    let mut ran = Vec::new();
    for (seed, mut random) in seeds(30) {
        let case = cases[seed as usize % cases.len()];
        let mut shards = sandbox.list(case);
        shards.retain(|name| name.starts_with("model") && name.ends_with(".safetensors"));
        let file = format!("{case}/{}", shards.choose(&mut random).unwrap());
        let sound = sandbox.read(&file);
        let (length, rest) = sound.split_first_chunk().unwrap();
        let (header, tensors) = rest.split_at(u64::from_le_bytes(*length) as usize);

        let mut header: Value = serde_json::from_slice(header).unwrap();
        let names: Vec<String> =
            header.as_object().unwrap().keys().filter(|it| *it != "__metadata__").cloned().collect();
        let [name, other] = [(); 2].map(|()| names.choose(&mut random).unwrap());
        let types = ["BF16", "F16", "F32", "F8_E4M3", "F8_E5M2", "F8_E8M0", "I8", "U8", "I16", "I32", "I64", "NEW"];
        match random.random_range(0..5) {
            0 => drop(change_a_number(&mut header[name], &mut random)),
            1 => header[name]["dtype"] = json!(types.choose(&mut random)),
            2 => header[name]["shape"].as_array_mut().unwrap().reverse(),
            3 => header[name]["shape"].as_array_mut().unwrap().push(1.into()),
            _ => (header[name], header[other]) = (header[other].clone(), header[name].clone()),
        }
        // The padding leaves the data at any alignment.
        let text = header.to_string() + &" ".repeat(random.random_range(0..8));
        sandbox.write(&file, [&(text.len() as u64).to_le_bytes(), text.as_bytes(), tensors].concat());
        let damage = format!("seed {seed}: {name} = {}", header[name]);
        ran.push(ends_cleanly(&sandbox, &format!("run {case} {SHORT}"), &damage));
        sandbox.write(&file, sound);
    }
    assert!(ran.contains(&true) && ran.contains(&false));
}

/// A checksum catches any accidental change, so these changes come with corrected checksums. Changed code or launches
/// are only planned and not run, since to run an artifact is to trust it.
#[test]
fn a_changed_artifact_is_read_or_refused() {
    let sandbox = Sandbox::with(&["v4"]);
    sandbox.dsc("compile v4").succeeded();
    let sound = Artifact::load(&sandbox.path("v4.dsc")).unwrap();
    let mut read = Vec::new();
    for (_, mut random) in seeds(100) {
        let mut artifact = sound.clone();
        let (line, damage) = if random.random() {
            let mut definition = serde_json::from_str::<Value>(&sound.definition).unwrap();
            let part = ["", "/recipe/limits"].choose(&mut random).unwrap();
            let damage = change_a_number(definition.pointer_mut(part).unwrap(), &mut random);
            artifact.definition = definition.to_string();
            (format!("run v4.dsc {SHORT}"), damage)
        } else {
            let mut executable = serde_json::to_value(&sound.executable).unwrap();
            let parts = ["limits", "weights", "stacks", "caches", "plans", "vocabulary", "arena_bytes"];
            let part = parts.choose(&mut random).unwrap();
            let damage = format!("{part}{}", change_a_number(&mut executable[part], &mut random));
            artifact.executable = serde_json::from_value(executable).expect(&damage);
            ("plan v4.dsc".to_owned(), damage)
        };
        sandbox.write("v4.dsc", artifact.to_bytes());
        read.push(ends_cleanly(&sandbox, &line, &damage));
    }
    assert!(read.contains(&true) && read.contains(&false));
}
