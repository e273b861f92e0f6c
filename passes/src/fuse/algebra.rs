//! Algebraic rewrite rules, which give a value equal forms. The cost model decides between the forms.
//!
//! Each rule says whether it **keeps bits**, which means that both forms round in the same way.

use dsc_ir::{Attend, KvSplit, Map, Op, Reduction, Rounding, TokenDim, Type, View};
use egg::Id;

use super::graph::{Builder, Head, Rule, Term};

pub(super) const RULES: [Rule; 8] =
    [SLICE_JOINED, ABSORB, BY_LENGTH, SPLIT, SPLIT_DEPTH, SORT_CHOICES, MAP_SORTED, STAY_SORTED];

/// The rules of batch-invariant plans. Such plans also always absorb MLA's projections, and split whatever can be
/// split. All forms of a value then have the same bits, provided that a matmul's sum does not depend on its count of
/// rows.
pub(super) const INVARIANT_RULES: [Rule; 8] =
    [SLICE_JOINED, ABSORB, SPLIT, SPLIT_IN_TURN, SPLIT_DEPTH, SORT_CHOICES, MAP_SORTED, STAY_SORTED];

/// A slice that lies within one operand of a concatenation needs only that operand. Keeps bits.
pub(super) const SLICE_JOINED: Rule = Rule {
    name: "slice-joined",
    head: |head| matches!(head, Head::Value(Op::View(View::Slice { .. }))),
    derive: slice_joined,
};

/// Absorbs MLA's up-projections, by `q·(U c) = (Uᵀq)·c` and `Σ p (V c) = V (Σ p c)`: projects each query once, not each
/// cached position. Changes bits.
pub(super) const ABSORB: Rule = Rule { name: "absorb-projections", head: is_attend, derive: absorb };

/// Attends for long and for short sequences apart, so that each can take its own form in a mixed step. Keeps bits.
pub(super) const BY_LENGTH: Rule = Rule { name: "attend-by-length", head: is_attend, derive: by_length };

/// Split-KV: attends to parts of the KV cache in parallel and combines them, for when there are too few queries to keep
/// all workers busy. Changes bits, but each position has its part whatever the step, and the parts are joined in order.
pub(super) const SPLIT: Rule = Rule { name: "split-positions", head: is_attend, derive: split };

/// Computes the parts of [`SPLIT`] in turn within one work item, for when there are enough queries to keep all workers
/// busy. Their results then never go through memory. It gives the same bits as that rule.
pub(super) const SPLIT_IN_TURN: Rule = Rule { name: "split-in-turn", head: is_attend, derive: split_in_turn };

/// Split-K: multiplies parts of a long row in parallel and adds their sums, for a matrix with too few columns to keep
/// all workers busy. Changes bits, but the parts depend only on the shape of the weights.
pub(super) const SPLIT_DEPTH: Rule =
    Rule { name: "split-depth", head: |head| *head == Head::Value(Op::Matmul), derive: split_depth };

/// The length of a part of [`SPLIT_DEPTH`]. A matrix is split only if it has at least as many parts as columns.
const PART_DEPTH: usize = 256;

/// Turns a routed matmul into a grouped one: sorts rows by expert, so that each expert's matrix is read once. Changes
/// bits only as the order of a sum does.
pub(super) const SORT_CHOICES: Rule =
    Rule { name: "sort-choices", head: |head| *head == Head::Value(Op::RoutedMatmul), derive: sort_choices };

/// `f(collect x) = collect (f x)`: element-wise work can happen in sorted order. Keeps bits.
pub(super) const MAP_SORTED: Rule =
    Rule { name: "map-sorted", head: |head| matches!(head, Head::Value(Op::Map(_))), derive: map_sorted };

/// `dispatch (collect x) = x`: saves a round trip between two sorted matmuls. Keeps bits.
pub(super) const STAY_SORTED: Rule =
    Rule { name: "stay-sorted", head: |head| *head == Head::Value(Op::Dispatch), derive: stay_sorted };

fn is_attend(head: &Head) -> bool {
    matches!(head, Head::Value(Op::Attend(_)))
}

fn slice_joined(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let (&Head::Value(Op::View(View::Slice { axis, start, len })), &[joined]) = (&term.head, &term.children[..]) else {
        return Vec::new();
    };
    let mut equal = Vec::new();
    for (_, sides) in graph.forms(joined).into_iter().filter(|(op, _)| *op == Op::Concat(axis)) {
        let seam = graph.ty(sides[0]).shape[axis];
        let (side, start) = if start < seam { (sides[0], start) } else { (sides[1], start - seam) };
        let available = graph.ty(side).shape[axis];
        if start + len <= available && graph.ty(side).class == graph.ty(joined).class {
            equal.push(if len == available { side } else { slice(graph, side, axis, start, len) });
        }
    }
    equal
}

fn absorb(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let (Head::Value(Op::Attend(options)), &[queries, keys, values, key_up, value_up]) =
        (&term.head, &term.children[..])
    else {
        return Vec::new();
    };
    let (width, projected, latent) = (graph.ty(queries).shape[1], graph.ty(key_up).shape[1], graph.ty(key_up).shape[2]);

    let front = slice(graph, queries, 1, 0, projected);
    let key_down = view(graph, key_up, View::Transpose(1, 2));
    let mut absorbed = graph.value(Op::Matmul, &[front, key_down]);
    if projected < width {
        let mut rest = slice(graph, queries, 1, projected, width - projected);
        if graph.ty(rest).format != graph.ty(absorbed).format {
            rest = map(graph, Map::Round(graph.ty(absorbed).format), &[rest]);
        }
        absorbed = graph.value(Op::Concat(1), &[absorbed, rest]);
    }
    let mut mixed = graph.value(Op::Attend(Attend { value_width: latent, ..*options }), &[absorbed, keys, values]);
    // Both projections take their inputs in the format of the queries.
    if graph.ty(queries).format != graph.ty(mixed).format {
        mixed = map(graph, Map::Round(graph.ty(queries).format), &[mixed]);
    }
    vec![graph.value(Op::Matmul, &[mixed, value_up])]
}

fn by_length(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let (Head::Value(op), &[queries, keys, _, key_up, value_up]) = (&term.head, &term.children[..]) else {
        return Vec::new();
    };
    let (projected, latent) = (graph.ty(key_up).shape[1], graph.ty(key_up).shape[2]);
    let value = graph.ty(value_up).shape[1];
    // These are multiply-adds for one head and one cached position: the cost of projecting it, and what each query then
    // saves.
    let to_project = latent * (projected + value);
    let saved = (graph.ty(keys).shape[1] + latent).saturating_sub(graph.ty(queries).shape[1] + value);
    if saved == 0 || graph.ty(queries).rows() != Some(TokenDim::Tokens.into()) {
        return Vec::new();
    }
    let break_even = to_project.div_ceil(saved);
    let parts = [TokenDim::Long(break_even), TokenDim::Short(break_even)].map(|dim| {
        let queries = graph.value(Op::Restrict(dim), &[queries]);
        graph.value(op.clone(), &[&[queries], &term.children[1..]].concat())
    });
    vec![graph.value(Op::Merge, &parts)]
}

/// The options of an attention that can be split, and how it would be.
fn splittable(graph: &Builder, term: &Term) -> Option<(Attend, KvSplit)> {
    let (&Head::Value(Op::Attend(options @ Attend { split: None, joined: None, .. })), &[_, keys, _]) =
        (&term.head, &term.children[..])
    else {
        return None;
    };
    let parts = attention_parts(graph, keys);
    (parts > 1).then_some((options, KvSplit { parts, span: graph.target.page_positions }))
}

fn split_in_turn(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let Some((options, split)) = splittable(graph, term) else { return Vec::new() };
    vec![graph.value(Op::Attend(Attend { joined: Some(split), ..options }), &term.children)]
}

fn split(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let Some((options, split @ KvSplit { parts, .. })) = splittable(graph, term) else { return Vec::new() };
    let [heads, groups] = [0, 1].map(|operand| graph.ty(term.children[operand]).shape[0]);
    let (width, per_group) = (options.value_width, heads / groups);
    let partial = graph.value(Op::Attend(Attend { split: Some(split), ..options }), &term.children);
    let partial = view(graph, partial, View::Reshape(vec![groups, parts, per_group, width + 1]));
    let means = slice(graph, partial, 3, 0, width);
    let log_sums = slice(graph, partial, 3, width, 1);
    let log_sums = view(graph, log_sums, View::Reshape(vec![groups, parts, per_group]));

    // A part counts by its share of the softmax denominator.
    let over_parts = |graph: &mut Builder, reduction, x| {
        let reduced = graph.value(Op::Reduce(reduction, 1), &[x]);
        view(graph, reduced, View::Broadcast { axis: 1, len: parts })
    };
    let largest = over_parts(graph, Reduction::Max, log_sums);
    let shifted = map(graph, Map::Sub, &[log_sums, largest]);
    let sums = map(graph, Map::Exp, &[shifted]);
    let total = over_parts(graph, Reduction::Sum, sums);
    let shares = map(graph, Map::Div, &[sums, total]);
    let shares = view(graph, shares, View::Broadcast { axis: 3, len: width });
    let weighted = map(graph, Map::Mul, &[means, shares]);
    let combined = graph.value(Op::Reduce(Reduction::Sum, 1), &[weighted]);
    vec![view(graph, combined, View::Reshape(vec![heads, width]))]
}

/// The number of parts that attention to these `keys` can be split into.
pub(super) fn attention_parts(graph: &Builder, keys: Id) -> usize {
    let most = if graph.ty(keys).keep().is_some() { graph.target.attention_parts } else { 1 };
    graph.target.workers.div_ceil(graph.ty(keys).shape[0]).min(most)
}

fn split_depth(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let (&[x, weights], parts @ 2..) = (&term.children[..], depth_parts(graph, term.children[1])) else {
        return Vec::new();
    };
    if graph.ty(x).shape.len() > 1 {
        return Vec::new();
    }
    let columns = graph.ty(weights).shape[0];
    let x = view(graph, x, View::Reshape(vec![parts, PART_DEPTH]));
    let weights = view(graph, weights, View::Reshape(vec![columns, parts, PART_DEPTH]));
    let weights = view(graph, weights, View::Transpose(0, 1));
    let sums = graph.value(Op::Matmul, &[x, weights]);
    vec![graph.value(Op::Reduce(Reduction::Sum, 0), &[sums])]
}

/// The number of parts that a matmul with these `weights` can be split into.
pub(super) fn depth_parts(graph: &Builder, weights: Id) -> usize {
    if graph.target.gpu.is_some() { parts_on_gpu(graph.ty(weights)) } else { 1 }
}

/// Like [`depth_parts`] on a GPU, for weights of this type.
pub(super) fn parts_on_gpu(ty: &Type) -> usize {
    let [columns, depth] = ty.shape[..] else { return 1 };
    let is_deep = depth.is_multiple_of(PART_DEPTH) && depth / PART_DEPTH >= columns;
    if is_deep && !ty.format.is_encoded() { depth / PART_DEPTH } else { 1 }
}

fn sort_choices(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let &[x, stack, indices] = &term.children[..] else { return Vec::new() };
    if graph.ty(x).rows().is_some_and(|rows| rows.choices.is_some()) {
        return Vec::new();
    }
    let groups = graph.value(Op::Sort(graph.ty(stack).groups()), &[indices]);
    // A rounding to int8 has to stay next to its matmul.
    let rounding = graph.forms(x).into_iter().find(|(op, _)| *op == Op::Quantize(Rounding::Int8));
    let mut sorted = graph.value(Op::Dispatch, &[rounding.as_ref().map_or(x, |(_, operands)| operands[0]), groups]);
    if let Some((op, _)) = rounding {
        sorted = graph.value(op, &[sorted]);
    }
    let products = graph.value(Op::GroupedMatmul, &[sorted, stack, groups]);
    vec![graph.value(Op::Collect, &[products, groups])]
}

fn map_sorted(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let Head::Value(op) = &term.head else { return Vec::new() };
    let Some((_, groups)) = term.children.iter().find_map(|&operand| collected(graph, operand)) else {
        return Vec::new();
    };
    let sorted = |&operand: &Id| match collected(graph, operand) {
        Some((inner, other)) => graph.same(other, groups).then_some(inner),
        None => graph.forms(operand).into_iter().find_map(|(op, operands)| {
            let same_for_all = matches!(op, Op::View(View::Broadcast { axis: 0, .. }));
            (same_for_all && graph.ty(operand).rows().is_none()).then(|| operands[0])
        }),
    };
    let Some(operands) = term.children.iter().map(sorted).collect::<Option<Vec<Id>>>() else { return Vec::new() };
    let mapped = graph.value(op.clone(), &operands);
    vec![graph.value(Op::Collect, &[mapped, groups])]
}

fn stay_sorted(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let round_trip = collected(graph, term.children[0]).filter(|&(_, groups)| graph.same(groups, term.children[1]));
    round_trip.map(|(inner, _)| inner).into_iter().collect()
}

/// The sorted rows and the sort that `value` is collected from, if it has that form.
fn collected(graph: &Builder, value: Id) -> Option<(Id, Id)> {
    graph.forms(value).into_iter().find(|(op, _)| *op == Op::Collect).map(|(_, operands)| (operands[0], operands[1]))
}

fn map(graph: &mut Builder, function: Map, operands: &[Id]) -> Id {
    graph.value(Op::Map(function), operands)
}

fn view(graph: &mut Builder, x: Id, view: View) -> Id {
    graph.value(Op::View(view), &[x])
}

fn slice(graph: &mut Builder, x: Id, axis: usize, start: usize, len: usize) -> Id {
    view(graph, x, View::Slice { axis, start, len })
}
