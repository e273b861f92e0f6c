//! Planning for several ranks, which needs none of them.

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

    let small = fit("1x24GB+256GB");
    let (best, other) = (&small["recommended"], &small["layouts"][1]);
    assert_eq!(
        [&best["experts"], &other["experts"], &other["fits"]],
        [&json!("host"), &json!("device"), &json!(false)]
    );
    let sum =
        |it: &serde_json::Value| ["device_bytes", "host_bytes", "disk_bytes"].map(|key| it[key].as_f64().unwrap());
    assert_eq!(sum(best)[1], 256e9);
    assert!((sum(best).iter().sum::<f64>() - sum(other).iter().sum::<f64>()).abs() < 1e8, "{small}");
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

    let small = sandbox.dsc("plan qwen3-8b --prefill-chunk 1 --weights q4 --fit 1x1024MiB+1TiB").succeeded().stdout;
    assert!(small.contains("of 1.07 GB. Try compiling with a lower") && small.contains("has 1.10 TB"), "{small}");
}

#[test]
fn experts_that_are_split_on_the_host_are_copied_in_part_and_that_part_has_to_fit() {
    let sandbox = Sandbox::with(&[]);
    let fit = |flags: &str| {
        let line = format!("plan deepseek-v2-lite --prefill-chunk 1 --experts host --tp 2 --dp 1 --json --fit {flags}");
        sandbox.dsc(&line).json()["layouts"][0].take()
    };
    let (split, whole) = (fit("4x24GB+8GB --ep 1"), fit("4x24GB+8GB --ep 2"));
    assert_eq!([&split["fits"], &whole["fits"]], [false, true]);
    let down_projections = 26_u64 * 64 * 2048 * 1408 * 2;
    assert_eq!([&split["host_bytes"], &split["disk_bytes"]], [down_projections, 2 * down_projections]);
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
