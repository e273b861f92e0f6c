//! Tests the templates for packed numbers and for selections, on cases that no model reaches.

use std::sync::Arc;

use dsc::{Chips, Target};
use dsc_abi::Limits;
use dsc_driver::compile::{CompileOptions, compile};
use dsc_ir::interp::{Segment, Step};
use dsc_ir::{
    BlockFloat, Code, Format, Map, Op, Pool, Program, ProgramBuilder, Reduction, Scale, Select, TokenDim, View,
    WeightRef,
};
use dsc_passes::Passes;
use dsc_runtime::Weights;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::ragged::{LIMITS, TOLERANCE, interpret, run};
use crate::simulator::isolated_on;
use crate::support::largest_difference;

const FORMATS: [(Code, Scale); 6] = [
    (Code::E4M3, Scale::E8M0),
    (Code::E4M3, Scale::E4M3),
    (Code::E4M3, Scale::F32),
    (Code::E2M1, Scale::E8M0),
    (Code::E2M1, Scale::E4M3),
    (Code::E2M1, Scale::F32),
];

/// How far the simulated chip's logits are from the interpreter's, for one sequence that comes in these chunks.
fn error(program: &Program, chunks: &[&[u32]], most_outputs: usize) -> f64 {
    let mut start = 0;
    let mut step = |tokens: &&[u32]| {
        let segment = Segment { sequence: 0, start, tokens: tokens.to_vec(), outputs: tokens.len().min(most_outputs) };
        start += tokens.len();
        Step { segments: vec![segment] }
    };
    let steps: Vec<Step> = chunks.iter().map(&mut step).collect();
    let max_rows = chunks.iter().map(|tokens| tokens.len()).max().unwrap();
    let limits = Limits { max_context: start.max(LIMITS.max_context), max_rows, max_outputs: most_outputs, ..LIMITS };
    let target = Target::Cuda(Chips::new(&[dsc_runtime::cuda::chip().unwrap()]).unwrap());
    let executable = compile(program, CompileOptions { target, limits, passes: Passes::ALL }).unwrap();
    let weights = Arc::new(Weights::random(&executable.weights, 0, Vec::new()).unwrap());
    let expected = interpret(program, &executable, &weights, &steps);
    largest_difference(&run(executable, weights, &steps), expected.into_iter())
}

/// Rows of `len` numbers that are hard to round: each code, each tie between two codes and its neighbours, at many
/// scales, and numbers that are not finite.
fn hard_rows(len: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut rows = Vec::new();
    for size in [0.0, 1e-42, 3e-38, 1e-7, 0.003, 1.0, 1.0, 1.0, 1.375, 0.7, 448.0, 1e4, 1e35] {
        for largest in [6.0, 448.0] {
            rows.extend((0..len).map(|i| {
                let tie = random.random_range(-31..32) as f32 * 2f32.powi(random.random_range(-11..5));
                let near = [tie.next_down(), tie, tie, tie.next_up()][random.random_range(0..4)];
                size * if i % 6 == 0 { largest } else { near.clamp(-largest, largest) }
            }));
        }
    }
    for (row, odd) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().enumerate() {
        rows[row * len + 7] = odd;
    }
    rows
}

fn rounding_is_exact() {
    const LEN: usize = 278;
    let rows = hard_rows(LEN);
    let (count, mut builder) = (rows.len() / LEN, ProgramBuilder::default());
    let [logits] = builder.call("round", |block| {
        let x = block.constant(rows).reshape(&[count, LEN]).gather(block.tokens());
        let round =
            |((code, scale), (columns, len))| x.slice(0, 0..len).quantize(BlockFloat::by_row(code, scale, columns));
        let sizes = [(32, 256), (6, LEN), (128, 277), (32, LEN), (16, 256), (96, LEN)];
        let all = FORMATS.into_iter().zip(sizes).map(round).reduce(|all, next| all.concat(0, next)).unwrap();
        // Logits must be finite.
        [block.map(Map::Where, &[all.zip(Map::AtLeast, all), all, block.scalar(0.1)]).restrict(TokenDim::Outputs)]
    });
    let tokens: Vec<u32> = (0..count as u32).collect();
    assert_eq!(error(&builder.finish(logits), &tokens.chunks(1).collect::<Vec<_>>(), 1), 0.0);
}

#[test]
fn rounding_is_exact_with_instructions_for_fp8() {
    isolated_on("1xsm_90", "primitives::rounding_is_exact_with_instructions_for_fp8", rounding_is_exact);
}

#[test]
fn rounding_is_exact_without_them() {
    isolated_on("1xsm_80", "primitives::rounding_is_exact_without_them", rounding_is_exact);
}

#[test]
fn packed_weights_of_any_layout_multiply_as_the_interpreter_says() {
    isolated_on("1xsm_90", "primitives::packed_weights_of_any_layout_multiply_as_the_interpreter_says", || {
        // A block, the stored matrix, whether it is transposed, and the format of the input.
        let layouts = [
            ([5, 16], [24, 80], false, Format::Bf16),
            ([1, 48], [7, 57], false, Format::F32),
            ([128, 32], [70, 48], true, Format::F32),
            ([3, 16], [34, 22], true, Format::F32),
            ([32, 48], [40, 72], false, Format::F32),
            ([1, 32], [9, 50], false, Format::Bf16),
        ];
        let mut builder = ProgramBuilder::default();
        let [logits] = builder.call("multiply", |block| {
            let x = block.weight("embedding", Format::F32, &[32, 80]).gather(block.tokens());
            let products = FORMATS.into_iter().zip(layouts).enumerate().map(|(number, ((code, scale), layout))| {
                let ([rows, columns], shape, is_transposed, input) = layout;
                let name =
                    WeightRef { name: format!("codes{number}"), scales: Some(format!("scales{number}")), slice: None };
                let stored = block.weight(name, Format::from(BlockFloat { code, scale, rows, columns }), &shape);
                let weights = if is_transposed { stored.view(View::Transpose(0, 1)) } else { stored };
                let y = x.slice(0, 0..weights.width()).map(Map::Round(input)).matmul(weights);
                y / y.map(Map::Abs).reduce(Reduction::Max, 0)
            });
            [products.reduce(|all, next| all.concat(0, next)).unwrap().restrict(TokenDim::Outputs)]
        });
        let tokens: Vec<u32> = (0..32).collect();
        let error = error(&builder.finish(logits), &[&tokens[..1], &tokens[1..7], &tokens[7..]], 25);
        assert!(error <= TOLERANCE, "off by {error}");
    });
}

/// Scores rise slowly among many ties, so that each search fills its room again and again.
#[test]
fn long_selections_break_ties_as_the_interpreter_does() {
    isolated_on("1xsm_90", "primitives::long_selections_break_ties_as_the_interpreter_does", || {
        const LEVELS: u32 = 400;
        let mut builder = ProgramBuilder::default();
        let [logits] = builder.call("select", |block| {
            let odd = [f32::NAN, f32::NEG_INFINITY, -0.0];
            let levels = odd.into_iter().chain((3..LEVELS).map(|level| (level as f32 - 100.0) * 1.001));
            let key = block.constant(levels).reshape(&[LEVELS as usize, 1, 1]).gather(block.tokens());
            let keys = block.cache(Format::F32, 1, 1).write(key);
            // With these two heads, an entry's score is its key.
            let signs = block.constant([1.0, -1.0]) + block.positions().map(Map::Round(Format::F32)) * 0.0;
            let select = |k, within, picks, pool: &[_]| {
                let operands = [&[signs.spread(1), signs, keys], pool].concat();
                block.apply(Op::Select(Select { k, within, picks }), &operands)
            };
            let pool = Pool { older: 90, size: 5 };
            let first = select(300, None, Some(pool), &[]);
            let second = select(3, Some(pool), None, &[first.slice(0, 300..390)]);
            [first.concat(0, second).map(Map::Round(Format::F32)).restrict(TokenDim::Outputs)]
        });
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let tokens: Vec<u32> = (0..2400).map(|position| random.random_range(0..40) + position / 50 * 7).collect();
        assert_eq!(error(&builder.finish(logits), &tokens.chunks(120).collect::<Vec<_>>(), 1), 0.0);
    });
}
