//! Tests checkpoints that could run, but would give other results than their user expects.

use crate::sandbox::{SHORT, Sandbox, Tensor};

fn file_with(sandbox: &Sandbox, case: &str, tensor: &str) -> String {
    let mut files = sandbox.list(case).into_iter().map(|name| format!("{case}/{name}"));
    let has_it = |file: &String| {
        safetensors::SafeTensors::deserialize(&sandbox.read(file)).is_ok_and(|all| all.tensor(tensor).is_ok())
    };
    files.find(has_it).unwrap()
}

#[test]
fn a_built_in_chat_format_needs_no_configuration_beside_the_weights() {
    let sandbox = Sandbox::with(&["v41-text"]);
    sandbox.dsc("compile v41-text --prefill-chunk 1 -o model.dsc").succeeded();
    let ids = || {
        sandbox.dsc("run model.dsc --checkpoint v41-text --prompt Hi --max-tokens 0 --json").json()["prompt_ids"].take()
    };
    let expected = ids();
    sandbox.remove("v41-text/config.json");
    assert_eq!(ids(), expected);
}

#[test]
fn a_route_to_no_expert_is_refused() {
    let (sandbox, table) = (Sandbox::with(&["v4"]), "layers.0.ffn.gate.tid2eid");
    let stale = |tensor: Tensor| Some(Tensor { data: vec![0xff; tensor.data.len()], ..tensor });
    sandbox.edit_tensor(&file_with(&sandbox, "v4", table), table, stale);
    sandbox.dsc(&format!("run v4 {SHORT}")).failed(&[table, "expert -1"]);
}

#[test]
fn groups_that_tie_are_not_all_kept() {
    let sandbox = Sandbox::with(&["v3-fp8"]);
    let config: serde_json::Value = serde_json::from_slice(&sandbox.read("v3-fp8/config.json")).unwrap();
    let count = |key: &str| config[key].as_u64().unwrap() as usize;
    let members = count("n_routed_experts") / count("n_group");
    for layer in count("first_k_dense_replace")..count("num_hidden_layers") {
        let [weight, bias] =
            ["weight", "e_score_correction_bias"].map(|end| format!("model.layers.{layer}.mlp.gate.{end}"));
        let zeros = |tensor: Tensor| Some(Tensor { data: vec![0; tensor.data.len()], ..tensor });
        sandbox.edit_tensor(&file_with(&sandbox, "v3-fp8", &weight), &weight, zeros);
        let alike = (0..count("n_routed_experts")).flat_map(|expert| (-((expert % members) as f32)).to_le_bytes());
        sandbox.edit_tensor(&file_with(&sandbox, "v3-fp8", &bias), &bias, |it| {
            Some(Tensor { data: alike.collect(), ..it })
        });
    }
    let logits = || {
        sandbox.dsc(&format!("run v3-fp8 --exact --prefill-chunk 1 {SHORT} --logits-out out")).succeeded();
        sandbox.read("out")
    };
    let limited = logits();
    sandbox.edit_json("v3-fp8/config.json", |config| config["topk_group"] = config["n_group"].clone());
    assert!(limited != logits());
}

#[test]
fn a_huge_prompt_is_refused_by_its_start_and_a_bad_end_token_by_name() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("huge", "so long ".repeat(1 << 20));
    sandbox.dsc("run llama --prompt-file huge").failed(&["the start of the prompt", "16384"]);
    sandbox.write("model.toml", "[model]\nsource = 'llama'\n[architecture]\neos_token_id = -1\n");
    sandbox.dsc(&format!("run {SHORT}")).failed(&["eos_token_id", "-1"]);
}
