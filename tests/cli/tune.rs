//! Tests `dsc tune`, its store, and `dsc bench --profile`. Which candidate wins depends on the clock, so that is not
//! tested.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, data};

const MODEL: &str = "llama --exact --max-context 128 --prefill-chunk 16 --threads 1";

#[test]
fn a_sweep_is_stored_and_resumed_and_compile_uses_it() {
    let sandbox = Sandbox::with(&["llama"]);
    let tokens = sandbox.tokens(MODEL);
    let tune = |flags: &str| sandbox.dsc(&format!("tune {MODEL} --depth 8 --budget 1000 --json {flags}"));
    let plan = sandbox.dsc(&format!("plan {MODEL}")).succeeded().stdout;
    let head = plan.split_whitespace().find(|word| word.starts_with("head_")).unwrap();
    let report = tune(&format!("--kernel {head} --sweep-out sweep.csv")).json();
    assert!(report["phases"][0]["tuned_tokens_per_s"].as_f64() > Some(0.0), "{report}");
    let csv = String::from_utf8(sandbox.read("sweep.csv")).unwrap();
    assert!(csv.lines().count() > 3 && report["candidates"] == csv.lines().count() - 1, "{csv}");
    assert!(!csv.contains("wrong"), "{csv}");
    sandbox.dsc(&format!("tune {MODEL} --kernel nothing")).failed(&["nothing"]);
    let idle = sandbox.dsc(&format!("tune {MODEL} --budget 0")).succeeded().stdout;
    assert!(idle.contains("0 candidates tried; a trial needs a --budget of over "), "{idle}");

    let key = csv
        .lines()
        .find(|line| line.starts_with("decode") && line.contains(",rows "))
        .unwrap()
        .split(',')
        .nth(1)
        .unwrap();
    sandbox.edit_json("cache/tuning.json", |store| {
        store.as_object_mut().unwrap().shift_remove("checksum").unwrap();
        let results = store["devices"].as_object_mut().unwrap().values_mut().next().unwrap();
        results["tried"][key] = json!(["rows 1 tile 26 prefetch 512 at depth 8 batch 1"]);
        results["winners"]["schedules"][key] =
            json!({"rows_per_block": 1, "units": 384, "units_per_tile": 13, "prefetch": 512, "threads": null});
    });
    let code = |flags: &str| sandbox.dsc(&format!("compile {MODEL} --emit kernel {flags}")).succeeded().stdout;
    assert_ne!(code(""), code("--tuning none"));
    assert_eq!(sandbox.tokens(MODEL), tokens);

    sandbox.write("portable.json", sandbox.read("cache/tuning.json"));
    let tuned = code("");
    sandbox.remove("cache/tuning.json");
    assert_eq!(code("--tuning portable.json"), tuned);
    tune(&format!("--kernel {head} --tuning portable.json --sweep-out sweep.csv")).succeeded();
    let all = String::from_utf8(sandbox.read("sweep.csv")).unwrap();
    let rest = all.strip_prefix(&csv).unwrap();
    // The stored schedule first meets the cost model's, and what has been tried is not tried again.
    let first = rest.lines().find(|line| line.contains(key)).unwrap();
    assert!(first.contains(",rows 1 tile 32 prefetch 2048,") && !rest.contains("tile 26 prefetch 512"), "{rest}");
}

#[test]
fn a_damaged_or_foreign_store_is_set_aside() {
    let sandbox = Sandbox::with(&["llama"]);
    let tokens = sandbox.tokens(MODEL);
    let stores = [("{\"format\": \"dsc-tu", "not JSON"), ("{\"my\": \"notes\"}", "does not hold tuning results")];
    for (number, (contents, cause)) in (1..).zip(stores) {
        sandbox.write("cache/tuning.json", contents);
        sandbox.dsc(&format!("plan {MODEL}")).succeeded().said(&["warning", cause]);
        assert_eq!(sandbox.read(&format!("cache/tuning.json.aside-{number}")), contents.as_bytes());
        assert_eq!(sandbox.tokens(MODEL), tokens);
    }
    sandbox.dsc(&format!("tune {MODEL} --tuning llama/model.safetensors")).failed(&["not a tuning store"]);
    assert_eq!(sandbox.tokens(MODEL), tokens);
}

#[test]
fn a_store_may_be_laid_out_anew_but_one_changed_number_is_found() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("cache/tuning.json", std::fs::read(data("kept/tuning-1.json")).unwrap());
    sandbox.dsc(&format!("tune {MODEL} --budget 0")).succeeded();
    sandbox.edit_json("cache/tuning.json", |store| store["devices"].sort_all_objects());
    assert_eq!(sandbox.dsc(&format!("plan {MODEL}")).succeeded().stderr, "");

    let store = String::from_utf8(sandbox.read("cache/tuning.json")).unwrap();
    let damaged = store.replacen("\"units_per_tile\":", "\"units_per_tile\":1", 1);
    sandbox.write("cache/tuning.json", &damaged);
    sandbox.dsc(&format!("plan {MODEL}")).succeeded().said(&["warning", "does not match its checksum"]);
    assert_eq!(sandbox.read("cache/tuning.json.aside-1"), damaged.as_bytes());
}

#[test]
fn a_profile_accounts_for_the_bytes_of_the_plan() {
    let sandbox = Sandbox::with(&["llama"]);
    let report = sandbox.dsc(&format!("bench {MODEL} --prompt-tokens 16 --gen-tokens 1 --profile --json")).json();
    let kernels = report["profile"]["decode"].as_array().unwrap();
    let sum = |key: &str| kernels.iter().map(|kernel: &Value| kernel[key].as_f64().unwrap()).sum::<f64>();
    let weights = sandbox.dsc(&format!("plan {MODEL} --json")).json()["decode_bytes_per_token"].as_f64().unwrap();
    // One position of keys and of values, in three layers.
    assert_eq!(sum("bytes"), weights + f64::from(3 * 2 * 32 * 4));
    assert!(sum("seconds") > 0.0 && sum("share_of_limit") > 0.0, "{report}");
}
