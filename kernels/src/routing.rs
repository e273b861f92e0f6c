//! The primitives of a mixture of experts' routing: top-k, and the counting sort that groups choices by expert.

use std::slice;

use dsc_abi::cpu::{SortGroups, TopK};

/// A number that may lie at any address.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned<T>(T);

pub(crate) unsafe extern "C" fn top_k(arguments: *const u8) {
    // SAFETY: the caller passes a `TopK` that describes its memory.
    let (values, best) = unsafe {
        let TopK { values, len, k, output } = arguments.cast::<TopK>().read_unaligned();
        (
            slice::from_raw_parts(values.cast::<Unaligned<f32>>(), len),
            slice::from_raw_parts_mut(output.cast::<Unaligned<u32>>(), k),
        )
    };
    let Some(last) = best.len().checked_sub(1) else { return };
    // `max` turns NaN into its other operand.
    let value = |index: u32| f32::max(values[index as usize].0, f32::NEG_INFINITY);
    for index in 0..values.len() {
        let candidate = value(index as u32);
        if index > last && candidate <= value(best[last].0) {
            continue;
        }
        let kept = index.min(last);
        let place = best[..kept].partition_point(|other| value(other.0) >= candidate);
        best.copy_within(place..kept, place + 1);
        best[place].0 = index as u32;
    }
}

pub(crate) unsafe extern "C" fn sort_groups(arguments: *const u8) {
    // SAFETY: the caller passes a `SortGroups` that describes its memory.
    let (choices, output, groups) = unsafe {
        let SortGroups { choices, slots, groups, output } = arguments.cast::<SortGroups>().read_unaligned();
        let output = slice::from_raw_parts_mut(output.cast::<Unaligned<u32>>(), groups + 1 + 2 * slots);
        (slice::from_raw_parts(choices.cast::<Unaligned<u32>>(), slots), output, groups)
    };
    let (starts, pairs) = output.split_at_mut(groups + 1);
    let group = |choice: &Unaligned<u32>| (choice.0 as usize).min(groups.saturating_sub(1));

    // Each start begins as its group's end, and moves down as the group is filled from the back.
    starts.fill(Unaligned(0));
    for choice in choices {
        starts[group(choice)].0 += 1;
    }
    for next in 1..=groups {
        starts[next].0 += starts[next - 1].0;
    }
    for (slot, choice) in choices.iter().enumerate().rev() {
        starts[group(choice)].0 -= 1;
        let place = starts[group(choice)].0;
        pairs[2 * place as usize].0 = slot as u32;
        pairs[2 * slot + 1].0 = place;
    }
}
