//! Tests what `docs/workbench.md` describes: running parts of a model alone, grids and exports. Which choice wins
//! depends on the clock, so that is not tested.

use serde_json::{Value, json};

use crate::sandbox::{Done, Sandbox};

const PAGE: &str = include_str!("../../docs/workbench.md");
const EXAMPLE: &str = include_str!("../../examples/norm_matmul.ir");
const GRID: &str = include_str!("../../examples/grid.toml");
const NARROW: &str = "--set hidden=64 --prefill-chunk 16 --threads 1";

fn text(sandbox: &Sandbox, name: &str) -> String {
    String::from_utf8(sandbox.read(name)).unwrap()
}

#[test]
fn the_five_commands_of_the_manual_lead_to_one_kernel() {
    assert!(PAGE.contains(EXAMPLE) && include_str!("../../docs/tuning.md").contains(GRID));
    let sandbox = Sandbox::with(&[]);
    sandbox.write("examples/norm_matmul.ir", EXAMPLE);
    sandbox.write("examples/grid.toml", GRID);
    let lines = PAGE.split("```sh\n").nth(1).unwrap().split("```").next().unwrap().lines();
    let run = |line: &str| sandbox.dsc(line.split('#').next().unwrap().strip_prefix("dsc ").unwrap()).succeeded();
    let done: [Done; 5] = Vec::from_iter(lines.map(run)).try_into().unwrap();
    assert!(done[2].stdout.contains("24 points in sweep.csv"), "{}", done[2].stdout);
    let files = ["sweep.csv", "report.html", "kernel/project.cu"].map(|name| text(&sandbox, name));
    for output in done[..2].iter().map(|it| it.stdout.clone() + &it.stderr).chain(files) {
        assert!(output.contains("project_norm_up"), "{output}");
    }
    assert_eq!(sandbox.list("kernel"), ["launch.json", "project.cu", "project.ir", "run.py", "tensors.safetensors"]);
}

#[test]
fn the_other_examples_are_checked_and_timed_beside_a_roofline() {
    let sandbox = Sandbox::with(&[]);
    for example in [include_str!("../../examples/moe.ir"), include_str!("../../examples/hc_norm.ir")] {
        sandbox.write("block.ir", example);
        assert_eq!(sandbox.dsc(&format!("check block.ir {NARROW} --json")).json()["passed"], true);
        let timed = sandbox.dsc(&format!("bench block.ir {NARROW} --json")).json()["kernels"].take();
        let has_roofline = |kernel: &Value| kernel["least_seconds"].as_f64() > Some(0.0);
        assert!(has_roofline(&timed[0]) && timed.as_array().unwrap().iter().all(has_roofline), "{timed}");
    }
}

#[test]
fn a_kernel_alone_has_the_name_and_the_figures_that_it_has_in_the_plan() {
    let (sandbox, model) = (Sandbox::with(&["llama"]), "llama --max-context 128 --prefill-chunk 16 --threads 1");
    let plan = sandbox.dsc(&format!("plan {model} --json")).json()["plans"][0].take();
    let bench = |part: &str| sandbox.dsc(&format!("bench {model} {part} --tokens 1 --depth {} --json", plan["depth"]));
    let block = bench("--block attention").json()["kernels"].take();
    assert!(block.as_array().unwrap().len() > 2, "{block}");
    for timed in block.as_array().unwrap() {
        let planned = &plan["kernels"][timed["kernel"].as_str().unwrap()];
        for key in ["calls", "bytes", "operations"] {
            // The model has three layers.
            assert_eq!(timed[key].as_f64().map(|one| 3.0 * one), planned[key].as_f64(), "{key} of {timed}");
        }
        assert!(timed["seconds"].as_f64() > Some(0.0), "{timed}");
    }
    let name = block[0]["kernel"].as_str().unwrap();
    let alone = bench(&format!("--kernel {name}")).json()["kernels"].take();
    assert_eq!((&alone[0]["bytes"], &alone[1]), (&block[0]["bytes"], &Value::Null));
    bench(&format!("--kernel {name}x")).failed(&["has no kernel", &format!("`{name}`")]);
    bench("--block atention").failed(&["has no block `atention`", "`attention`"]);
    sandbox.dsc(&format!("bench {model} --block attention --tokens 17")).failed(&["17 tokens", "limit of 16"]);
    assert_eq!(sandbox.dsc(&format!("bench {model} --tokens 4")).status, Some(2));
}

#[test]
fn a_kernel_is_named_after_its_weights_in_any_encoding() {
    let sandbox = Sandbox::with(&[]);
    for weights in ["native", "q8", "q4"] {
        let plan = sandbox.dsc(&format!("plan granite-3.1-1b-a400m --weights {weights}")).succeeded().stdout;
        assert!(plan.contains("attention_o_proj ") && plan.contains("_routed_input_linear "), "{plan}");
    }
}

#[test]
fn experts_that_the_host_shares_with_a_gpu_count_once() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let [alone, shared] = ["device", "host"].map(|experts| {
        let plan = sandbox.dsc(&format!("plan v2-lite --target cuda:sm_90 --experts {experts} --json")).json();
        plan["plans"][0]["kernels"].as_object().unwrap().values().map(|it| it["bytes"].as_f64().unwrap()).sum::<f64>()
    });
    assert!((shared / alone - 1.0).abs() < 1e-9, "{shared} and {alone}");
}

#[test]
fn a_grid_goes_on_where_it_stopped() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("block.ir", EXAMPLE);
    sandbox.write("grid.toml", "[choices]\ntile = [16, 32, 64]");
    let tune = || sandbox.dsc(&format!("tune block.ir {NARROW} --set out=256 --grid grid.toml --tuning none --json"));
    assert_eq!(tune().json()["points"], 3);
    let first = text(&sandbox, "grid.csv");
    let lines = Vec::from_iter(first.lines());
    let column = |csv: &str, name: &str| {
        let at = lines[0].split(',').position(|heading| heading == name).unwrap();
        Value::from_iter(csv.lines().skip(1).map(|line| line.split(',').nth(at).unwrap()))
    };
    assert_eq!(column(&first, "tile"), json!(["16", "32", "64"]));

    let interrupted = lines[..3].join("\n");
    sandbox.write("grid.csv", &interrupted);
    tune().succeeded();
    let second = text(&sandbox, "grid.csv");
    assert!(second.starts_with(&interrupted), "{second}");
    assert_eq!(column(&second, "schedule"), column(&first, "schedule"));

    // The rows of one program say nothing of another.
    sandbox.write("block.ir", EXAMPLE.replace("1e-6", "1e-5"));
    tune().succeeded();
    assert_eq!(column(&text(&sandbox, "grid.csv"), "tile"), json!(["16", "32", "64", "16", "32", "64"]));

    sandbox.write("grid.csv", "my,notes\n");
    tune().failed(&["grid.csv exists and is not a sweep"]);
    sandbox.dsc("explain block.ir --sweep grid.csv").failed(&["grid.csv is not a sweep"]);
    assert_eq!(text(&sandbox, "grid.csv"), "my,notes\n");
}

#[test]
fn a_bad_grid_is_refused_before_anything_is_timed() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("block.ir", EXAMPLE);
    let hundred = format!("{:?}", Vec::from_iter(1..=100));
    for (grid, words) in [
        ("[choices]\ntiles = [1]", &["grid.toml:2:1", "`tile`"][..]),
        ("[choices]\ntile = [8, 0]", &["grid.toml:2:12", "nonzero"]),
        ("[shapes]\ntokens = []", &["grid.toml:2:10", "1 to 999 values"]),
        ("[shapes]\ntokens = [2, 2]", &["grid.toml:2:10", "listed twice"]),
        ("[choices]\nisa = ['mmx']", &["grid.toml:2:", "mmx"]),
        ("block = 'a'\nkernel = 'b'", &["grid.toml:2:10", "found both"]),
        ("kernel = 'project_nrom'", &["grid.toml:1:10", "no kernel `project_nrom`", "`project_norm`"]),
        ("[set]\nhiden = [32]", &["grid.toml:2:1", "`hiden`", "`hidden`"]),
        ("[shapes]\ntokens = [1, 9999]", &["9999 tokens"]),
        ("[choices]\nstages = [1]\nprefetch = [1]", &["only one may be listed"]),
        (&format!("[choices]\ntile = {hundred}\nrows = {hundred}\nform = {hundred}"), &["1000000 points", "100000"]),
    ] {
        sandbox.write("grid.toml", grid);
        sandbox.dsc("tune block.ir --grid grid.toml").failed(words);
        assert!(!sandbox.path("grid.csv").exists(), "{grid}");
    }
}

#[test]
fn an_export_is_a_model_again_and_an_edited_one_is_kept() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let export = |flags: &str| sandbox.dsc(&format!("export v2-lite --prefill-chunk 16 -o out {flags}"));
    assert_eq!(export("").status, Some(2));
    assert_eq!(export("--block moe --json").json()["files"], json!(["moe.ir", "moe.fused", "moe.kernel", "moe.clif"]));
    assert_eq!(sandbox.dsc("check out/moe.ir --prefill-chunk 16 --json").json()["passed"], true);
    export("--block moe").succeeded();
    sandbox.dsc("export out/moe.ir -o out --force").failed(&["moe.ir", "its source"]);

    sandbox.write("out/moe.ir", "; mine");
    export("--block moe").failed(&["moe.ir", "--force"]);
    assert_eq!(text(&sandbox, "out/moe.ir"), "; mine");
    export("--block moe --force").succeeded();
    assert!(text(&sandbox, "out/moe.ir").contains("func moe"));
}
