//! Tests that checkpoints which other tools have quantised, rearranged or adapted are refused, with the cause named.

use safetensors::Dtype;
use serde_json::json;

use crate::sandbox::{SHORT, Sandbox, Tensor};

#[track_caller]
fn assert_refused(sandbox: &Sandbox, case: &str, words: &[&str]) {
    for command in [format!("plan {case}"), format!("compile {case}"), format!("run {case} {SHORT}")] {
        let done = sandbox.dsc(&command);
        assert!(!done.stderr.contains("configuration"), "{}", done.stderr);
        done.failed(words);
    }
}

#[test]
fn a_file_marks_them_with_or_without_weights() {
    let nvfp4 = json!({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}});
    for (file, text, scheme) in [
        ("hf_quant_config.json", nvfp4.to_string(), "NVFP4"),
        ("hf_quant_config.json", json!({"quantization": {"quant_algo": "FP8"}}).to_string(), "ModelOpt (FP8)"),
        ("hf_quant_config.json", "damaged".to_owned(), "ModelOpt"),
        ("quantize_config.json", "{}".to_owned(), "GPTQ"),
        ("adapter_config.json", json!({"peft_type": "LORA"}).to_string(), "PEFT adapter"),
    ] {
        let sandbox = Sandbox::with(&["llama"]);
        sandbox.write(&format!("llama/{file}"), text);
        assert_refused(&sandbox, "llama", &[file, scheme]);
        for absent in ["llama/model.safetensors", "llama/config.json"] {
            sandbox.remove(absent);
            assert_refused(&sandbox, "llama", &[file, scheme]);
        }
    }
}

#[test]
fn a_file_that_describes_what_dsc_reads_is_no_obstacle() {
    let sandbox = Sandbox::with(&["v3-fp8"]);
    for algorithm in [json!("FP8_BLOCK_SCALES"), json!(null)] {
        sandbox.write("v3-fp8/hf_quant_config.json", json!({"quantization": {"quant_algo": algorithm}}).to_string());
        sandbox.dsc("compile v3-fp8 --emit ir").succeeded();
    }
}

#[test]
fn a_key_marks_them() {
    let sandbox = Sandbox::with(&["v4"]);
    sandbox.edit_json("v4/config.json", |config| config["quantization_config"]["moe_quant_algo"] = "NVFP4".into());
    assert_refused(&sandbox, "v4", &["moe_quant_algo", "quantised with NVFP4"]);
}

#[test]
fn the_names_of_tensors_mark_them() {
    for (case, names, scheme) in [
        ("llama", &["up_proj.weight_scale", "up_proj.weight_scale_2"][..], "NVFP4"),
        ("llama", &["up_proj.weight_packed", "up_proj.weight_scale"], "compressed-tensors"),
        ("llama", &["up_proj.scales", "up_proj.qweight"], "AWQ or GPTQ"),
        ("llama", &["up_proj.scales", "up_proj.biases"], "MLX"),
        ("llama", &["up_proj.weight.absmax"], "bitsandbytes"),
        ("v2-lite", &["switch_mlp.up_proj.weight"], "MLX"),
        ("v3-fp8", &["experts.gate_up_proj", "experts.gate_up_proj_scale_inv"], "both stacked and quantised"),
    ] {
        let sandbox = Sandbox::with(&[case]);
        let byte = Tensor { dtype: Dtype::U8, shape: vec![1], data: vec![0] };
        let tensors = names.iter().map(|name| (format!("model.layers.1.mlp.{name}"), byte.clone()));
        sandbox.edit_tensors(case, |all| all.extend(tensors));
        assert_refused(&sandbox, case, &[scheme]);
    }
}

#[test]
fn an_index_marks_them_before_its_shards_are_there() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    sandbox.edit_json("v2-lite/model.safetensors.index.json", |index| {
        index["weight_map"] = json!({"lm_head.weight_scale_2": "absent.safetensors"});
    });
    assert_refused(&sandbox, "v2-lite", &["index.json", "NVFP4"]);
}

#[test]
fn a_headers_metadata_marks_them() {
    for (metadata, scheme) in [(json!({"format": "mlx"}), "MLX"), (json!({"quantization": "nvfp4"}), "NVFP4")] {
        let (sandbox, header) = (Sandbox::with(&["llama"]), json!({"__metadata__": metadata}).to_string());
        sandbox.write("llama/model.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
        assert_refused(&sandbox, "llama", &["model.safetensors", scheme]);
    }
}

#[test]
fn v4_under_the_names_of_transformers_is_refused() {
    let sandbox = Sandbox::with(&["v4"]);
    sandbox.edit_tensors("v4", |all| {
        let embedding = all.remove("embed.weight").unwrap();
        all.insert("model.embed_tokens.weight".to_owned(), embedding);
    });
    assert_refused(&sandbox, "v4", &["transformers' names", "original format"]);
}
