//! Tests `dsc explain`: the facts in a report, what a browser makes of them, and what the command refuses.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::sandbox::{Done, LLAMA_ARCHITECTURE, Sandbox};

/// Flags that leave only two plans, which keeps the tests quick.
const SMALL: &str = "--prefill-chunk 16";
const BENCH: &str = "--profile --json --prompt-tokens 20 --gen-tokens 2 --repeat 1 --threads 1";

/// A name that, read as markup, would end the script that holds it, add an element, and fetch a file.
const HOSTILE: &str = "</script><img src=fetched.png>&amp;<!--<script>\"'";

/// A script that is put before the page's own. It follows each link to a plan, a view, a block and a form, and then
/// adds what it saw to the document.
const READER: &str = r#"<script>
const problems = [];
addEventListener("error", (event) => problems.push(event.message));
addEventListener("securitypolicyviolation", (event) => problems.push(`tried to fetch ${event.blockedURI}`));
addEventListener("load", async () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((element) => element.textContent);
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const inspect = () => {
    if (all("img").length) problems.push(`${location.hash}: a name became an element`);
    if (/NaN|undefined|Infinity/.test(all("main")[0].innerHTML)) problems.push(`${location.hash}: a figure is missing`);
    const boxes = all(".node rect").map((node) => node.getBoundingClientRect());
    if (boxes.some((a, at) => boxes.slice(0, at).some((b) => overlap(a, b)))) problems.push(`${location.hash}: overlap`);
  };
  const each = async (selector, look) => {
    const found = {};
    for (const [index, name] of texts(selector).entries()) {
      const link = all(selector)[index];
      if (link.hash !== location.hash) {
        await new Promise((done) => (addEventListener("hashchange", done, { once: true }), link.click()));
      }
      inspect();
      found[name] = await look();
    }
    return found;
  };
  const block = async () => {
    const ways = await each(".costs a", () => all(".after .kernel").length);
    await each(".costs tr:first-child a", () => all(".legend input").forEach((box) => box.click()));
    inspect();
    const [before, opened] = [texts(".before .node > text:first-of-type"), all(".after .kernel .node").length];
    all(".legend input").forEach((box) => box.click());
    return { ways, before, opened, rules: texts(".rules td code"), costs: texts(".costs td:first-child") };
  };
  const kernels = async () => ({
    names: texts(".kernels a"),
    headings: texts(".kernels th"),
    limits: texts(".roofline .limit"),
    dots: all(".roofline circle").length,
    device: texts(".device")[0],
    stages: await each(".stages a", () => texts("pre")[0]),
  });
  const views = {
    blocks: () => each(".plans a", () => each(".blocks a", block)),
    kernels: () => each(".plans a", kernels),
    memory: () => each(".plans a", () => all(".memory").map((chart) => chart.querySelectorAll(".buffer").length)),
    measured: () => each(".phases a", kernels),
    sweep: () => each(".across a", () => all(".sweep circle").length),
  };
  const seen = await each(".views a", () => views[texts(".views [aria-current]")[0]]());
  await new Promise((done) => {
    addEventListener("hashchange", done, { once: true });
    location.hash = "view=kernels&kernel=gone";
  });
  seen.stale = [texts(".absent code"), all(".source").length];
  const fetched = performance.getEntriesByType("resource").map((entry) => entry.name);
  const report = { ...seen, name: texts("h1")[0], title: document.title, fetched, problems };
  document.body.innerHTML = `<output>${encodeURIComponent(JSON.stringify(report))}</output>`;
});
</script>"#;

fn between<'t>(text: &'t str, start: &str, end: &str) -> &'t str {
    let (_, rest) = text.rsplit_once(start).unwrap_or_else(|| panic!("no {start}"));
    rest.split_once(end).unwrap().0
}

fn page(sandbox: &Sandbox) -> String {
    String::from_utf8(sandbox.read("report.html")).unwrap()
}

/// The data that the report on `model` is drawn from. Flags may follow the model's name.
fn facts(sandbox: &Sandbox, model: &str) -> Value {
    sandbox.dsc(&format!("explain {model}")).succeeded();
    embedded_facts(sandbox)
}

fn embedded_facts(sandbox: &Sandbox) -> Value {
    serde_json::from_str(between(&page(sandbox), r#"type="application/json">"#, "</script>")).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn work(kernel: &Value) -> Value {
    json!({"calls": kernel["calls"], "bytes": kernel["bytes"], "operations": kernel["operations"]})
}

/// Asserts that the views Kernels and Measured show the same work as `bench`, whose decode took two steps.
#[track_caller]
fn assert_views_agree(facts: &Value, bench: &Value) {
    let phase = &facts["measured"]["phases"][0];
    let planned = list(&facts["plans"][number(&phase["plan"]) as usize]["kernels"]);
    let timed = list(&bench["profile"]["decode"]);
    assert_eq!(Vec::from_iter(list(&phase["kernels"]).iter().map(work)), Vec::from_iter(timed.iter().map(work)));
    for key in ["bytes", "operations"] {
        let [once, twice] = [planned, timed].map(|all| all.iter().map(|kernel| number(&kernel[key])).sum::<f64>());
        assert!((2.0 * once / twice - 1.0).abs() < 1e-9, "{key}: {once} and {twice}");
        for kernel in planned {
            let alone = timed.iter().find(|it| it["kernel"] == kernel["name"]);
            assert!(alone.is_none_or(|it| number(&it[key]) == 2.0 * number(&kernel[key])), "{alone:?}");
        }
    }
}

/// Opens the report in Chromium, and returns what [`READER`] sees.
fn browse(sandbox: &Sandbox) -> Value {
    sandbox.write("read.html", page(sandbox).replacen("<head>", &format!("<head>{READER}"), 1));
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --disable-ipc-flooding-protection \
                 --virtual-time-budget=60000 --dump-dom";
    let is_root = fs::metadata(sandbox.path("read.html")).unwrap().uid() == 0;
    let mut chromium = Command::new("chromium");
    // Chromium's own sandbox refuses to start for root.
    chromium.args(flags.split_whitespace()).args(is_root.then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", sandbox.path("chromium").display())).arg(sandbox.path("read.html"));
    let child = chromium.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("this needs chromium on PATH");
    let document = Done::after(child).succeeded().stdout;

    let mut pieces = between(&document, "<output>", "</output>").split('%');
    let mut text = pieces.next().unwrap().as_bytes().to_vec();
    for (code, rest) in pieces.map(|piece| piece.split_at(2)) {
        text.push(u8::from_str_radix(code, 16).unwrap());
        text.extend(rest.bytes());
    }
    serde_json::from_slice(&text).expect("the reader went through the whole page")
}

#[test]
fn a_browser_draws_every_view_keeps_names_as_text_and_fetches_nothing() {
    let sandbox = Sandbox::with(&[]);
    let model = format!("./{HOSTILE}");
    sandbox.copy("v2-lite", &model);
    let dsc = |line: &str| Done::of(sandbox.command(&format!("{line} {SMALL}")).arg(&model));
    let mut bench = dsc(&format!("bench {BENCH}")).json();
    bench["device"] = json!(HOSTILE);
    sandbox.write("profile.json", bench.to_string());
    sandbox.write("sweep.csv", "kernel,tokens,tile,seconds\na,1,16,0.002\na,1,32,0.001\na,8,16,0.004\na,8,32,\n");
    dsc("explain --profile profile.json --sweep sweep.csv").succeeded();
    assert_views_agree(&embedded_facts(&sandbox), &bench);

    let seen = browse(&sandbox);
    assert_eq!((&seen["problems"], &seen["fetched"]), (&json!([]), &json!([])));
    assert_eq!((&seen["name"], &seen["title"]), (&json!(model), &json!(format!("{model} · dsc explain"))));
    assert_eq!((&seen["sweep"], &seen["stale"]), (&json!({"tokens": 3, "tile": 3}), &json!([["gone"], 0])));
    let has = |items: &Value, item: &str| list(items).contains(&json!(item));

    // In a chunk, the last layer has blocks of its own, which skip rows.
    for (plan, attention, moe) in [("1 row", "attention×3", "moe×2"), ("16 rowschunk", "attention×2", "moe×1")] {
        let attention = &seen["blocks"][plan][attention];
        assert!(list(&attention["before"]).len() > 60 && number(&attention["opened"]) > 60.0, "{attention}");
        assert!(has(&attention["before"], "attend") && has(&attention["before"], "self_attn.o_proj"), "{attention}");
        assert!(number(&attention["ways"]["taken: cheapest found"]) > 1.0, "{attention}");
        assert!(number(&attention["ways"]["close form"]) > 1.0 && has(&attention["costs"], "unfused"), "{attention}");
        assert!(has(&attention["rules"], "absorb-projections") && !has(&attention["rules"], "sort-choices"));
        assert!(has(&seen["blocks"][plan][moe]["rules"], "sort-choices"));

        let kernels = &seen["kernels"][plan];
        assert_eq!(kernels["limits"], json!(["nominal 60 GB/s", "nominal 800 Gop/s"]));
        assert!(number(&kernels["dots"]) > 5.0);
        for (stage, word) in [("fused IR", "param 0"), ("kernel IR", "out_"), ("Cranelift IR", "block0")] {
            assert!(kernels["stages"][stage].as_str().unwrap().contains(word), "{stage}");
        }
        let [whole, close_up] = [0, 1].map(|chart| number(&seen["memory"][plan][chart]));
        assert!(whole >= close_up && close_up > 10.0);
    }
    assert!(has(&seen["kernels"]["1 row"]["headings"], "measured share, decode"));
    assert!(has(&seen["kernels"]["16 rowschunk"]["headings"], "measured share, prefill"));

    let phases = seen["measured"].as_object().unwrap();
    assert_eq!(phases.len(), 2);
    for (shown, phase) in phases.values().zip(["decode", "prefill"]) {
        let timed: Value = list(&bench["profile"][phase]).iter().map(|kernel| kernel["kernel"].clone()).collect();
        assert_eq!(shown["names"], timed);
        assert!(shown["device"].as_str().unwrap().contains(HOSTILE));
        assert!(shown["limits"][0].as_str().unwrap().starts_with("measured "));
    }

    let refused = |flags: &str, words: &[&str]| dsc(&format!("explain --profile profile.json {flags}")).failed(words);
    refused("--target cuda", &["profile.json is a profile of another model", "measured on a CPU"]);
    refused("--weights q8", &["profile.json is a profile of another model, or of other flags"]);
}

#[test]
fn the_figures_are_those_of_the_plan_and_need_no_weights() {
    let sandbox = Sandbox::with(&[]);
    let facts = facts(&sandbox, &format!("deepseek-v2-lite {SMALL}"));
    let planned = sandbox.dsc(&format!("plan deepseek-v2-lite {SMALL} --json")).json();
    assert_eq!(facts["plans"][2]["memory"]["bytes"], planned["arena_bytes"]);
    assert_eq!(list(&facts["plans"]).len(), 3);
    for (plan, expected) in list(&facts["plans"]).iter().zip(list(&planned["plans"])) {
        assert_eq!((&plan["rows"], &plan["launches"]), (&expected["max_rows"], &expected["launches"]));
        let total = |of: &str, part: &dyn Fn(&Value) -> f64| list(&plan[of]).iter().map(part).sum::<f64>();
        let calls = total("blocks", &|block| number(&block["calls"]) * number(&block["ways"][0]["cost"]["kernels"]));
        assert_eq!(
            [calls, total("kernels", &|kernel| number(&kernel["calls"]))],
            [number(&expected["kernel_calls"]); 2]
        );
        let figures = |kernel: &Value| (kernel["name"].as_str().unwrap().to_owned(), work(kernel));
        assert_eq!(Value::Object(list(&plan["kernels"]).iter().map(figures).collect()), expected["kernels"]);
        for part in ["blocks", "kernels"] {
            let seconds = total(part, &|it| number(&it["seconds"]));
            assert!((seconds / number(&plan["seconds"]) - 1.0).abs() < 1e-9, "{part}");
        }
        // The rest is the cache.
        let read = total("kernels", &|kernel| number(&kernel["bytes"])) / number(&expected["weight_bytes_read"]);
        assert!((1.0..1.05).contains(&read), "{read}");

        for block in list(&plan["blocks"]) {
            let (taken, seconds) = (&block["ways"][0], |cost: &Value| number(&cost["seconds"]));
            assert!(list(&taken["kernels"]).iter().all(|kernel| kernel["isInPlan"] == true));
            assert!(seconds(&block["unfused"]) > seconds(&taken["cost"]));
            for close in list(&block["ways"]).iter().filter(|way| way["origin"] == "close form") {
                assert!((1.0..1.25).contains(&(seconds(&close["cost"]) / seconds(&taken["cost"]))));
            }
        }
    }
}

#[test]
fn each_cuda_kernel_has_its_source_without_nvrtc_and_the_page_is_always_the_same() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let model = format!("v2-lite --target cuda:sm_90 {SMALL}");
    let (facts, first) = (facts(&sandbox, &model), page(&sandbox));
    let at = |table: &str, index: &Value| facts[table][number(index) as usize].as_str().unwrap();
    for kernel in list(&facts["plans"]).iter().flat_map(|plan| list(&plan["kernels"])) {
        let stages: Vec<&Value> = list(&kernel["sources"]).iter().map(|source| &source[0]).collect();
        assert_eq!(stages, ["fused IR", "kernel IR", "CUDA C++", "CUDA entry point", "CUDA prelude"]);
        let [function, entry] = [2, 3].map(|stage| at("texts", &kernel["sources"][stage][1]));
        assert!(between(function, "DEVICE void ", "(").ends_with(kernel["name"].as_str().unwrap()), "{function}");
        assert_eq!(function.matches('{').count(), function.matches('}').count(), "{function}");
        assert!(entry.starts_with("extern \"C\" __global__"), "{entry}");
        assert!(entry.contains(between(function, "DEVICE void ", "(")), "{entry}");
    }
    let mut again = sandbox.command(&format!("explain {model}"));
    Done::of(again.env("DSC_NVRTC", sandbox.path("nothing"))).succeeded();
    assert!(page(&sandbox) == first);
}

#[test]
fn a_profile_that_is_malformed_or_of_another_model_is_refused() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("model.toml", LLAMA_ARCHITECTURE);
    sandbox.write("deeper.toml", LLAMA_ARCHITECTURE.replace("num_hidden_layers = 3", "num_hidden_layers = 4"));
    let flags = format!("{SMALL} --random-weights --max-batch 2 --max-context 64");
    let bench = sandbox.dsc(&format!("bench model.toml {flags} {BENCH} --batch 2")).json();
    let explain = |model: &str| sandbox.dsc(&format!("explain {model} {flags} --profile p.json"));

    explain("model.toml").failed(&["cannot read the profile p.json"]);
    for (text, cause) in [("", "EOF"), ("{\"device\": ", "line 1"), ("7", "dsc bench"), ("{}", "missing field")] {
        sandbox.write("p.json", text);
        explain("model.toml").failed(&["p.json is not a profile", cause]);
    }
    for (pointer, value, cause) in [
        ("/profile", json!(null), "no times of kernels"),
        ("/profile/decode/0/seconds", json!(-1), "-1 seconds"),
        ("/profile/decode/0/bytes", json!("many"), "invalid type"),
        ("/profile/decode/0", bench["profile"]["decode"][1].clone(), "listed twice"),
        ("/profile/decode/0/kernel", json!("other"), "`other`, which this model does not have"),
        ("/decode_tokens_per_s", json!(0), "no positive speed"),
        ("/read_bytes_per_s", json!(0), "must be positive"),
    ] {
        let mut edited = bench.clone();
        *edited.pointer_mut(pointer).unwrap() = value;
        sandbox.write("p.json", edited.to_string());
        explain("model.toml").failed(&["p.json", cause]);
    }
    sandbox.write("p.json", bench.to_string());
    // This model has the same kernels, and differs only in how often it calls them.
    explain("deeper.toml").failed(&["a profile of another model", "has 6 calls, and in this model 8"]);
    assert!(sandbox.list("").iter().all(|name| !name.ends_with(".html") && !name.ends_with(".partial")));

    let facts = facts(&sandbox, &format!("model.toml {flags} --profile p.json"));
    let decode = &facts["measured"]["phases"][0];
    assert_eq!((&decode["name"], &decode["plan"]), (&json!("decode"), &json!(1)));
}

/// A GPU times whole launches. This profile has the simulator's steps and work, with made-up times.
#[test]
fn the_views_agree_on_the_profile_of_a_gpu() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let model = "v2-lite --target cuda:sm_90 --prefill-chunk 1 --max-context 64";
    let line = format!("bench {model} --profile --json --prompt-tokens 0 --gen-tokens 2 --repeat 1");
    let mut bench = sandbox.simulate(&line, &[]).json();
    bench["decode_tokens_per_s"] = json!(100);
    bench["profile"]["decode"].as_array_mut().unwrap().iter_mut().for_each(|launch| launch["seconds"] = json!(1e-5));
    assert!(list(&bench["profile"]["decode"]).iter().any(|launch| list(&launch["kernels"]).len() > 1));
    sandbox.write("p.json", bench.to_string());
    assert_views_agree(&facts(&sandbox, &format!("{model} --profile p.json")), &bench);
}

#[test]
fn only_a_report_is_overwritten() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("model.toml", LLAMA_ARCHITECTURE);
    sandbox.write("site/index.html", "<!doctype html>\n<title>Mine, and longer than a report's heading</title>");
    let explain = |output: &str| sandbox.dsc(&format!("explain model.toml {SMALL} -o {output}"));
    for name in ["model.toml", "site/index.html"] {
        let before = sandbox.read(name);
        explain(name).failed(&[&format!("{name} exists and is not a report")]);
        assert_eq!(sandbox.read(name), before);
    }
    explain("site").failed(&["cannot write site", "not a regular file"]);
    explain("missing/report.html").failed(&["cannot write missing/report.html"]);

    assert!(explain("report.html").succeeded().stdout.starts_with("wrote report.html: "));
    let unfused = facts(&sandbox, &format!("model.toml {SMALL} --no-fuse"));
    assert_eq!(unfused["model"]["fused"], false);
    assert!(list(&unfused["plans"][0]["blocks"]).iter().all(|block| block["ways"][0]["cost"] == block["unfused"]));
}

#[test]
fn a_profile_counts_the_head_only_for_the_chunk_that_has_an_output() {
    let sandbox = Sandbox::with(&["llama"]);
    let head_bytes = |chunk: usize| {
        let bench = sandbox.dsc(&format!("bench llama {BENCH} --prefill-chunk {chunk}")).json();
        let is_head = |kernel: &&Value| kernel["kernel"].as_str().unwrap().starts_with("head");
        list(&bench["profile"]["prefill"]).iter().filter(is_head).map(|it| it["bytes"].as_f64().unwrap()).sum::<f64>()
    };
    assert!(head_bytes(20) > 0.0 && head_bytes(5) == head_bytes(20));
}
