//! The layer schedules of DeepSeek-V4.1.

use dsc_models::families::deepseek_v41::LayerMode::{self, Reuse, Window};

use super::*;

const REINDEX: LayerMode = LayerMode::Reindex { picks_candidates: false };

fn full(ratio: usize) -> LayerMode {
    LayerMode::Full { ratio, picks_candidates: false }
}

fn schedule(ratios: &[usize], kv: &[usize], index: &[usize], candidate: i32) -> Result<Config, ConfigError> {
    let lines = format!(
        "compress_ratios = {ratios:?}\nkv_source_layer_ids = {kv:?}\nindex_source_layer_ids = {index:?}\n\
         candidate_source_layer_id = {candidate}\nnum_hidden_layers = {}",
        ratios.len()
    );
    overridden("v41-text", &lines)
}

#[test]
fn the_released_schedule_has_every_mode() {
    let config = built_in("deepseek-v4.1-flash");
    let expected = (0..40).map(|layer| match layer {
        0 | 1 => Window,
        2 | 8 | 14 => full(2),
        20 => LayerMode::Full { ratio: 1, picks_candidates: true },
        24 | 28 | 32 | 36 => REINDEX,
        _ => Reuse,
    });
    assert_eq!(v41(&config).layers, expected.collect::<Vec<_>>());
}

#[test]
fn unusual_schedules_are_accepted() {
    let picker = LayerMode::Reindex { picks_candidates: true };
    for (config, expected, has_candidates) in [
        (schedule(&[0, 0], &[], &[], -1), vec![Window, Window], false),
        (schedule(&[3, 3, 100], &[0, 2], &[0, 2], -1), vec![full(3), Reuse, full(100)], false),
        (schedule(&[2, 0, 2, 0, 2], &[0], &[0, 4], -1), vec![full(2), Window, Reuse, Window, REINDEX], false),
        (schedule(&[5, 5, 5], &[0], &[0, 1, 2], 1), vec![full(5), picker, REINDEX], true),
    ] {
        let config = config.unwrap();
        assert_eq!(v41(&config).layers, expected);
        assert_eq!(v41(&config).candidates.is_some(), has_candidates);
    }
}

#[test]
fn fewer_layers_are_the_start_of_the_full_model() {
    let whole = built_in("deepseek-v4.1-flash");
    let tables = |config: &Config| v41(config).engram.clone().map_or(Vec::new(), |engram| engram.tables);
    for layers in 1..=40 {
        let overrides = overrides(&format!("num_hidden_layers = {layers}"));
        let config = Config::parse(&whole.canonical(), "config.json", &overrides).unwrap();
        assert_eq!(v41(&config).layers, v41(&whole).layers[..layers]);
        assert_eq!(v41(&config).candidates.is_some(), layers > 20);
        assert_eq!(tables(&config), tables(&whole)[..usize::from(layers > 1) + usize::from(layers > 14)]);
        assert_eq!(maths(&Config::from_canonical(&config.canonical()).unwrap()), maths(&config));
    }
}

#[test]
fn impossible_schedules_name_the_layer_and_the_rule() {
    for (config, fault, rule) in [
        (schedule(&[0, 2], &[1], &[], -1), "1 is in `kv_source_layer_ids`, but not in `index", "must also select"),
        (schedule(&[0, 2], &[0], &[0], -1), "0 is in `kv_source_layer_ids`, but has ratio 0", "at least 1"),
        (schedule(&[2, 0], &[0], &[0, 1], -1), "1 is in `index_source_layer_ids`, but has ratio 0", "at least 1"),
        (schedule(&[2, 2], &[1], &[0, 1], -1), "0 has ratio 2, but no layer up to it", "the same ratio"),
        (schedule(&[2, 1, 2], &[0, 1], &[0, 1], -1), "2 has ratio 2, but reads the entries of layer 1", "same ratio"),
        (schedule(&[2, 2], &[0], &[0], 1), "1 is `candidate_source_layer_id`, but not in", "must also select"),
        (schedule(&[2, 2], &[0, 1], &[0, 1], 0), "1 is in `kv_source_layer_ids`, but comes after", "no layer may"),
        (
            overridden("v41-text", "index_topk = 14"),
            "4 picks candidates that may hold only 13",
            "at least `index_topk`",
        ),
        (overridden("v41-text", "num_hidden_layers = 10"), "9 has no ratio", "an item for each"),
    ] {
        let error = config.unwrap_err();
        let message = error.to_string();
        assert!(message.contains("model.toml:"), "{message}");
        assert!(message.contains(&format!("impossible layer schedule: layer {fault}")), "{message}");
        assert_says(error, rule);
    }
    assert_eq!(v41(&overridden("v41-text", "index_topk = 13").unwrap()).attention.selected, 13);
}
