//! Each rule fires where it should and nowhere else, and the search finds what brute force finds.

use dsc_ir::{Format, Function, Map, Op, Reduction, TokenDim, Type, Value, View};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::choices::{GoalId, Selection};
use super::graph::{Head, Rule};
use super::*;
use crate::Limits;

fn target() -> Target {
    Target {
        workers: 4,
        launch_seconds: 2e-6,
        bytes_per_second: 50e9,
        multiply_adds_per_second: 200e9,
        product_costs: crate::ProductCosts {
            f32: 1.0,
            bf16: 1.0,
            int8: 1.0,
            attention_f32: 1.0,
            attention_narrow: 1.0,
            decoding: 0.0,
        },
        maps_per_second: 40e9,
        keeps_prologue: true,
        gpu: None,
        row_kernel_rows: 8,
        attention_parts: 8,
        invariant_attention_parts: 4,
        page_positions: 64,
        block_rows: 128,
        tile_columns: [32, 64],
        attention_bytes: 256 << 10,
        prefetch: 0,
        host: None,
    }
}

/// The first word of each operation that `rules` show to give the result of `body`.
fn forms(rules: &[Rule], body: &str) -> Vec<String> {
    forms_on(&target(), rules, body)
}

fn forms_on(target: &Target, rules: &[Rule], body: &str) -> Vec<String> {
    let block = format!("func test {{ {body} }}").parse().unwrap();
    let (graph, results) = Graph::of(&block, target);
    let graph = graph.saturate(rules).unwrap();
    let name = |head: &Head| match head {
        Head::Value(op) => op.to_string().split(' ').next().unwrap().to_owned(),
        other => panic!("{other:?} is no value"),
    };
    let mut names: Vec<String> = graph.egraph[results[0]].iter().map(|term| name(&term.head)).collect();
    names.sort();
    names
}

fn plain_attention(groups: usize) -> String {
    format!(
        "%0 = param 0 : f32 tokens[8, 16]  %1 = param 1 : f16 cache[{groups}, 16]  %2 = attend 1.0 16 %0, %1, %1  return %2"
    )
}

fn projected_attention(latent: usize) -> String {
    format!(
        "%0 = param 0 : f32 tokens[4, 12]  %1 = param 1 : f16 cache[1, {}]  %2 = param 2 : bf16 fixed[4, 8, {latent}]
         %3 = attend 1.0 8 %0, %1, %1, %2, %2  return %3",
        latent + 4
    )
}

/// The start of a function with a routed matmul in `%4`, and the same matmul with other top-k ids in `%5`.
const CHOSEN: &str = "%0 = param 0 : f32 tokens[2, 8]  %1 = param 1 : bf16 stack[5, 8, 8]
    %2 = param 2 : i32 tokens[2]  %3 = param 3 : i32 tokens[2]
    %4 = routed_matmul %0, %1, %2  %5 = routed_matmul %0, %1, %3";

#[test]
fn a_slice_skips_a_join_only_within_one_side() {
    let sliced = |range| {
        format!("%0 = param 0 : f32 tokens[4]  %1 = neg %0  %2 = concat 0 %0, %1  %3 = slice 0 {range} %2  return %3")
    };
    assert_eq!(forms(&[algebra::SLICE_JOINED], &sliced("4 4")), ["neg", "slice"]);
    assert_eq!(forms(&[algebra::SLICE_JOINED], &sliced("0 3")), ["slice", "slice"]);
    assert_eq!(forms(&[algebra::SLICE_JOINED], &sliced("3 2")), ["slice"]);
}

#[test]
fn only_projections_are_absorbed() {
    assert_eq!(forms(&[algebra::ABSORB], &projected_attention(32)), ["attend", "matmul"]);
    assert_eq!(forms(&[algebra::ABSORB], &plain_attention(1)), ["attend"]);
}

#[test]
fn lengths_are_told_apart_only_if_the_forms_cross() {
    assert_eq!(forms(&[algebra::BY_LENGTH], &projected_attention(32)), ["attend", "merge"]);
    assert_eq!(forms(&[algebra::BY_LENGTH], &projected_attention(8)), ["attend"]);
}

#[test]
fn positions_are_split_only_if_groups_are_fewer_than_workers() {
    assert_eq!(forms(&[algebra::SPLIT], &plain_attention(2)), ["attend", "reshape"]);
    assert_eq!(forms(&[algebra::SPLIT], &plain_attention(4)), ["attend"]);
}

#[test]
fn a_matmul_is_split_only_on_a_gpu_and_only_if_it_has_few_columns() {
    let gpu = crate::Gpu {
        l2_bytes: 1 << 20,
        l2_bytes_per_second: 100e9,
        worker_bytes_per_second: 25e9,
        scalar_multiply_adds_per_second: 40e9,
        latency_seconds: 1e-6,
        attention_workers: 1,
        attention_queries: 128,
        latents: None,
        pipelines_matmuls: true,
        splits_depth: true,
    };
    let found = |gpu, columns: usize| {
        let body = format!(
            "%0 = param 0 : f32 tokens[1024]  %1 = param 1 : f32 fixed[{columns}, 1024]  %2 = matmul %0, %1  return %2"
        );
        forms_on(&Target { gpu, ..target() }, &[algebra::SPLIT_DEPTH], &body).len()
    };
    assert_eq!([found(Some(gpu), 4), found(Some(gpu), 5), found(None, 4)], [2, 1, 1]);
}

#[test]
fn rows_that_are_sorted_already_are_not_sorted_again() {
    assert_eq!(forms(&[algebra::SORT_CHOICES], &format!("{CHOSEN} return %4")), ["collect", "routed_matmul"]);
    let sorted = CHOSEN.replace("tokens", "tokens*3");
    assert_eq!(forms(&[algebra::SORT_CHOICES], &format!("{sorted} return %4")), ["routed_matmul"]);
}

#[test]
fn a_map_stays_sorted_only_within_one_sort() {
    let rules = [algebra::SORT_CHOICES, algebra::MAP_SORTED];
    assert_eq!(forms(&rules, &format!("{CHOSEN} %6 = mul %4, %4 return %6")), ["collect", "mul"]);
    assert_eq!(forms(&rules, &format!("{CHOSEN} %6 = mul %4, %5 return %6")), ["mul"]);
    assert_eq!(forms(&rules, &format!("{CHOSEN} %6 = mul %4, %0 return %6")), ["mul"]);
}

#[test]
fn a_dispatch_undoes_only_its_own_collect() {
    let rules = [algebra::SORT_CHOICES, algebra::STAY_SORTED];
    let again = |choice| format!("{CHOSEN} %6 = sort 5 %{choice}  %7 = dispatch %4, %6  return %7");
    assert_eq!(forms(&rules, &again(2)), ["dispatch", "grouped_matmul"]);
    assert_eq!(forms(&rules, &again(3)), ["dispatch"]);
}

fn workload(rows: usize) -> Workload {
    Workload::new(rows, Limits { max_context: 1024, max_batch: 1, max_rows: rows, max_outputs: 1 })
}

fn kernel_count(body: &str, enabled: bool) -> Result<usize, Error> {
    let block = format!("func test {{ {body} }}").parse().unwrap();
    Ok(Fuser::new(&target(), Passes::fusing(enabled)).fuse(&block, &workload(1))?.kernels.len())
}

#[test]
fn an_epilogue_fuses_only_if_it_stays_within_a_tile() {
    let product = "%0 = param 0 : f32 tokens[64]  %1 = param 1 : bf16 fixed[512, 64]  %2 = neg %0  %3 = matmul %2, %1";
    let (local, across) =
        (format!("{product} %4 = abs %3 return %4"), format!("{product} %4 = reduce sum 0 %3 return %4"));
    assert_eq!(kernel_count(&local, true).unwrap(), 1);
    assert_eq!(kernel_count(&across, true).unwrap(), 2);
    assert_eq!(kernel_count(&local, false).unwrap(), 3);
}

#[test]
fn a_computed_matrix_is_refused() {
    let body =
        "%0 = param 0 : f32 tokens[4]  %1 = param 1 : f32 fixed[4, 4]  %2 = neg %1  %3 = matmul %0, %2  return %3";
    assert!(matches!(kernel_count(body, true), Err(Error::NoKernel(_))));
}

/// A few maps, norms and square matmuls, with values used more than once.
fn small_graph(random: &mut ChaCha8Rng) -> Function {
    let width = [64, 512, 4096][random.random_range(0..3)];
    let mut block = Function::new("random");
    let mut values = vec![block.param(Type::over(TokenDim::Tokens, Format::F32, &[width])).unwrap()];
    for _ in 0..random.random_range(3..=6) {
        let (latest, any): (Value, Value) = (values[values.len() - 1], values[random.random_range(0..values.len())]);
        let value = match random.random_range(0..5) {
            0 => block.push(Op::Map(Map::Exp), &[latest]),
            1 => block.push(Op::Map(Map::Add), &[latest, any]),
            2 => {
                let sum = block.push(Op::Reduce(Reduction::Sum, 0), &[latest]).unwrap();
                let sum = block.push(Op::View(View::Broadcast { axis: 0, len: width }), &[sum]).unwrap();
                block.push(Op::Map(Map::Div), &[any, sum])
            }
            _ => {
                let weights = block.param(Type::new(dsc_ir::Class::Fixed, Format::Bf16, &[width, width])).unwrap();
                block.push(Op::Matmul, &[any, weights])
            }
        };
        values.push(value.unwrap());
    }
    block.results = values[values.len() - random.random_range(1..=2)..].to_vec();
    block
}

/// The least cost over every way to decide the `open` goals and those that they lead to.
fn brute_force(model: &mut CostModel, selection: &mut Selection, decided: &mut [bool], open: &[GoalId]) -> f64 {
    let Some(at) = open.iter().position(|goal| !decided[goal.0]) else { return model.seconds(selection) };
    let (goal, mut least) = (open[at], f64::INFINITY);
    decided[goal.0] = true;
    for (number, choice) in model.choices[goal].choices.iter().enumerate() {
        selection[goal.0] = number;
        least = least.min(brute_force(model, selection, decided, &[&open[at + 1..], &choice.needs].concat()));
    }
    decided[goal.0] = false;
    least
}

#[test]
fn the_search_matches_brute_force_on_small_graphs() {
    let target = target();
    for seed in 0..200 {
        let block = small_graph(&mut ChaCha8Rng::seed_from_u64(seed));
        let choices = saturate(&block, &target, Passes::ALL).unwrap();
        for workload in [1, 16, 512].map(workload) {
            let mut model = CostModel::new(&choices, &target, &workload, true);
            let selection = search::cheapest(&mut model);
            let (found, goals) = (model.seconds(&selection), choices.goals.len());
            let least = brute_force(&mut model, &mut vec![0; goals], &mut vec![false; goals], &choices.roots);
            assert!(found <= least * (1.0 + 1e-6), "{found} for {} rows, not {least}, in\n{block}", workload.rows);
        }
    }
}
