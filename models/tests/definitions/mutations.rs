//! Each key of each family, set to each of a list of awkward values, and all at their limits.

use dsc_models::Formats;
use serde_json::json;

use super::*;

pub(crate) const CASES: [&str; 11] =
    ["llama", "qwen2", "qwen3", "v2-lite", "v2", "v3-fp8", "v32", "v4", "v41-text", "v41-engram", "granite-moe"];

fn pointers(json: &Value) -> Vec<String> {
    let keys = |table: &str| -> Vec<String> {
        let entries = json.pointer(table).and_then(Value::as_object).into_iter().flatten();
        entries.map(|(key, _)| format!("{table}/{key}")).collect()
    };
    ["", "/rope_scaling", "/quantization_config", "/text_config", "/text_config/rope_scaling"].map(keys).concat()
}

fn assert_builds(config: &Config, context: &str) {
    let build = || dsc_models::build(config.architecture(), Formats::EXACT, &|_| None);
    std::panic::catch_unwind(build).expect(context).verify().expect(context);
}

#[test]
fn all_sizes_at_their_limits_give_a_sound_program() {
    for name in CASES {
        let mut json = case(name, json!({}));
        // More layers would leave room for fewer experts, and more shared experts for narrower ones.
        let is_raised =
            |key: &String| !key.ends_with("layers") && !key.ends_with("n_shared_experts") && !key.ends_with("replace");
        // One size may have to grow before another can, as heads must divide the hidden width.
        for pointer in vec![pointers(&json); 3].concat().into_iter().filter(is_raised) {
            let raised = |power: u32| {
                let mut raised = json.clone();
                *raised.pointer_mut(&pointer).filter(|value| value.is_u64())? = (1u64 << power).into();
                parse(&raised).is_ok().then_some(raised)
            };
            json = (2..32).rev().find_map(raised).unwrap_or(json);
        }
        let config = parse(&json).unwrap();
        assert_eq!(config.architecture().hidden, 1 << 17);
        assert_builds(&config, &json.to_string());
    }
}

#[test]
fn any_one_changed_value_gives_an_error_or_a_sound_program_that_survives_the_canonical_form() {
    let values = json!([null, 0, 1, -1, 2, 3, 0.5, 4096, 1e300, u64::MAX, true, "", "default", [], {}, {"type": 1}]);
    let lists = json!([[0], [5, 1], [2, 4, 256], [1, 1, 1, 1, 1, 1, 1, 1], [-1], [null]]);
    for name in CASES {
        let plain = case(name, json!({}));
        let mut seen = std::collections::HashSet::new();
        for pointer in pointers(&plain) {
            for value in [&values, &lists].into_iter().flat_map(|list| list.as_array().unwrap()) {
                let mut json = plain.clone();
                *json.pointer_mut(&pointer).unwrap() = value.clone();
                let Some(config) = parse(&json).ok().filter(|config| seen.insert(config.canonical())) else { continue };
                let context = format!("{name}: {pointer} = {value}");
                assert!(!maths(&config).contains("NaN"), "{context}");
                let rebuilt = Config::from_canonical(&config.canonical()).unwrap();
                assert_eq!(maths(&rebuilt), maths(&config), "{context}");
                assert_eq!(rebuilt.canonical(), config.canonical(), "{context}");
                assert_builds(&config, &context);
            }
        }
        assert!(seen.len() > 20, "{name}");
    }
}
