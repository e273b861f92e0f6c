//! Configurations, manifests and built-in definitions, through the crate's public interface.

mod config;
mod deepseek_v41;
mod engram;
mod foreign;
mod gguf;
mod manifest;
mod mutations;
mod per_layer;
mod relatives;
mod rope;
mod schedule;

use std::path::{Path, PathBuf};

use dsc_models::config::Overrides;
use dsc_models::families::deepseek_v3::DeepseekV3;
use dsc_models::families::deepseek_v41::DeepseekV41;
use dsc_models::families::llama::Llama;
use dsc_models::{Config, ConfigError, Manifest, ManifestError, builtin};
use miette::Diagnostic;
use serde_json::Value;

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn read_json(path: &Path) -> Value {
    let text = std::fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()));
    serde_json::from_str(&text).unwrap()
}

/// A file of a released model, from the folder that `DSC_TEST_PUBLIC` names.
fn public(name: &str) -> Value {
    let folder = std::env::var_os("DSC_TEST_PUBLIC").expect("DSC_TEST_PUBLIC should name the folder of released files");
    read_json(&Path::new(&folder).join(name))
}

/// A conformance case's `config.json`, with the keys of `changes` replaced.
fn case(name: &str, changes: Value) -> Value {
    let mut json = read_json(&repository().join("tests/data").join(name).join("config.json"));
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    json
}

fn without(mut json: Value, keys: &[&str]) -> Value {
    json.as_object_mut().unwrap().retain(|key, _| !keys.contains(&key.as_str()));
    json
}

fn parse(json: &Value) -> Result<Config, ConfigError> {
    Config::parse(&json.to_string(), "config.json", &Overrides::default())
}

fn load_manifest(bytes: impl AsRef<[u8]>) -> Result<Manifest, ManifestError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.toml");
    std::fs::write(&path, bytes).unwrap();
    Manifest::load(&path)
}

fn overrides(lines: &str) -> Overrides {
    load_manifest(format!("[architecture]\n{lines}")).unwrap().overrides
}

/// A conformance case under these lines of `[architecture]`.
fn overridden(name: &str, lines: &str) -> Result<Config, ConfigError> {
    let path = repository().join("tests/data").join(name).join("config.json");
    Config::load(&path, &if lines.is_empty() { Overrides::default() } else { overrides(lines) })
}

fn built_in(name: &str) -> Config {
    Config::from_overrides(&builtin::find(name).unwrap().manifest().overrides).unwrap()
}

fn llama(config: &Config) -> &Llama {
    config.architecture().family().expect("a Llama")
}

fn deepseek(config: &Config) -> &DeepseekV3 {
    config.architecture().family().expect("a DeepSeek-V2 or V3")
}

fn v41(config: &Config) -> &DeepseekV41 {
    config.architecture().family().expect("a DeepSeek-V4.1")
}

/// Every size and constant of the model, as text that can be compared.
fn maths(config: &Config) -> String {
    format!("{:?}", config.architecture())
}

#[track_caller]
fn assert_says(error: impl Diagnostic, expected: &str) {
    let said = format!("{error} | {}", error.help().expect("every error has help"));
    assert!(said.contains(expected), "expected: {expected}\n    said: {said}");
}

#[test]
fn built_in_definitions_need_no_checkpoint() {
    for definition in builtin::all() {
        assert_eq!(built_in(definition.name).defaulted_keys(), [""; 0], "{}", definition.name);
        assert_eq!(built_in(definition.name).unknown_keys(), [""; 0], "{}", definition.name);
        assert!(matches!(definition.source(), dsc_models::Source::Hub { .. }));
    }
    assert_eq!(built_in("deepseek-v2-lite").canonical(), built_in("deepseek-v2-lite-chat").canonical());
    assert!(builtin::find("deepseek").is_none());
}

/// Built-in definitions, each with the release that it describes.
const RELEASES: [(&str, &str); 9] = [
    ("deepseek-r1", "DeepSeek-R1"),
    ("deepseek-r1-distill-qwen-1.5b", "DeepSeek-R1-Distill-Qwen-1.5B"),
    ("deepseek-r1-distill-llama-8b", "DeepSeek-R1-Distill-Llama-8B"),
    ("deepseek-v2", "DeepSeek-V2"),
    ("deepseek-v2-lite", "DeepSeek-V2-Lite"),
    ("deepseek-v3", "DeepSeek-V3"),
    ("deepseek-v3.2", "DeepSeek-V3.2"),
    ("deepseek-v4-flash", "DeepSeek-V4-Flash"),
    ("qwen3-8b", "Qwen3-8B"),
];

#[test]
fn built_in_definitions_name_their_releases_and_read_the_same_as_json() {
    for (name, release) in RELEASES {
        assert!(builtin::find(name).unwrap().source().to_string().contains(release), "{name}");
        let from_json = parse(&serde_json::from_str(&built_in(name).canonical()).unwrap()).unwrap();
        assert_eq!(maths(&from_json), maths(&built_in(name)), "{name}");
    }
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_configurations_equal_the_built_in_definitions() {
    for (name, release) in RELEASES {
        let mut json = public(&format!("{release}/config.json"));
        if name == "deepseek-r1-distill-llama-8b" {
            // This copy was saved again in f32.
            json["torch_dtype"] = "bfloat16".into();
        }
        assert_eq!(built_in(name).canonical(), parse(&json).unwrap().canonical(), "{name}");
        assert_eq!(parse(&json).unwrap().unknown_keys(), [""; 0], "{name}");
    }
}
