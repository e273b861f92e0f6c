//! Tests planning for several ranks, which runs in one process.

use serde_json::json;

use crate::sandbox::{SHORT, Sandbox};

#[test]
fn v41_fits_eight_large_gpus_or_one_small_one_with_its_experts_on_the_host() {
    let sandbox = Sandbox::with(&[]);
    let fit =
        |flags: &str| sandbox.dsc(&format!("plan deepseek-v4.1-flash --prefill-chunk 1 --json --fit {flags}")).json();
    let reference = &fit("8x80GB+1TB --tp 4 --dp 2 --ep 8")["recommended"];
    assert!((299e9 / 8.0..45e9).contains(&reference["device_bytes"].as_f64().unwrap()), "{reference}");
    assert!((202e9..203e9).contains(&reference["host_bytes"].as_f64().unwrap()), "Engram's tables: {reference}");

    let small = fit("1x24GB+512GB");
    let (best, other) = (&small["recommended"], &small["layouts"][1]);
    assert_eq!(
        [&best["experts"], &other["experts"], &other["fits"]],
        [&json!("host"), &json!("device"), &json!(false)]
    );
    let fixed = |it: &serde_json::Value| {
        let [device, host, cache] =
            ["device_bytes", "host_bytes", "expert_cache_bytes"].map(|key| it[key].as_f64().unwrap());
        device + host - cache
    };
    assert!((fixed(best) - fixed(other)).abs() < 1e8, "{small}");
}

#[test]
fn a_model_fits_only_if_nothing_is_left_on_disk() {
    let sandbox = Sandbox::with(&[]);
    let fit = |line: &str| sandbox.dsc(&format!("plan {line} --json")).json();
    let flash = fit("deepseek-v4-flash --fit 1x24GB+256GB");
    assert!((0.9 * 24e9..24e9).contains(&flash["recommended"]["device_bytes"].as_f64().unwrap()), "{flash}");
    assert_eq!(flash["command"], "dsc run deepseek-v4-flash --experts host --prompt Hello");
    assert_eq!(fit("deepseek-r1 --prefill-chunk 1 --fit 1x24GB+1GB")["fits"], false);
    assert_eq!(fit("deepseek-v2-lite --fit cpu+32GB --weights q4")["fits"], true);

    let quantized = fit("deepseek-v2-lite --fit=cpu+24GB");
    assert_eq!(quantized["command"], "dsc run deepseek-v2-lite --target cpu --weights q8 --prompt Hello");
    let [small, smaller] =
        [16, 8].map(|memory| fit(&format!("deepseek-v2-lite --weights native --fit cpu+{memory}GB")));
    let speed = |it: &serde_json::Value| it["from_disk"]["predicted_decode_tokens_per_s"].as_f64().unwrap();
    assert!(small["recommended"].is_null() && speed(&smaller) < speed(&small), "{small}");
    assert_eq!(fit("deepseek-v2-lite --weights q4 --resident-experts 0.5 --fit cpu+64GB")["fits"], false);
    sandbox.dsc("plan deepseek-v2-lite --target cuda --fit cpu+8GB").failed(&["has none"]);
}

#[test]
fn layers_are_split_over_unequal_gpus_and_only_then_with_the_host() {
    let sandbox = Sandbox::with(&["v41-text"]);
    let split = |gpus: &str| {
        let found =
            sandbox.dsc(&format!("plan qwen3-8b --prefill-chunk 1 --max-context 64 --json --fit {gpus}+64GB")).json();
        let counts = found["recommended"]["split"].as_str().unwrap().split(',');
        counts.map(|count| count.parse().unwrap()).collect::<Vec<usize>>()
    };
    assert!(matches!(split("1x16GB,1x6GB")[..], [0, 26..=31, 5..=10]));
    assert!(matches!(split("1x12GB")[..], [11, 25]));

    let plan = |flags: &str| sandbox.dsc(&format!("plan v41-text --target cuda:sm_90 {flags}"));
    plan("--split 2,6").failed(&["share a KV cache", "[1, 3, 4, 8]"]);
    plan("--split 1,6").failed(&["adds up to 7 layers", "has 8"]);
    plan("--split 1,7 --tp 2").failed(&["only a single rank"]);
}

#[test]
fn the_search_may_leave_gpus_out_and_completes_a_layout_that_is_stated_in_part() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let best = |line: &str| sandbox.dsc(&format!("plan {line} --prefill-chunk 1 --json")).json()["recommended"].take();
    // Eight heads of keys do not go to three ranks.
    assert_eq!(best("qwen3-8b --fit 3x12GB")["layout"], json!({"tp": 2, "dp": 1, "ep": 1}));
    assert_eq!(best("v2-lite --fit 8x24GB --ep 2")["layout"]["ep"], 2);
    assert_eq!(best("v2-lite --fit 4x24GB --ep 4 --tp 2")["layout"], json!({"tp": 2, "dp": 2, "ep": 4}));
    sandbox.dsc("plan v2-lite --fit 4x24GB --ep 8").failed(&["--tp 8 --dp 1 --ep 8", "there are 4"]);
    sandbox.dsc("plan v2-lite --fit 4x24GB --ep 4 --tp 3").failed(&["--ep is 4", "make that product 4"]);

    let small = sandbox
        .dsc("plan qwen3-8b --prefill-chunk 1 --weights q4 --experts device --fit 1x1024MiB+1TiB")
        .succeeded()
        .stdout;
    assert!(small.contains("of 1.07 GB and 1.10 TB of memory. Try compiling with a lower"), "{small}");
}

#[test]
fn experts_that_are_split_on_the_host_are_copied_in_part_and_that_part_has_to_fit() {
    let sandbox = Sandbox::with(&[]);
    let fit = |flags: &str| {
        let line = format!(
            "plan deepseek-v2-lite --prefill-chunk 1 --weights native --experts host --tp 2 --dp 1 --json --fit {flags}"
        );
        sandbox.dsc(&line).json()["layouts"][0].take()
    };
    let (split, whole) = (fit("4x24GB+8GB --ep 1"), fit("4x24GB+8GB --ep 2"));
    assert_eq!([&split["runs"], &whole["runs"]], [false, true]);
    let down_projections = 26_u64 * 64 * 2048 * 1408 * 2;
    let arenas = split["host_bytes"].as_u64().unwrap() - down_projections;
    assert!((1..20_000_000).contains(&arenas) && split["disk_bytes"] == 2 * down_projections, "{split}");
}

#[test]
fn a_layout_that_forces_replication_says_what_it_costs() {
    let sandbox = Sandbox::with(&["llama"]);
    // Its two heads of keys do not go to three ranks, nor does its width of 208.
    let plan =
        sandbox.dsc("plan llama --tp 3").succeeded().said(&["--tp 3 does not divide", "each rank holds and reads all"]);
    assert!(plan.stdout.contains("replicated  model.layers.*.self_attn.q_proj.weight, 55.30 kB"), "{}", plan.stdout);
    let [one, two] = [1, 2].map(|tp| sandbox.dsc(&format!("plan llama --tp {tp} --json")).json());
    let bytes = |plan: &serde_json::Value, key: &str| plan[key].as_u64().unwrap();
    assert_eq!(2 * bytes(&two, "cache_bytes"), bytes(&one, "cache_bytes"));
    let (norms, rank) = (7 * 96 * 2, 4);
    assert_eq!(bytes(&two, "weight_bytes"), (bytes(&one, "weight_bytes") - norms) / 2 + norms + rank);
}

#[test]
fn layouts_that_cannot_be_are_refused() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc("plan llama --tp 2 --dp 2 --ep 2").failed(&["--ep is 2", "--ep 1 or --ep 4"]);
    sandbox.dsc("plan llama --ep 2").failed(&["make --tp times --dp 2, or use --ep 1"]);
    sandbox.dsc("plan llama --tp 100000 --dp 100000").failed(&["limit of 1024 ranks"]);
    sandbox.dsc("plan llama --tp 3 --fit 4x24GB").failed(&["there are 4", "--tp 2 --dp 2"]);
    sandbox.dsc("plan llama --target cpu --fit 1x24GB").failed(&["--target cuda"]);
    for machine in ["8", "0x80GB", "8x80", "8x-1GB", "8xNaNGB", "1x24GB+"] {
        assert_eq!(sandbox.dsc(&format!("plan llama --fit {machine}")).said(&["8x80GB"]).status, Some(2));
    }
    sandbox.dsc("tune llama --tp 2").failed(&["tuning works on a single rank"]);

    sandbox.write("model.toml", "[model]\nsource = 'llama'\n[parallel]\ntp = 2\n");
    sandbox.dsc("compile -o two.dsc").succeeded();
    sandbox.dsc(&format!("run two.dsc {SHORT}")).failed(&["2 CPU ranks", "mpirun -n 2"]);
    sandbox.dsc("plan two.dsc --fit 2x24GB").failed(&["a model for the CPU cannot be fitted"]);
    sandbox.dsc("plan two.dsc --tp 1").failed(&["--tp 1 conflicts", "--tp 2 --dp 1 --ep 1"]);
    assert_eq!(sandbox.tokens("--tp 1 --experts host"), sandbox.tokens("llama"));
}
