//! Tests `dsc check` on odd shapes, with `--depth` and with `--accumulated`.

use serde_json::Value;

use crate::sandbox::Sandbox;

fn each(list: &Value, key: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

fn errors(report: &Value, key: &str) -> Vec<f64> {
    each(&report["layers"], key).iter().map(|error| error.as_f64().unwrap()).collect()
}

#[test]
fn depth_sets_where_steps_start_and_the_context_grows_to_suit() {
    let sandbox = Sandbox::with(&["v41-engram"]);
    sandbox.edit_json("v41-engram/config.json", |config| config["text_config"]["max_position_embeddings"] = 64.into());
    // A step starts with a token that ends a compressed entry, which the one at position 200 does not.
    let report = sandbox.dsc("check v41-engram --no-vision --prefill-chunk 16 --depth 200 --json").json();
    assert!(each(&report["kernels"], "depth").iter().all(|depth| depth == 201), "{report}");
    sandbox.dsc("check v41-engram --depth 200 --max-context 256").failed(&["--max-context 472", "256"]);
}

#[test]
fn exact_numerics_stay_tiny() {
    let sandbox = Sandbox::with(&["v41-engram", "v2-lite"]);
    for (model, chunk) in [("v41-engram", 7), ("v41-engram", 1), ("v2-lite", 16)] {
        let report = sandbox
            .dsc(&format!("check {model} --accumulated --exact --tokens 40 --prefill-chunk {chunk} --json"))
            .json();
        assert!(errors(&report, "largest_error").iter().all(|error| (1e-9..1e-4).contains(error)), "{report}");
        assert_eq!((&report["passed"], &report["conclusion"]["cause"]), (&true.into(), &"none".into()));
        assert_eq!(report["prefill_chunk"], chunk);
    }
}

#[test]
fn default_numerics_grow_and_a_range_starts_afresh() {
    let sandbox = Sandbox::with(&["v41-engram"]);
    let check =
        |flags: &str| sandbox.dsc(&format!("check v41-engram --accumulated --tokens 40 --prefill-chunk 16 {flags}"));
    let whole = check("--json").json();
    assert_eq!(Value::from(each(&whole["layers"], "layer")), serde_json::json!([0, 1, 2, 3, 4, 5, "logits"]));
    assert_eq!((&whole["passed"], &whole["conclusion"]["cause"]), (&true.into(), &"rounding".into()));
    let medians = errors(&whole, "median_error");
    assert!(medians[0] > 1e-3 && medians[5] > 2.0 * medians[0], "{medians:?}");

    // Layer 3 borrows its entries and its selection from layer 2.
    let part = check("--layers 3..5 --json").json();
    assert_eq!(each(&part["layers"], "layer"), [3, 4]);
    assert!(errors(&part, "median_error")[0] < medians[3] / 2.0, "{part}");
    assert_eq!(each(&part["layers"], "kernels"), each(&whole["layers"], "kernels")[3..5]);
    assert!(errors(&check("--layers 3..5 --exact --json").json(), "largest_error").iter().all(|&error| error < 1e-4));

    let text = check("--layers 5..").succeeded().stdout;
    for words in
        ["40 tokens in steps of 16", "\nlayer 5 ", "\nthe logits ", "\nconclusion: no kernel is wrong; rounding"]
    {
        assert!(text.contains(words), "{words:?} is not in:\n{text}");
    }
}

#[test]
fn a_bad_range_is_refused_before_anything_is_compiled() {
    let sandbox = Sandbox::with(&["llama"]);
    for (range, shown) in [("2..2", "2..2"), ("2..1", "2..1"), ("0..4", "0..4"), ("3..", "3..3")] {
        sandbox.dsc(&format!("check llama --accumulated --layers {range}")).failed(&[shown, "3 layers", "0..3"]);
    }
    sandbox.dsc("check llama --accumulated --tokens 65 --max-context 64").failed(&["--max-context 65"]);
    for (flags, words) in [
        ("--accumulated --layers 1", "A..B"),
        ("--accumulated --layers -1..2", "`-1` is not"),
        ("--accumulated --layers 0..=2", "`=2` is not"),
        ("--accumulated --tokens 0", "--tokens"),
        ("--accumulated --depth 5", "--depth"),
        ("--layers 0..1", "--accumulated"),
        ("--tokens 5", "--accumulated"),
    ] {
        assert_eq!(sandbox.dsc(&format!("check llama {flags}")).said(&[words]).status, Some(2), "{flags}");
    }
    assert_eq!(sandbox.list(""), ["llama"]);
}

#[test]
fn experts_that_are_one_number_wide_raise_no_alarm() {
    let sandbox = Sandbox::with(&[]);
    let sizes = "vocab_size=1001 hidden_size=32 num_hidden_layers=3 num_attention_heads=1 intermediate_size=96 \
                 kv_lora_rank=7 qk_nope_head_dim=16 qk_rope_head_dim=16 v_head_dim=5 n_routed_experts=2 \
                 num_experts_per_tok=2 moe_intermediate_size=1 n_shared_experts=1 first_k_dense_replace=1 n_group=1 \
                 topk_group=1";
    sandbox.write("model.toml", format!("[architecture]\nmodel_type='deepseek_v2'\n{}\n", sizes.replace(' ', "\n")));
    assert_eq!(sandbox.dsc("check model.toml --random-weights --exact --json").json()["passed"], true);
}
