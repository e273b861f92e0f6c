//! Helpers that the tests share: models, sessions and comparisons.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsc::Target;
use dsc_abi::Limits;
use dsc_abi::executable::Executable;
use dsc_checkpoint::{Checkpoint, Dtype};
use dsc_driver::compile::{CompileOptions, Numerics};
use dsc_ir::{Format, Program};
use dsc_models::families::deepseek_v41::FOLDED_IDS;
use dsc_models::{Architecture, Config, StoredAs, builtin};
use dsc_passes::Passes;
use dsc_runtime::{Session, SessionOptions, Weights};
use dsc_text::Tokenizer;
use serde_json::{Map, Value, json};

/// The fast numerics, whatever CPU the tests run on.
pub(crate) const FAST: Numerics = Numerics { activations: Format::Bf16, cache: Format::F16, ..Numerics::EXACT };

/// The command line's defaults.
pub(crate) const DEFAULT: CompileOptions = CompileOptions {
    target: Target::Cpu,
    limits: Limits { max_context: 16384, max_batch: 1, max_rows: 512, max_outputs: 1 },
    passes: Passes::ALL,
};

pub(crate) fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

pub(crate) fn tiny(case: &str) -> Architecture {
    tiny_config(case).architecture().clone()
}

pub(crate) fn tiny_config(case: &str) -> Config {
    Config::load(&data(case).join("config.json"), &Default::default()).unwrap()
}

pub(crate) fn built_in(name: &str) -> Architecture {
    built_in_with(name, json!({}))
}

/// A built-in model in which the keys of `changes` are replaced.
pub(crate) fn built_in_with(name: &str, changes: Value) -> Architecture {
    changed(&Config::from_builtin(builtin::find(name).unwrap(), &Default::default()).unwrap(), &changes)
}

/// The model of `config`, in which the keys of `changes` are replaced.
pub(crate) fn changed(config: &Config, changes: &Value) -> Architecture {
    let mut keys: Map<String, Value> = serde_json::from_str(&config.canonical()).unwrap();
    keys.extend(changes.as_object().unwrap().clone());
    Config::from_canonical(&Value::Object(keys).to_string()).unwrap().architecture().clone()
}

pub(crate) fn program(architecture: &Architecture, numerics: Numerics) -> Program {
    dsc_driver::compile::program(architecture, numerics, &|_| None)
}

/// The program of a miniature, with the formats that its checkpoint has.
pub(crate) fn case_program(case: &str, numerics: Numerics) -> Program {
    program_in_formats_of(case, &tiny(case), numerics)
}

pub(crate) fn program_in_formats_of(case: &str, architecture: &Architecture, numerics: Numerics) -> Program {
    let checkpoint = Checkpoint::open(&data(case)).unwrap();
    let found = |name: &str| match checkpoint.get(name)?.dtype {
        Dtype::F32 => Some(StoredAs::F32),
        Dtype::Bf16 => Some(StoredAs::Bf16),
        _ => None,
    };
    dsc_driver::compile::program(architecture, numerics, &found)
}

pub(crate) fn case_weights(case: &str, executable: &Executable) -> Arc<Weights> {
    let supplied = vec![(FOLDED_IDS.to_owned(), folded_ids(case))];
    Arc::new(Weights::from_checkpoint(&executable.weights, Checkpoint::open(&data(case)).unwrap(), supplied).unwrap())
}

/// The bytes of the tensor that Engram takes from the tokenizer.
pub(crate) fn folded_ids(case: &str) -> Vec<u8> {
    dsc_text::folded_ids(&Tokenizer::open(&data(case)).unwrap()).into_iter().flat_map(u32::to_le_bytes).collect()
}

/// Starts a session with three threads, a number that divides few sizes evenly.
pub(crate) fn session(executable: Executable, weights: Arc<Weights>) -> Session {
    let options = SessionOptions { threads: 3, ..SessionOptions::new(&executable) };
    Session::new(Arc::new(executable), weights, options).unwrap()
}

/// The largest absolute difference between `a` and `b`, which is infinite if either has a NaN.
pub(crate) fn largest_difference(a: &[f32], b: impl ExactSizeIterator<Item = f64>) -> f64 {
    assert_eq!(a.len(), b.len());
    let differences = a.iter().zip(b).map(|(&a, b)| (f64::from(a) - b).abs());
    differences.map(|difference| if difference.is_nan() { f64::INFINITY } else { difference }).fold(0.0, f64::max)
}
