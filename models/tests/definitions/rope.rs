//! Rotary frequencies against the check values of the released models.

use dsc_models::config::Rope;
use serde_json::json;

use super::*;

/// Compares with a check value, which has seven digits.
#[track_caller]
fn assert_close(found: f64, expected: f64) {
    assert!((found / expected - 1.0).abs() < 5e-7, "found {found}, expected {expected}");
}

/// The rotation of an 8B Llama under this scaling.
fn llama_rope(scaling: Value) -> Rope {
    llama(&parse(&case("llama", json!({"head_dim": 128, "rope_scaling": scaling}))).unwrap()).attention.rope.clone()
}

#[test]
fn yarn_in_latent_attention_scales_the_scores() {
    let config = built_in("deepseek-v2-lite");
    let mla = &deepseek(&config).attention;
    assert_eq!((mla.rope.frequencies.len(), mla.rope.amplitude), (32, 1.0));
    for (pair, expected) in [(10, 5.623413e-2), (16, 5.5e-3), (20, 7.905694e-4), (31, 3.333804e-6)] {
        assert_close(mla.rope.frequencies[pair], expected);
    }
    assert_close(mla.softmax_scale, 0.11472139);
}

#[test]
fn yarn_in_a_dense_model_scales_the_rotation() {
    assert_close(llama_rope(json!({"type": "yarn", "factor": 40})).amplitude, 1.3688879);
    assert_close(llama_rope(json!({"type": "yarn", "factor": 40, "attention_factor": 1.5})).amplitude, 1.5);
}

/// The scaling is that of DeepSeek-R1-0528-Qwen3-8B.
#[test]
fn attn_factor_multiplies_the_amplitude_of_yarn() {
    let mut scaling = json!({"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419});
    assert_eq!(llama_rope(scaling.clone()).amplitude as f32, 1.0);
    let halved = overridden("v2-lite", "rope_scaling.attn_factor = 0.5").unwrap();
    assert_eq!(deepseek(&halved).attention.rope.amplitude, 0.5);

    scaling["attention_factor"] = 1.5.into();
    assert_says(parse(&case("llama", json!({"rope_scaling": scaling}))).unwrap_err(), "both set the amplitude");
    let linear = "rope_scaling = { type = 'linear', factor = 2, attn_factor = 0.5 }";
    for (name, lines) in [("llama", linear), ("v4", "rope_scaling.attn_factor = 0.5")] {
        assert_says(overridden(name, lines).unwrap_err(), "`rope_scaling.attn_factor` is 0.5, which is not supported");
    }
}

#[test]
fn linear_scaling_slows_every_pair() {
    let (plain, linear) = (llama_rope(json!(null)), llama_rope(json!({"type": "linear", "factor": 4})));
    assert_close(plain.frequencies[32], 500000f64.sqrt().recip());
    assert_eq!(linear.frequencies, plain.frequencies.iter().map(|plain| plain / 4.0).collect::<Vec<_>>());
    assert_eq!((plain.amplitude, linear.amplitude), (1.0, 1.0));
}

#[test]
fn llama3_slows_only_the_long_waves() {
    let plain = llama_rope(json!(null)).frequencies;
    let rope = llama_rope(json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    }));
    assert_eq!(rope.frequencies[..=28], plain[..=28]);
    assert!((35..64).all(|pair| rope.frequencies[pair] == plain[pair] / 8.0));
    assert_close(rope.frequencies[31], 8.567514e-4);
    assert_close(rope.frequencies[32], 5.248462e-4);
    assert_eq!(rope.amplitude, 1.0);
}

#[test]
fn sparse_attention_has_yarn_only_in_compressed_layers_and_no_gain() {
    let config = built_in("deepseek-v4.1-flash");
    let attention = &v41(&config).attention;
    let (window, compressed) = (&attention.window_rope, &attention.compressed_rope);
    for pair in 0..32 {
        let slow = ((pair as f64 - 15.0) / 10.0).clamp(0.0, 1.0);
        let plain = |theta: f64| theta.powf(-(pair as f64) / 32.0);
        assert_close(window.frequencies[pair], plain(10000.0));
        assert_close(compressed.frequencies[pair], plain(160000.0) * (1.0 - slow + slow / 16.0));
    }
    for rope in [window, compressed] {
        assert_eq!((rope.frequencies.len(), rope.amplitude), (32, 1.0));
        assert!(rope.frequencies.iter().all(|&frequency| f64::from(frequency as f32) == frequency));
    }
    let unscaled = overridden("v41-text", "rope_scaling = 'none'\ncompress_rope_theta = 100").unwrap();
    assert_eq!(v41(&unscaled).attention.compressed_rope, v41(&unscaled).attention.window_rope);
}
