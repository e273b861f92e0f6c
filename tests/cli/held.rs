//! Tests that a checkpoint's contents override dsc's assumptions, and that nothing in it is silently ignored.

use safetensors::Dtype;
use serde_json::json;

use crate::sandbox::{SHORT, Sandbox, Tensor, Tensors};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

#[track_caller]
fn assert_conforms(sandbox: &Sandbox, case: &str, model: &str) {
    sandbox.assert_conforms(case, 4, |reply| sandbox.dsc(&format!("run {model} --exact --prefill-chunk 16 {reply}")));
}

/// Joins each layer's experts as transformers 5 holds them.
fn stack_experts(tensors: &mut Tensors) {
    let stems: Vec<String> =
        tensors.keys().filter_map(|name| Some(name.strip_suffix("experts.0.gate_proj.weight")?.to_owned())).collect();
    for stem in stems {
        let count = tensors.keys().filter(|name| name.starts_with(&format!("{stem}experts."))).count() / 3;
        for (name, parts) in [("gate_up_proj", &["gate", "up"][..]), ("down_proj", &["down"])] {
            let names =
                (0..count).flat_map(|e| parts.iter().map(move |part| format!("experts.{e}.{part}_proj.weight")));
            let matrices: Vec<Tensor> = names.map(|name| tensors.remove(&format!("{stem}{name}")).unwrap()).collect();
            let Tensor { dtype, ref shape, .. } = matrices[0];
            let shape = vec![count, parts.len() * shape[0], shape[1]];
            let data = matrices.into_iter().flat_map(|matrix| matrix.data).collect();
            tensors.insert(format!("{stem}experts.{name}"), Tensor { dtype, shape, data });
        }
    }
}

#[test]
fn stacked_experts_give_the_same_logits_and_an_artifact_remembers_them() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    sandbox.copy("v2-lite", "stacked");
    sandbox.edit_tensors("stacked", stack_experts);
    sandbox.dsc("compile stacked --exact --prefill-chunk 16 --all-logits -o stacked.dsc").succeeded();
    assert_conforms(&sandbox, "v2-lite", "stacked.dsc");
    assert_eq!(sandbox.tokens("stacked --weights q4"), sandbox.tokens("v2-lite --weights q4"));
    sandbox.dsc(&format!("run stacked.dsc --checkpoint v2-lite {SHORT}")).failed(&["does not stack", "compile"]);
}

#[test]
fn granite_runs_under_the_names_of_transformers_5() {
    let sandbox = Sandbox::with(&["granite-moe"]);
    let renamed = |name: String| {
        let name = name.replace("input_linear.weight", "experts.gate_up_proj");
        name.replace("output_linear.weight", "experts.down_proj").replace("router.layer.", "router.")
    };
    sandbox.edit_tensors("granite-moe", |all| {
        *all = std::mem::take(all).into_iter().map(|(name, tensor)| (renamed(name), tensor)).collect();
    });
    assert_conforms(&sandbox, "granite-moe", "granite-moe");
}

#[test]
fn kimi_k2_is_v3() {
    let sandbox = Sandbox::with(&["v3-fp8"]);
    sandbox.edit_json("v3-fp8/config.json", |config| config["model_type"] = "kimi_k2".into());
    assert_conforms(&sandbox, "v3-fp8", "v3-fp8");
}

#[test]
fn attn_factor_multiplies_the_gain_of_yarn() {
    let sandbox = Sandbox::with(&["qwen3"]);
    sandbox.edit_json("qwen3/config.json", |config| {
        // Equal `mscale` keys make YaRN's own gain 1, so only `attn_factor` can bring back the case's logits.
        let scaling = &mut config["rope_scaling"];
        scaling["attn_factor"] = (1.0 + 0.1 * scaling["factor"].as_f64().unwrap().ln()).into();
        (scaling["mscale"], scaling["mscale_all_dim"]) = (1.into(), 1.into());
    });
    assert_conforms(&sandbox, "qwen3", "qwen3");
}

#[test]
fn a_distinct_head_is_used_although_the_configuration_ties_it() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.edit_json("llama/config.json", |config| config["tie_word_embeddings"] = json!(true));
    sandbox.dsc("plan llama").succeeded().said(&["warning: ", "`lm_head.weight` differs"]);
    assert_conforms(&sandbox, "llama", "llama");

    sandbox.write("bare/config.json", sandbox.read("llama/config.json"));
    sandbox.dsc("compile bare --prefill-chunk 1 -o tied.dsc").succeeded();
    sandbox.dsc(&format!("run tied.dsc --checkpoint llama {SHORT}")).failed(&["head that differs", "compile"]);
}

#[test]
fn a_tied_matrix_may_be_stored_twice_or_only_as_the_head() {
    let sandbox = Sandbox::with(&["qwen3"]);
    let ir = || sandbox.dsc("compile qwen3 --emit ir").succeeded();
    let once = ir();
    sandbox.edit_tensors("qwen3", |all| _ = all.insert(HEAD.to_owned(), all[EMBEDDING].clone()));
    assert_eq!((ir().stdout, ir().stderr), (once.stdout, String::new()));
    sandbox.edit_tensors("qwen3", |all| _ = all.remove(EMBEDDING));
    assert_conforms(&sandbox, "qwen3", "qwen3");
}

#[test]
fn a_large_head_is_compared_to_its_last_byte_and_again_when_it_changes() {
    const VOCABULARY: usize = 50_000;
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.edit_json("llama/config.json", |config| {
        (config["tie_word_embeddings"], config["vocab_size"]) = (json!(true), VOCABULARY.into());
    });
    let zeros = Tensor { dtype: Dtype::BF16, shape: vec![VOCABULARY, 96], data: vec![0; VOCABULARY * 96 * 2] };
    sandbox.edit_tensors("llama", |all| all.extend([EMBEDDING, HEAD].map(|name| (name.to_owned(), zeros.clone()))));
    // Nothing is remembered of a file until the file system's clock has ticked.
    std::thread::sleep(std::time::Duration::from_millis(30));
    for _ in 0..2 {
        assert_eq!(sandbox.dsc("compile llama --emit ir").succeeded().stderr, "");
        assert_eq!(sandbox.list("cache/digests").len(), 1);
    }
    sandbox.edit_tensors("llama", |all| *all.get_mut(HEAD).unwrap().data.last_mut().unwrap() = 0x3f);
    let untied = sandbox.dsc("compile llama --emit ir").succeeded().said(&["`lm_head.weight` differs"]);
    assert!(untied.stdout.contains(HEAD));
}

#[test]
fn a_built_in_takes_the_configuration_of_the_checkpoint_that_it_is_given() {
    let sandbox = Sandbox::with(&["llama"]);
    assert_conforms(&sandbox, "llama", "smollm2-135m --checkpoint llama");
    let plan = sandbox.dsc("plan smollm2-135m --checkpoint llama").succeeded();
    plan.said(&["note: using llama/config.json, which differs from smollm2-135m"]);
    sandbox.write("model.toml", "[model]\nsource = 'smollm2-135m'\n[architecture]\nrope_theta = 50\n");
    sandbox.dsc("plan --checkpoint llama").succeeded().said(&["overrides llama/config.json: `rope_theta` is 50.0"]);
}

#[test]
fn unread_tensors_are_reported_however_the_model_is_named() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc("compile llama --prefill-chunk 1 -o llama.dsc").succeeded();
    sandbox.edit_tensors("llama", |all| _ = all.insert("score.weight".to_owned(), all[HEAD].clone()));
    sandbox.write("model.toml", "[model]\nsource = 'llama'\n[architecture]\nrope_theta = 50\n");
    for model in ["llama", "model.toml", "smollm2-135m --checkpoint llama", "llama.dsc"] {
        let run = sandbox.dsc(&format!("run {model} --prefill-chunk 1 {SHORT}"));
        run.succeeded().said(&["warning: ", "no use for 1 of", "`score.weight`"]);
    }
}

#[test]
fn a_tensor_that_the_index_leaves_out_and_an_unknown_key_are_reported() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    sandbox.edit_json("v2-lite/config.json", |config| {
        (config["num_hidden_layers"], config["logits_scaling"]) = (2.into(), 6.into());
    });
    sandbox.edit_json("v2-lite/model.safetensors.index.json", |index| {
        index["weight_map"].as_object_mut().unwrap().retain(|name, _| !name.starts_with("model.layers.2."));
    });
    sandbox.dsc("compile v2-lite --emit ir").succeeded().said(&["such as `model.layers.2.", "have: `logits_scaling`"]);
}
