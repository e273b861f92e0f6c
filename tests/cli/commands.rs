//! Tests `models`, `plan`, `compile --emit`, `bench` and `check`, and the errors for wrong usage.

use crate::sandbox::Sandbox;

#[test]
fn models_lists_the_built_in_definitions() {
    let sandbox = Sandbox::with(&[]);
    let (text, json) = (sandbox.dsc("models").succeeded().stdout, sandbox.dsc("models --json").json());
    let names = [
        "deepseek-r1",
        "deepseek-r1-distill-llama-8b",
        "deepseek-r1-distill-qwen-1.5b",
        "deepseek-v2",
        "deepseek-v2-lite",
        "deepseek-v2-lite-chat",
        "deepseek-v3",
        "deepseek-v3.2",
        "deepseek-v4-flash",
        "deepseek-v4.1-flash",
        "granite-3.1-1b-a400m",
        "qwen3-8b",
        "smollm2-135m",
    ];
    for (index, name) in names.into_iter().enumerate() {
        assert!(text.lines().nth(index).unwrap().starts_with(name), "{text}");
        assert_eq!(json["models"][index]["name"], name);
    }
}

#[test]
fn plan_sizes_a_real_model_with_no_weights_and_no_network() {
    let plan = Sandbox::with(&[]).dsc("plan deepseek-v2-lite --json").json();
    let figure = |key: &str| plan[key].as_u64().unwrap();
    assert!(figure("weight_bytes").abs_diff(31_412_968_448) < 314_129_684, "{plan}");
    // 27 layers keep a latent of 512 and a rotated key of 64, in 16 bits, for each of 16384 positions.
    assert_eq!(figure("cache_bytes"), 27 * 576 * 2 * 16384);
    let parts = ["weight_bytes", "cache_bytes", "arena_bytes", "thread_bytes"];
    assert_eq!(figure("total_bytes"), parts.map(figure).iter().sum::<u64>());
    // A token uses 2.4 billion of the weights.
    assert!((4_500_000_000..5_400_000_000).contains(&figure("decode_bytes_per_token")), "{plan}");
    assert!(
        figure("kernels") < figure("decode_launches") && figure("decode_launches") <= figure("decode_kernel_calls")
    );
}

#[test]
fn plan_prints_a_table() {
    let text = Sandbox::with(&["llama"]).dsc("plan llama --exact --max-context 100").succeeded().stdout;
    for words in ["llama, 3 layers", "f32 activations, f32 cache", "1 sequence of 100 tokens", "It fits", "launches"] {
        assert!(text.contains(words), "{words} is not in:\n{text}");
    }
}

#[test]
fn a_flag_overrides_its_key() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("model.toml", "[model]\nsource = 'llama'\n[limits]\nmax_context = 128\nmax_batch = 2\n");
    let (stated, overridden) = (sandbox.dsc("plan --json").json(), sandbox.dsc("plan --json --max-context 256").json());
    assert_eq!((&overridden["max_context"], &overridden["max_batch"]), (&256.into(), &2.into()));
    assert_eq!(overridden["cache_bytes"], 2 * stated["cache_bytes"].as_u64().unwrap());
}

#[test]
fn plan_only_warns_of_weights_that_could_not_run() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    sandbox.write("deep.toml", "[model]\nsource = 'v2-lite'\n[architecture]\nnum_hidden_layers = 4\n");
    sandbox.dsc("plan deep.toml").succeeded().said(&["warning: ", "model.layers.3."]);
    sandbox.remove("v2-lite/model-00002-of-000002.safetensors");
    sandbox.dsc("plan v2-lite").succeeded().said(&["warning: ", "model-00002-of-000002.safetensors"]);
}

#[test]
fn emit_prints_each_stage_and_writes_nothing() {
    let sandbox = Sandbox::with(&["llama"]);
    let emit = |stage| sandbox.dsc(&format!("compile llama --emit {stage}")).succeeded().stdout;
    let mut stages = ["ir", "fused", "plan", "kernel", "clif"].map(emit).to_vec();
    assert!(stages[0].contains("model.norm.weight") && stages[4].contains("block0"));
    assert_eq!(sandbox.dsc("compile llama --emit fused --json").json()["text"], stages[1]);
    stages.push(emit("fused --no-fuse"));
    stages.sort();
    stages.dedup();
    assert_eq!(stages.len(), 6);
    assert_eq!(sandbox.list(""), ["llama"]);
}

#[test]
fn bench_raises_the_limits_that_are_not_stated() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let bench = "bench v2-lite --prompt-tokens 40 --gen-tokens 5 --depth 70 --batch 3 --repeat 2 --threads 2 --json";
    let figures = sandbox.dsc(bench).json();
    for key in ["prefill_tokens_per_s", "decode_tokens_per_s", "prefill_share_of_peak", "decode_share_of_bandwidth"] {
        assert!(figures[key].as_f64().unwrap() > 0.0, "{figures}");
    }
    assert!(figures["threads"] == 2 && figures["device"].is_string());
    sandbox.dsc(&format!("{bench} --max-batch 2")).failed(&["--max-batch 3", "limit is 2"]);
    sandbox.dsc(&format!("{bench} --max-context 100")).failed(&["--max-context 110", "limit is 100"]);
}

#[test]
fn bench_leaves_out_a_phase_of_no_tokens() {
    let done = Sandbox::with(&["llama"]).dsc("bench llama --random-weights --prompt-tokens 0 --gen-tokens 3");
    let text = done.succeeded().stdout;
    assert!(text.contains("read bandwidth") && !text.contains("prefill"), "{text}");
}

#[test]
fn check_reports_on_kernels() {
    let report = Sandbox::with(&["llama"]).dsc("check llama --max-context 256 --json").json();
    let kernels = report["kernels"].as_array().unwrap();
    assert!(!kernels.is_empty());
    assert!(
        kernels
            .iter()
            .all(|kernel| kernel["error"]["largest"].as_f64().unwrap()
                <= kernel["tolerance"]["largest"].as_f64().unwrap())
    );
}

#[test]
fn wrong_usage_has_status_2() {
    let sandbox = Sandbox::with(&["llama"]);
    for line in [
        "",
        "fly",
        "run llama",
        "run llama --prompt a --prompt-ids 1",
        "run llama --prompt-ids 1,x",
        "run llama --prompt a --raw --system b",
        "plan llama --max-context 0",
        "plan llama --threads 0",
        "plan llama --isa sse",
        "plan llama --exact --cache auto",
        "compile llama --emit ir -o a.dsc",
        "bench llama --prompt-tokens 0 --gen-tokens 0",
    ] {
        let done = sandbox.dsc(line);
        assert_eq!((done.status, done.stdout.as_str()), (Some(2), ""), "dsc {line}: {}", done.stderr);
    }
}
