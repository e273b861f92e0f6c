//! Tests the element-wise functions, top-k and the sort by expert.

use dsc_abi::cpu::{Apply, Function, SortGroups, TopK};

use super::*;

fn buffer_of(words: impl ExactSizeIterator<Item = u32>) -> Buffer {
    let mut buffer = Buffer::new(4 * words.len(), 1);
    buffer.contents().copy_from_slice(&words.flat_map(u32::to_ne_bytes).collect::<Vec<_>>());
    buffer
}

/// Checks each result to within `ulps` units in the last place.
fn check_apply(isa: Isa, function: Function, reference: fn(f64) -> f64, inputs: &[f32], ulps: f64) {
    let len = inputs.len();
    let (mut input, mut output) = (buffer_of(inputs.iter().map(|x| x.to_bits())), Buffer::new(4 * len, 3));
    // SAFETY: both buffers hold `len` numbers.
    unsafe {
        let input = input.pointer();
        call(Primitive::Apply(function), isa, Apply { input, output: output.pointer(), len });
        call(Primitive::Apply(function), isa, Apply { input, output: input, len });
    }
    assert_eq!(words(&mut input), words(&mut output), "{function:?} on {isa} differs in place");
    for (&x, found) in inputs.iter().zip(words(&mut output).into_iter().map(f32::from_bits)) {
        let expected = reference(x.into());
        let rounded = expected as f32;
        let ulp = f64::from(rounded.abs().next_up() - rounded.abs());
        let exact_only = x.is_infinite() && !rounded.is_nan();
        let is_right = found == rounded || (!exact_only && is_close(found, expected, ulps * ulp));
        assert!(is_right, "{function:?}({x}) on {isa}: {found} is not {expected}");
    }
}

#[test]
fn functions_are_accurate() {
    for_each_isa(|isa, rng| {
        let mut inputs = vec![0.0, -0.0, 88.72, 88.73, -87.4, -103.9, -104.0, 1e-30, f32::MAX, f32::MIN];
        inputs.extend([f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
        inputs.extend((0..50_000).map(|i| rng.random_range(-1.0..1.0) * if i % 2 == 0 { 110.0 } else { 2.0 }));
        for len in (0..40).chain([inputs.len()]) {
            check_apply(isa, Function::Exp, f64::exp, &inputs[..len], 1.25);
        }
        // These are the platform's, whose accuracy varies a little.
        check_apply(isa, Function::Log, f64::ln, &inputs[..999], 3.0);
        check_apply(isa, Function::Sin, f64::sin, &inputs[..999], 3.0);
        check_apply(isa, Function::Cos, f64::cos, &inputs[..999], 3.0);
        check_apply(isa, Function::Tanh, f64::tanh, &inputs[..999], 3.0);
    });
}

#[test]
fn top_k_is_a_stable_sort_cut_short() {
    let few = [f32::NAN, f32::NEG_INFINITY, f32::INFINITY, 0.0, -0.0, 1.0];
    for_each_isa(|isa, rng| {
        for len in 1..100 {
            let k = rng.random_range(0..=len);
            let values: Vec<f32> =
                (0..len).map(|_| few.get(rng.random_range(0..12)).copied().unwrap_or_else(|| rng.random())).collect();
            let (mut input, mut output) = (buffer_of(values.iter().map(|x| x.to_bits())), Buffer::new(4 * k, 2));
            // SAFETY: the buffers have these sizes.
            unsafe { call(Primitive::TopK, isa, TopK { values: input.pointer(), len, k, output: output.pointer() }) };
            let rank = |&i: &u32| if values[i as usize].is_nan() { f32::NEG_INFINITY } else { values[i as usize] };
            let mut expected: Vec<u32> = (0..len as u32).collect();
            expected.sort_by(|a, b| rank(b).partial_cmp(&rank(a)).unwrap());
            assert_eq!(words(&mut output), expected[..k], "{values:?}");
        }
    });
}

#[test]
fn groups_sort_stably() {
    for_each_isa(|isa, rng| {
        for slots in 0..80 {
            let groups = rng.random_range(1..20);
            let choices: Vec<u32> = (0..slots).map(|_| rng.random_range(0..groups as u32 + 2)).collect();
            let (mut input, mut output) =
                (buffer_of(choices.iter().copied()), Buffer::new(4 * (groups + 1 + 2 * slots), 2));
            let arguments = SortGroups { choices: input.pointer(), slots, groups, output: output.pointer() };
            // SAFETY: the buffers have these sizes.
            unsafe { call(Primitive::SortGroups, isa, arguments) };
            let group = |&slot: &usize| (choices[slot] as usize).min(groups - 1);
            let mut order: Vec<usize> = (0..slots).collect();
            order.sort_by_key(group);
            let starts = (0..=groups).map(|start| order.partition_point(|slot| group(slot) < start));
            let pairs = (0..slots).flat_map(|i| [order[i], order.iter().position(|&slot| slot == i).unwrap()]);
            assert_eq!(words(&mut output), starts.chain(pairs).map(|word| word as u32).collect::<Vec<_>>());
        }
    });
}
