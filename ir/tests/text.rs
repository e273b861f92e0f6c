//! Operations mean what they say, and invalid IR is refused with its cause.

use dsc_ir::interp::{Data, Segment, Step, evaluate};
use dsc_ir::{Function, Program};

/// The result of `body` for one sequence of `rows` tokens, whose last is an output.
fn run(body: &str, rows: usize, arguments: &[&[f64]]) -> Vec<f64> {
    let function: Function = format!("func test {{ {body} }}").parse().unwrap();
    assert_eq!(function.to_string().parse::<Function>().unwrap(), function);
    let step = Step { segments: vec![Segment { sequence: 0, start: 0, tokens: vec![0; rows], outputs: 1 }] };
    let mut given = arguments.iter();
    let argument = |&param| match function[param].ty.class {
        dsc_ir::Class::Cache(_) => Data::Cache(Default::default()),
        _ => Data::Dense((*given.next().unwrap()).into()),
    };
    let arguments: Vec<Data> = function.params().iter().map(argument).collect();
    evaluate(&function, &arguments, &step)[0].numbers().into_owned()
}

#[test]
fn views_and_reductions_follow_their_axes() {
    let (x, numbers) = ("%0 = param 0 : f32 tokens[2, 3]", [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let apply = |op: &str| run(&format!("{x} %1 = {op} return %1"), 1, &[&numbers]);
    assert_eq!(apply("transpose 0 1 %0"), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    assert_eq!(apply("slice 1 1 2 %0"), [2.0, 3.0, 5.0, 6.0]);
    assert_eq!(apply("broadcast 1 2 %0"), [1.0, 2.0, 3.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 4.0, 5.0, 6.0]);
    assert_eq!(apply("concat 1 %0, %0"), apply("broadcast 1 2 %0"));
    assert_eq!(apply("reduce sum 0 %0"), [5.0, 7.0, 9.0]);
    assert_eq!(apply("reduce min 1 %0"), [1.0, 4.0]);
}

#[test]
fn top_k_gives_ties_to_the_lower_index_and_puts_nan_last() {
    let body = "%0 = param 0 : f32 tokens[5]  %1 = top_k 4 %0  return %1";
    assert_eq!(run(body, 1, &[&[f64::NAN, 2.0, 7.0, 2.0, -1.0]]), [2.0, 1.0, 3.0, 4.0]);
}

#[test]
fn sorted_rows_are_stable_and_come_back_in_order() {
    let sorted = "%0 = param 0 : f32 tokens[2]  %1 = param 1 : i32 tokens[2]  %2 = sort 3 %1  %3 = dispatch %0, %2";
    let arguments: [&[f64]; 2] = [&[10.0, 11.0, 20.0, 21.0], &[2.0, 0.0, 0.0, 1.0]];
    assert_eq!(run(&format!("{sorted} return %3"), 2, &arguments), [11.0, 20.0, 21.0, 10.0]);
    assert_eq!(run(&format!("{sorted} %4 = collect %3, %2 return %4"), 2, &arguments), arguments[0]);
}

#[test]
fn attention_is_causal_and_a_split_reports_its_denominators() {
    let cached = "%0 = param 0 : f32 tokens[1, 1]  %1 = param 1 : f32 cache[1, 1]  %2 = write %1, %0";
    let values: [&[f64]; 1] = [&[3.0, 5.0, 10.0]];
    assert_eq!(run(&format!("{cached} %3 = attend 0.0 1 %0, %2, %2 return %3"), 3, &values), [3.0, 4.0, 6.0]);
    let split = format!("{cached} %3 = restrict outputs %0  %4 = attend 0.0 1 split 3 2 %3, %2, %2 return %4");
    assert_eq!(run(&split, 3, &values), [4.0, 2f32.ln().into(), 10.0, 0.0, 0.0, f32::MIN.into()]);
}

#[test]
fn invalid_functions_are_refused() {
    let start = "func test {\n %0 = param 0 : f32 tokens[1, 4]\n %1 = param 1 : f16 cache[1, 4]\n";
    for (rest, cause) in [
        ("%2 = frobnicate %0", "line 4, column 6: there is no operation `frobnicate`"),
        ("%2 = neg %7", "line 4, column 11: there is no earlier value `7`"),
        ("%1 = neg %0", "line 4, column 2: `1` is defined twice"),
        ("%2 = neg %0 : f16 tokens[1, 4]", "the result is f32 tokens[1, 4], not f16 tokens[1, 4]"),
        ("%2 = slice 1 2 3 %0", "out of range"),
        ("%2 = reshape [3] %0", "the number of elements must stay"),
        ("%2 = restrict outputs %0  %3 = add %0, %2", "the rows must agree"),
        ("%2 = add %0, %1", "needs plain tensors"),
        ("%2 = xor %0, %0", "needs integers"),
        ("%2 = recall tokens %1", "needs a ring"),
        ("%2 = restrict reach(3) %0  %3 = restrict reach(4) %2", "has a row for each of these tokens"),
        ("%2 = restrict reach(3) %0  %3 = write %1, %2", "every token writes"),
        ("%2 = param 2 : e2m1_e8m0_1x32 fixed[4, 7]", "fills whole bytes"),
        ("%2 = param 2 : e4m3_e8m0_1x32 fixed[4, 8]  %3 = neg %2", "needs real numbers"),
        ("%2 = reduce sum 1 %0  %3 = select 2 within 0 4 %0, %2, %1", "a full pool must hold k entries"),
        ("%2 = param 5 : f32 fixed[]  return %2 }", "%2 should be parameter 2"),
        (
            "%2 = write %1, %0  %3 = attend 1.0 4 %0, %1, %1  return %3 }",
            "line 3, column 3: this cache version is written to",
        ),
    ] {
        let error = format!("{start}{rest}").parse::<Function>().unwrap_err().to_string();
        assert!(error.contains(cause), "{rest}: {error}");
    }
}

const PROGRAM: &str = r#"$0 = weight "a \"table\"" : bf16 fixed[9, 4]
$1 = constant [1.0, -inf] : f32 fixed[2]
func look_up {
  %0 = param 0 : bf16 fixed[9, 4]
  %1 = token outputs
  %2 = gather %0, %1
  %3 = round f32 %2
  return %3, %2
}
call 0 = @0 $0
output 0.0"#;

#[test]
fn invalid_programs_are_refused() {
    let program: Program = PROGRAM.parse().unwrap();
    assert_eq!(program.to_string().parse::<Program>().unwrap(), program);
    for (from, to, cause) in [
        ("@0 $0", "@1 $0", "there is no function `1`"),
        ("@0 $0", "@0 $1", "takes a bf16 fixed[9, 4], and operand 1 is a f32 fixed[2]"),
        ("@0 $0", "@0 $0, $0", "`look_up` takes 1 operands"),
        ("output 0.0", "output 0.1", "not a vector of f32"),
        ("f32 fixed[2]", "f32 fixed[3]", "line 2, column 1: such a global cannot be a f32 fixed[3]"),
    ] {
        let error = PROGRAM.replace(from, to).parse::<Program>().unwrap_err().to_string();
        assert!(error.contains(cause), "{to}: {error}");
    }
}

#[test]
fn cut_text_is_an_error_unless_it_leaves_a_bare_block() {
    for text in (0..PROGRAM.len()).map(|end| &PROGRAM[..end]) {
        let expected = text.trim_end().ends_with("@0 $0").then_some(true);
        assert_eq!(text.parse::<Program>().ok().map(|program| program.is_block()), expected, "{text}");
    }
}

#[test]
fn a_ring_recalls_its_window_and_a_run_keeps_its_last_row() {
    let values: [&[f64]; 1] = [&[3.0, 5.0, 10.0, 1.0]];
    let cached =
        |kind| format!("%0 = param 0 : f32 tokens[1, 1]  %1 = param 1 : f32 cache {kind}[1, 1]  %2 = write %1, %0");
    let recalled = run(&format!("{} %3 = recall tokens %2 return %3", cached("last(2)")), 4, &values);
    assert_eq!(recalled, [0.0, 3.0, 3.0, 5.0, 5.0, 10.0, 10.0, 1.0]);
    let mean = |kind| run(&format!("{} %3 = attend_sets 0.0 1 %0, %2 return %3", cached(kind)), 4, &values);
    assert_eq!(mean("last(2)"), [3.0, 4.0, 7.5, 5.5]);
    assert_eq!(mean("every(2)"), [0.0, 5.0, 5.0, 3.0]);
}

#[test]
fn a_selection_ascends_and_a_pool_always_has_its_newest_block() {
    let body = |select| {
        format!(
            "%0 = param 0 : f32 tokens[1, 1]  %1 = param 1 : f32 cache[1, 1]  %2 = write %1, %0
             %3 = param 2 : f32 outputs[1, 1]  %4 = reshape [1] %3  %5 = select 2 picks 1 2 %3, %4, %2  {select}"
        )
    };
    let arguments: [&[f64]; 2] = [&[4.0, 4.0, 1.0, 9.0, 4.0, 0.0, 2.0], &[1.0]];
    assert_eq!(run(&body("return %5"), 7, &arguments), [0.0, 3.0, 1.0]);
    let within = body("%6 = slice 0 2 1 %5  %7 = select 2 within 1 2 %3, %4, %2, %6  return %7");
    assert_eq!(run(&within, 7, &arguments), [3.0, 6.0]);
}

#[test]
fn a_loop_repeats_its_body_and_does_not_nest() {
    let looped = |body: &str| {
        format!(
            "%0 = param 0 : f32 tokens[1]  %1 = repeat 3 func step {{ %0 = param 0 : f32 fixed[1] {body} }} %0  return %1"
        )
    };
    assert_eq!(run(&looped("%1 = mul %0, %0  return %1"), 1, &[&[2.0]]), [256.0]);
    let nested = format!("func test {{ {} }}", looped("%1 = repeat 2 func inner {"));
    assert!(nested.parse::<Function>().unwrap_err().to_string().contains("loops do not nest"));
}
