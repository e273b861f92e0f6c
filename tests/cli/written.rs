//! Tests `.ir` files as models and blocks, `--set`, and the examples in `docs/ir.md`.

use std::collections::BTreeMap;

use dsc_ir::Program;

use crate::sandbox::{SHORT, Sandbox};

const REFERENCE: &str = include_str!("../../docs/ir.md");
const SMALL: &str = "--max-context 320 --prefill-chunk 16";

fn fenced(nth: usize) -> &'static str {
    REFERENCE.split("```text\n").nth(1 + nth).unwrap().split("```").next().unwrap()
}

#[test]
fn each_case_conforms_from_the_ir_that_it_prints() {
    let cases =
        "granite-moe llama qwen2 qwen3 v2 v2-lite v3-fp8 v3-mtp v32 v4 v41-dspark v41-engram v41-text v41-vision";
    for case in cases.split(' ') {
        let sandbox = Sandbox::with(&[case]);
        let printed = sandbox.dsc(&format!("compile {case} --exact --emit ir")).succeeded().stdout;
        sandbox.write("model.ir", &printed);
        assert!(sandbox.dsc("compile model.ir --emit ir").succeeded().stdout == printed, "{case}");
        let limits = "--max-context 320 --prefill-chunk 8";
        let written = sandbox.tokens(&format!("model.ir --checkpoint {case} {limits}"));
        assert_eq!(written, sandbox.tokens(&format!("{case} --exact {limits}")), "{case}");
    }
}

#[test]
fn a_written_model_has_the_tokenizer_of_its_checkpoint_and_its_own_numerics() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("model.ir", sandbox.dsc("compile llama --weights q8 --emit ir").succeeded().stdout);
    let reply = |model: &str| {
        let flags = "--prompt Hello --max-tokens 6 --temperature 0 --ignore-eos --json";
        sandbox.dsc(&format!("run {model} {SMALL} {flags}")).json()["text"].take()
    };
    let expected = reply("llama --weights q8");
    assert_eq!(reply("model.ir --checkpoint llama"), expected);
    sandbox.dsc(&format!("compile model.ir --checkpoint llama {SMALL} -o model.dsc")).succeeded();
    assert_eq!(reply("model.dsc --checkpoint llama"), expected);
    for flag in ["--weights q4", "--exact", "--tp 2"] {
        sandbox.dsc(&format!("plan model.ir {flag}")).failed(&["cannot change model.ir"]);
    }
}

#[test]
fn each_example_of_the_reference_has_its_type_and_compiles_correctly() {
    let sandbox = Sandbox::with(&[]);
    let rows = REFERENCE.lines().skip_while(|line| !line.starts_with("| operation")).skip(2);
    let examples = rows.take_while(|line| line.starts_with('|')).enumerate().map(|(nth, row)| {
        let cells = Vec::from_iter(row.rsplit('`'));
        (format!("%r{nth} = {} : {}\n", cells[3], cells[1]), cells[1].contains("fixed"))
    });
    let examples = Vec::from_iter(examples);
    assert!(examples.len() > 25);
    let results = (0..examples.len()).filter(|&nth| !examples[nth].1).map(|nth| format!("%r{nth}"));
    let lines = String::from_iter(examples.iter().map(|it| &*it.0));
    sandbox
        .write("all.ir", format!("func all {{\n{}{lines}return {} }}", fenced(1), Vec::from_iter(results).join(", ")));
    sandbox.write("first.ir", fenced(0));
    for file in ["all.ir", "first.ir"] {
        assert_eq!(sandbox.dsc(&format!("check {file} {SMALL} --json")).json()["passed"], true);
    }
}

/// Each index is a large multiple of a random one, of either sign, so nearly all are far out of range.
#[test]
fn indices_that_are_out_of_range_give_what_the_interpreter_gives() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("hostile.ir", include_str!("../data/hostile.ir"));
    for flags in ["", "--no-fuse"] {
        assert_eq!(sandbox.dsc(&format!("check hostile.ir {SMALL} {flags} --json")).json()["passed"], true);
    }
}

#[test]
fn operations_that_do_nothing_reach_no_kernel() {
    let sandbox = Sandbox::with(&[]);
    let fused = |factor: &str| {
        let body = format!(
            "%x = param : f32 tokens[2, 8]  %s = scalar {factor}  %r = broadcast 0 8 %s  %f = broadcast 0 2 %r
             %a = mul %x, %f  %b = neg %a  %c = neg %b  %d = transpose 0 1 %c  %e = transpose 1 0 %d  %y = exp %e"
        );
        sandbox.write("idle.ir", format!("func idle {{ {body} return %y }}"));
        let text = sandbox.dsc("compile idle.ir --emit fused").succeeded().stdout;
        ["= mul", "= neg", "= transpose", "= exp"].map(|word| text.contains(word))
    };
    assert_eq!(fused("1"), [false, false, false, true]);
    assert_eq!(fused("2"), [true, false, false, true]);
}

#[test]
fn a_fault_in_a_file_is_shown_by_its_line_and_column() {
    let sandbox = Sandbox::with(&[]);
    let start = "size n = 8\nfunc f {\n  %x = param : f32 tokens[n]\n  %w = param : f32 fixed[4, 6]\n  ";
    const ENTRY: &str = "%k = broadcast 0 1 %x   %c = param : f32";
    let many = String::from_iter((0..600).map(|nth| format!("%v{nth} = neg %x\n")));
    for (rest, words) in [
        ("%y = matmul %x, %w", &["bad.ir:5:8", "f32 tokens[8]", "f32 fixed[4, 6]"][..]),
        ("%y = matmull %x, %w", &["bad.ir:5:8", "`matmul`"]),
        ("%y = neg %xx", &["bad.ir:5:13", "`xx`", "nearest is `x`"]),
        ("%x = neg %x", &["bad.ir:5:4", "defined twice"]),
        ("%y = neg %x : f32 tokens[9]", &["bad.ir:5:17", "f32 tokens[8]", "f32 tokens[9]"]),
        ("%y = broadcast 0 n*n*n*n*n*n*n %x", &["bad.ir:5:8", "the limit is 2097152"]),
        ("%i = top_k 2 %x %y = sort 8 %i", &["only the compiler"]),
        ("%y = broadcast 0 m %x", &["bad.ir:5:20", "no size `m`", "`n`"]),
        ("%b = broadcast 0 1000000 %w", &["bad.ir:5:8", "a computed constant", "16777216"]),
        ("%q = param : q4 fixed[3, 8, 32]", &["bad.ir:5:4", "cannot be"]),
        ("%c = param : f32 cache[1, 8]", &["bad.ir:5:4", "nothing writes to this cache"]),
        (&format!("{ENTRY} cache[1, 8] %d = write %c, %k %e = write %c, %k"), &["bad.ir:5:28", "written to and also"]),
        (&format!("{ENTRY} cache handover(3)[1, 8] %d = write %c, %k"), &["handover than it holds"]),
        (&many, &["bad.ir:515:", "the limit is 512"]),
    ] {
        sandbox.write("bad.ir", format!("{start}{rest}\n  return %x\n}}"));
        sandbox.dsc("plan bad.ir").failed(words);
    }
    sandbox.dsc("plan absent.ir").failed(&["absent.ir"]);
    sandbox.write("block.ir", fenced(0));
    sandbox.dsc(&format!("run block.ir {SHORT}")).failed(&["block.ir is a block"]);
}

#[test]
fn globals_and_drafters_that_the_runtime_would_read_otherwise_are_refused() {
    let sandbox = Sandbox::with(&["v41-dspark"]);
    let block =
        "func f { %x = param : f32 tokens[8] %w = param : f32 fixed[8] %y = add %x, %w return %y } call c = @f $x, $w";
    for (global, words) in [
        (r#"supplied "rank""#, ["bad.ir:2:1", "cannot be"]),
        (r#"supplied "x""#, ["bad.ir:2:1", "two globals are called `x`"]),
        (r#"weight "x""#, ["bad.ir:1:1", "two globals are called `x`"]),
    ] {
        sandbox.write("bad.ir", format!("$x = input \"x\" : f32 tokens[8]\n$w = {global} : f32 fixed[8]\n{block}"));
        sandbox.dsc("plan bad.ir").failed(&words);
    }
    let model = sandbox.dsc("compile v41-dspark --draft native --exact --emit ir").succeeded().stdout;
    for (old, new, words) in [
        ("dspark 5 338", "dspark 0 338", "its block has no token"),
        ("dspark 5 338", "dspark 6 338", "handover than it holds"),
        ("dspark 5 338", "dspark 5 9999", "9999 is no token"),
        ("\"confidence\"", "\"doubt\"", "it needs `confidence`"),
    ] {
        sandbox.write("bad.ir", model.replace(old, new));
        sandbox.dsc("plan bad.ir").failed(&["bad.ir:", words]);
    }
}

#[test]
fn the_longest_name_is_taken_and_parameters_are_named_for_what_they_hold() {
    let (sandbox, name) = (Sandbox::with(&[]), "g".repeat(60));
    sandbox.write("long.ir", fenced(0).replace("gated", &name));
    assert!(sandbox.dsc(&format!("plan long.ir {SMALL}")).succeeded().stdout.contains(&format!("{name}_w")));
    let source = sandbox.dsc(&format!("compile long.ir {SMALL} --target cuda:sm_90 --emit cuda")).succeeded().stdout;
    assert!(["x_0", "w_1", "out_y_2"].iter().all(|param| source.contains(&format!(" {param}"))), "{source}");
    sandbox.write("long.ir", fenced(0).replace("gated", &(name + "g")));
    sandbox.dsc("plan long.ir").failed(&["long.ir:2:6", "at most 60 characters"]);
}

#[test]
fn no_start_of_an_example_is_a_program() {
    let text = include_str!("../../examples/moe.ir").trim_end();
    assert!(Program::from_source(text, &BTreeMap::new()).is_ok());
    assert!((0..text.len()).all(|end| Program::from_source(&text[..end], &BTreeMap::new()).is_err()));
}

#[test]
fn set_overrides_a_size_or_a_key_and_names_the_nearest() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("block.ir", fenced(0));
    let ir = |model: &str| sandbox.dsc(&format!("compile {model} --emit ir"));
    assert!(ir("block.ir --set hidden=48").succeeded().stdout.contains("bf16 fixed[96, 48]"));
    ir("block.ir --set hiden=48").failed(&["`hiden`", "`hidden`"]);
    ir("block.ir --set hidden=wide").failed(&["`wide` is not a whole number"]);
    ir("block.ir --set hidden=0").failed(&["block.ir:3:"]);
    assert!(ir("qwen3-8b --set intermediate_size=320").succeeded().stdout.contains("fixed[320, 4096]"));
    ir("qwen3-8b --set hiden_size=64").failed(&["--set", "hidden_size"]);
    ir("qwen3-8b --set hidden_size=wide").failed(&["--set", "hidden_size"]);
    assert_eq!(ir("qwen3-8b --set hidden_size").status, Some(2));
}
