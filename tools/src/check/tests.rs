//! Tests that the judge accepts what rounding in the last bit explains, and nothing else. Results come from the
//! interpreter, and are then spoilt.

use dsc_ir::interp::{Cached, Data, Segment, Step, evaluate};
use dsc_ir::{
    BlockFloat, Class, Code, Format, Function, Map, Op, Pool, Retention, Scale, Select, Sets, TokenDim, Type, Value,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::judge::{Verdict, judge};

const FP4: BlockFloat = BlockFloat::by_row(Code::E2M1, Scale::E8M0, 4);

fn step(start: usize, rows: usize) -> Step {
    Step { segments: vec![Segment { sequence: 0, start, tokens: vec![0; rows], outputs: 0 }] }
}

fn dense(numbers: &[f64]) -> Data<'static> {
    Data::Dense(numbers.into())
}

fn cache<'a>(entries: impl IntoIterator<Item = &'a [f64]>) -> Data<'static> {
    let cached = Cached::default();
    entries.into_iter().enumerate().for_each(|(position, entry)| cached.set(0, position, entry.into()));
    Data::Cache(cached)
}

fn random(count: usize) -> Vec<f64> {
    let mut random = ChaCha8Rng::seed_from_u64(count as u64);
    (0..count).map(|_| random.random_range(-1f32..1.0).into()).collect()
}

fn passes(kernel: &Function, arguments: &[Data], actual: &[f64], step: &Step) -> bool {
    match judge(kernel, arguments, &[dense(actual)], step) {
        Verdict::Compared([error, tolerance]) => !error.exceeds(tolerance),
        other => panic!("{other:?}"),
    }
}

/// A kernel with one result, which `body` makes.
fn kernel(body: impl FnOnce(&mut Function) -> Value) -> Function {
    let mut kernel = Function::new("kernel");
    kernel.results = vec![body(&mut kernel)];
    kernel
}

fn loaded(kernel: &mut Function, shape: &[usize]) -> Value {
    kernel.param(Type::over(TokenDim::Tokens, Format::F32, shape)).unwrap()
}

/// The magnitudes of a parameter, which a kernel does not load but computes.
fn computed(kernel: &mut Function, shape: &[usize]) -> Value {
    let x = loaded(kernel, shape);
    kernel.push(Op::Map(Map::Abs), &[x]).unwrap()
}

/// A selection kernel with one head of four numbers.
fn selection(options: Select, packs: bool) -> Function {
    kernel(|kernel| {
        let queries = computed(kernel, &[1, 4]);
        let queries = if packs { kernel.push(Op::Quantize(FP4.into()), &[queries]).unwrap() } else { queries };
        let keys = Type::new(Class::from(Retention::ALL), Format::F32, &[1, 4]);
        let mut operands = vec![queries, loaded(kernel, &[1]), kernel.param(keys).unwrap()];
        let pool = options.within.map(|pool| Type::over(TokenDim::Tokens, Format::I32, &[pool.older]));
        operands.extend(pool.map(|ty| kernel.param(ty).unwrap()));
        kernel.push(Op::Select(options), &operands).unwrap()
    })
}

/// Whether `list` is right for the row at `position`, whose entries have these scores. A pool lists block 1.
fn may_select(options: Select, scores: &[f64], position: usize, list: &[f64]) -> bool {
    let keys: Vec<[f64; 4]> = scores.iter().map(|&score| [score, 0.0, 0.0, 0.0]).collect();
    let arguments = [dense(&[1.0; 4]), dense(&[1.0]), cache(keys.iter().map(|key| &key[..])), dense(&[1.0])];
    passes(&selection(options, false), &arguments, list, &step(position, 1))
}

#[test]
fn a_selection_may_differ_by_a_near_tie_alone() {
    let (options, scores) = (Select { k: 3, within: None, picks: None }, [5.0, 3.000_001, 1.0, 3.0, 2.99, 9.0, 20.0]);
    let may = |position, list: [f64; 3]| may_select(options, &scores, position, &list);
    assert!(may(5, [0.0, 1.0, 5.0]) && may(5, [0.0, 3.0, 5.0]) && may(1, [0.0, 1.0, 0.0]));
    for (fault, position, list) in [
        ("a clear loser", 5, [0.0, 4.0, 5.0]),
        ("one entry too few is visible", 5, [0.0, 1.0, 3.0]),
        ("one entry too many is visible", 5, [0.0, 5.0, 6.0]),
        ("not ascending", 5, [1.0, 0.0, 5.0]),
        ("a repeat", 5, [0.0, 5.0, 5.0]),
        ("too short", 1, [0.0, 0.0, 0.0]),
        ("no padding", 1, [0.0, 1.0, 2.0]),
    ] {
        assert!(!may(position, list), "{fault}");
    }
}

#[test]
fn pools_and_picked_blocks_are_judged_too() {
    let (pool, scores) = (Some(Pool { older: 1, size: 2 }), [7.0, 1.0, 2.0, 7.000_001, 6.0, 3.0, 8.0]);
    let picks = |list: [f64; 2]| may_select(Select { k: 1, within: None, picks: pool }, &scores, 6, &list);
    assert!(picks([6.0, 1.0]) && picks([6.0, 0.0]));
    assert!(!picks([6.0, 2.0]) && !picks([6.0, 3.0]));

    let within = |list: [f64; 2]| may_select(Select { k: 2, within: pool, picks: None }, &scores, 6, &list);
    assert!(within([3.0, 6.0]));
    assert!(!within([2.0, 3.0]), "the newest block is missing");
    assert!(!within([0.0, 6.0]), "a block that is not listed");
}

#[test]
fn a_fused_packing_of_queries_may_fall_on_either_side_of_a_tie() {
    let kernel = selection(Select { k: 1, within: None, picks: None }, true);
    // The first entry wins if the second number of the query rounds to 3, and loses if that rounds to 2.
    let keys = cache([&[0.0, 1.0, 0.0, 0.0][..], &[0.4, 0.0, 0.0, 0.0]]);
    let may = |number, entry| {
        passes(&kernel, &[dense(&[6.0, number, 0.0, 0.0]), dense(&[1.0]), keys.clone()], &[entry], &step(1, 1))
    };
    assert!(may(2.499_999, 1.0) && may(2.499_999, 0.0) && may(2.500_001, 1.0));
    assert!(may(2.49, 1.0) && !may(2.49, 0.0));
}

#[test]
fn what_follows_a_top_k_may_follow_a_near_tie() {
    let routing = |keys: fn(&mut Function, &[usize]) -> Value| {
        kernel(|kernel| {
            let (keys, values) = (keys(kernel, &[4]), loaded(kernel, &[4]));
            let best = kernel.push(Op::TopK(2), &[keys]).unwrap();
            kernel.push(Op::Take, &[values, best]).unwrap()
        })
    };
    let keys = [[4.0, 3.000_001, 3.0, 1.0], [4.0, 4.000_001, 3.0, 1.0], [4.0, 3.0, 2.999, 1.0]];
    let arguments = [dense(keys.as_flattened()), dense(&[10.0, 20.0, 30.0, 40.0].repeat(3))];
    let may = |keys, taken: [f64; 6]| passes(&routing(keys), &arguments, &taken, &step(0, 3));
    assert!(may(loaded, [10.0, 20.0, 20.0, 10.0, 10.0, 20.0]));
    assert!(may(computed, [10.0, 30.0, 20.0, 10.0, 10.0, 20.0]), "one row turns and the other does not");
    assert!(may(computed, [10.0, 30.0, 10.0, 20.0, 10.0, 20.0]));
    assert!(!may(loaded, [10.0, 30.0, 20.0, 10.0, 10.0, 20.0]), "loaded keys leave no doubt");
    assert!(!may(computed, [10.0, 40.0, 20.0, 10.0, 10.0, 20.0]), "a near-tie excuses only its own two");
    assert!(!may(computed, [10.0, 20.0, 20.0, 10.0, 10.0, 30.0]), "it is not near");
}

#[test]
fn a_comparison_may_turn_only_where_it_is_close() {
    let kernel = kernel(|kernel| {
        let operands = [computed(kernel, &[3]), loaded(kernel, &[3])];
        kernel.push(Op::Map(Map::AtLeast), &operands).unwrap()
    });
    let may =
        |result: [f64; 3]| passes(&kernel, &[dense(&[1.000_001, 1.001, 1.0]), dense(&[1.0; 3])], &result, &step(0, 1));
    assert!(may([1.0, 1.0, 1.0]) && may([0.0, 1.0, 1.0]));
    assert!(!may([1.0, 0.0, 1.0]) && !may([1.0, 1.0, 0.0]));
}

#[test]
fn a_packed_result_is_judged_by_the_numbers_before_packing() {
    let formats = [(Code::E2M1, Scale::E8M0, 32), (Code::E2M1, Scale::E4M3, 16), (Code::E4M3, Scale::E8M0, 32)];
    for scaled in formats.map(|(code, scale, columns)| BlockFloat::by_row(code, scale, columns)) {
        let kernel = kernel(|kernel| {
            let x = loaded(kernel, &[512]);
            kernel.push(Op::Quantize(scaled.into()), &[x]).unwrap()
        });
        // Some blocks are at the very point where their scale changes.
        let mut x = random(200 * 512);
        x.iter_mut().step_by(128).for_each(|number| *number = if scaled.code == Code::E2M1 { 1.5 } else { 1.75 });
        let may = |actual: &[f64]| passes(&kernel, &[dense(&x)], actual, &step(0, 200));
        let off_by = |part: f64| scaled.round(&x.iter().map(|number| number * (1.0 + part)).collect::<Vec<_>>());
        let right = scaled.round(&x);

        for part in [3e-5, -3e-5] {
            assert!(off_by(part) != right && may(&off_by(part)), "{scaled:?}");
        }
        assert!(!may(&off_by(1e-3)), "{scaled:?}");
        let mut spoilt = right.clone();
        spoilt.swap(70, 71);
        assert!(spoilt != right && !may(&spoilt), "one pair of nibbles is in the wrong order: {scaled:?}");
        let mut spoilt = right.clone();
        spoilt[..scaled.columns].iter_mut().for_each(|number| *number *= 2.0);
        assert!(!may(&spoilt), "one block has another's scale: {scaled:?}");
    }
}

#[test]
fn a_rounding_loosens_only_the_results_that_it_leads_to() {
    let mut kernel = Function::new("kernel");
    let x = loaded(&mut kernel, &[64]);
    kernel.results = [Map::Round(Format::Bf16), Map::Neg].map(|map| kernel.push(Op::Map(map), &[x]).unwrap()).into();
    let (arguments, step) = ([dense(&random(64))], step(0, 1));
    for (result, is_allowed) in [(0, true), (1, false)] {
        let mut actual = evaluate(&kernel, &arguments, &step);
        let mut numbers = actual[result].numbers().into_owned();
        numbers[0] += 1e-3;
        actual[result] = dense(&numbers);
        let verdict = judge(&kernel, &arguments, &actual, &step).map(|[error, tolerance]| !error.exceeds(tolerance));
        assert_eq!(verdict, Verdict::Compared(is_allowed));
    }
}

#[test]
fn a_dropped_sink_shows_through_a_rounded_result() {
    let attention = |has_sink: bool| {
        kernel(|kernel| {
            let queries = loaded(kernel, &[2, 8]);
            let sink = kernel.param(Type::new(Class::Fixed, Format::F32, &[2])).unwrap();
            let window = kernel.param(Type::new(Retention::Last(128).into(), Format::F32, &[1, 8])).unwrap();
            let operands = if has_sink { vec![queries, sink, window] } else { vec![queries, window] };
            let mixed = kernel.push(Op::AttendSets(Sets::new(0.35, 8)), &operands).unwrap();
            kernel.push(Op::Map(Map::Round(Format::Bf16)), &[mixed]).unwrap()
        })
    };
    let (arguments, step) = ([dense(&random(16)), dense(&[-2.0; 2]), cache(random(16).chunks(8))], step(1, 1));
    for has_sink in [true, false] {
        let actual = evaluate(&attention(has_sink), &arguments, &step).remove(0);
        assert_eq!(passes(&attention(true), &arguments, &actual.numbers(), &step), has_sink);
    }
}

#[test]
fn a_sum_that_cancels_is_judged_by_its_terms() {
    let kernel = kernel(|kernel| {
        let (x, weight) = (loaded(kernel, &[2]), kernel.param(Type::new(Class::Fixed, Format::F32, &[1, 2])).unwrap());
        let sum = kernel.push(Op::Matmul, &[x, weight]).unwrap();
        kernel.push(Op::Map(Map::Neg), &[sum]).unwrap()
    });
    let (small, last_bit) = (2f64.powi(-16), f64::from(f32::EPSILON));
    let arguments = [dense(&[1.0, 1.0 + small, 1.0, 2.0]), dense(&[1.0, -1.0])];
    let may = |results: [f64; 2]| passes(&kernel, &arguments, &results, &step(0, 2));
    assert!(may([small + last_bit, 1.0]) && may([small - last_bit, 1.0]));
    assert!(!may([small + 16.0 * last_bit, 1.0]), "summing does not explain so much");
    assert!(!may([0.0, 1.0]) && !may([-small, 1.0]));
    assert!(!may([small, 1.0002]), "a sum that does not cancel is held to the usual tolerance");
}
