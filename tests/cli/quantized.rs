//! Tests `--weights q8` and `q4`, bundles, and `dsc perplexity`.

use std::collections::HashSet;
use std::fs;

use dsc::Isa;
use dsc_abi::Encoding;

use crate::sandbox::{SHORT, Sandbox, Tensor};

const PROSE: &str = "A compiler turns a model into kernels, and a runtime runs them one after another. ";

fn packed(sandbox: &Sandbox) -> Vec<String> {
    sandbox.list("cache/weights").into_iter().filter(|name| !name.ends_with(".lock")).collect()
}

#[test]
fn fewer_bits_are_smaller_and_further_from_exact() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("text", PROSE.repeat(4));
    let [exact, q8, q4] = ["native --exact", "q8", "q4"].map(|weights| {
        let score = sandbox.dsc(&format!("perplexity llama --file text --against-exact --json --weights {weights}"));
        let (score, plan) = (score.json(), sandbox.dsc(&format!("plan llama --json --weights {weights}")).json());
        assert!(score["tokens"].as_u64() > Some(100) && score["top1_agreement"].is_f64(), "{score}");
        assert!(plan["decode_bytes_per_token"].as_u64() < plan["weight_bytes"].as_u64(), "{plan}");
        [&score["mean_kl"], &plan["weight_bytes"], &score["exact_perplexity"]].map(|it| it.as_f64().unwrap())
    });
    // Four more bits leave a sixteenth of the error, and the divergence goes with its square.
    assert!(exact[0] == 0.0 && 0.0 < q8[0] && 20.0 * q8[0] < q4[0] && q4[0] < 1.0, "{q8:?} {q4:?}");
    assert!(q8[1] < 0.6 * exact[1] && q4[1] < 0.7 * q8[1], "{exact:?} {q8:?} {q4:?}");
    assert!(exact[2] == q8[2] && exact[2] == q4[2]);

    sandbox.write("text", "");
    sandbox.dsc("perplexity llama --file text").failed(&["predict"]);
}

#[test]
fn every_native_format_can_be_quantised() {
    for (case, weights) in [
        ("v2-lite", "q4"),
        ("granite-moe", "q4"),
        ("v3-fp8", "q8"),
        ("v4", "q8"),
        ("v41-engram", "q4"),
        ("qwen2", "q4"),
    ] {
        let line = format!("check {case} --weights {weights} --max-context 128 --prefill-chunk 20 --json");
        assert!(Sandbox::with(&[case]).dsc(&line).json()["kernels"].as_array().unwrap().len() > 10);
    }
}

#[test]
fn weights_are_packed_once_for_a_checkpoint_and_a_format() {
    let sandbox = Sandbox::with(&["llama"]);
    let tokens = sandbox.tokens("llama --weights q4");
    for flags in ["--exact", "--max-context 99 --threads 1", "--no-fuse", "--invariant"] {
        let done = sandbox.dsc(&format!("run llama --weights q4 {flags} {SHORT}")).succeeded();
        assert!(!done.stderr.contains("uantis"), "{}", done.stderr);
    }
    let [file] = &packed(&sandbox)[..] else { panic!("{:?}", packed(&sandbox)) };

    let file = format!("cache/weights/{file}");
    let whole = sandbox.read(&file);
    sandbox.write(&file, &whole[..whole.len() / 2]);
    assert_eq!(sandbox.dsc(&format!("run llama --weights q4 {SHORT}")).said(&["warning"]).json()["token_ids"], tokens);
    assert!(sandbox.read(&file) == whole);

    let negate = |tensor: Tensor| {
        Some(Tensor { data: tensor.data.chunks(2).flat_map(|it| [it[0], it[1] ^ 0x80]).collect(), ..tensor })
    };
    sandbox.edit_tensor("llama/model.safetensors", "lm_head.weight", negate);
    assert_ne!(sandbox.tokens("llama --weights q4"), tokens);
    assert_eq!(packed(&sandbox).len(), 2);
}

#[test]
fn each_packing_has_a_file_of_its_own_and_every_isa_runs_a_bundle_in_any() {
    let (sandbox, isas) = (Sandbox::with(&["llama"]), Isa::supported());
    let flags = "--weights q4 --activations auto --max-context 64 --prefill-chunk 4";
    let expected = sandbox.tokens(&format!("llama {flags} --isa portable"));
    for isa in isas.iter().filter(|isa| !isa.has_bf16()) {
        sandbox.dsc(&format!("compile llama {flags} --isa {isa} --bundle --force -o all.dsc")).succeeded();
        for other in &isas {
            assert_eq!(sandbox.tokens(&format!("all.dsc --isa {other}")), expected, "{isa} on {other}");
        }
    }
    let packings: HashSet<_> = isas.iter().map(|&isa| dsc_kernels::best_packing(Encoding::Q4, isa)).collect();
    assert_eq!(packed(&sandbox).len(), packings.len());
}

#[test]
fn a_bundle_outlives_its_checkpoint_and_the_cache() {
    for (case, weights) in [("llama", "q4"), ("v41-engram", "native"), ("granite-moe", "native"), ("granite-moe", "q8")]
    {
        let sandbox = Sandbox::with(&[case]);
        let reply =
            |model: &str| sandbox.dsc(&format!("run {model} --prompt hello --raw --max-tokens 5 --seed 1 --json"));
        let expected = reply(&format!("{case} --weights {weights}")).json();
        sandbox.dsc(&format!("compile {case} --weights {weights} --bundle -o all.dsc")).succeeded();
        [case, "cache"].into_iter().for_each(|dir| fs::remove_dir_all(sandbox.path(dir)).unwrap());
        let found = reply("all.dsc").json();
        assert!(["prompt_ids", "token_ids", "text"].iter().all(|key| found[key] == expected[key]), "{found}");

        let whole = sandbox.read("all.dsc");
        sandbox.dsc("compile all.dsc").failed(&["--bundle"]);
        sandbox.dsc("compile all.dsc --bundle").succeeded();
        assert!(sandbox.read("all.dsc") == whole);
        sandbox.write("all.dsc", &whole[..whole.len() - 100]);
        reply("all.dsc").failed(&["all.dsc"]);
    }
}

#[test]
fn a_weight_that_is_not_finite_is_named_and_nothing_is_left() {
    let (sandbox, name) = (Sandbox::with(&["llama"]), "model.layers.1.mlp.up_proj.weight");
    sandbox.edit_tensor("llama/model.safetensors", name, |mut tensor| {
        tensor.data[2 * (96 * 17 + 5)..][..2].copy_from_slice(&[0x80, 0x7f]);
        Some(tensor)
    });
    sandbox.dsc(&format!("run llama --weights q8 {SHORT}")).failed(&[name, "17", "5"]);
    let norm = |tensor: Tensor| Some(Tensor { data: vec![0xff; tensor.data.len()], ..tensor });
    sandbox.edit_tensor("llama/model.safetensors", "model.norm.weight", norm);
    sandbox.dsc(&format!("run llama --weights q8 {SHORT}")).failed(&["model.norm.weight"]);
    assert_eq!(packed(&sandbox), [""; 0]);
}

#[test]
fn a_write_that_fails_leaves_no_half_of_a_file() {
    let sandbox = Sandbox::with(&["llama"]);
    let dsc = sandbox.command("");
    let mut limited = std::process::Command::new("sh");
    limited.envs(dsc.get_envs().filter_map(|(key, value)| Some((key, value?)))).current_dir(sandbox.path(""));
    limited.args(["-c", "trap '' XFSZ; ulimit -f 100; exec \"$0\" run llama --weights q8 --prompt-ids 5"]);
    let output = limited.arg(dsc.get_program()).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && stderr.contains("error: cannot keep quantised"), "{stderr}");
    assert_eq!(packed(&sandbox), [""; 0]);
}
