//! Rules that decide where values live. None changes bits.
//!
//! Each value has one buffer, and one body and one use for each place, so the e-graph stays linear in the block's size
//! while it holds every way to cut the block into kernels.

use dsc_ir::{Class, Op, View};
use egg::Id;

use super::algebra::{attention_parts, depth_parts};
use super::graph::{Builder, Goal, Graph, Head, Rule, Step, Term};
use super::locality::operand_places;
use crate::{Passes, Place, Tuning, kernel};

/// The placement rules for `passes`. Without fusion, they give a kernel for each operation.
pub(super) fn rules(passes: Passes<&Tuning>) -> Vec<Rule> {
    let compute = if passes.fuse && passes.invariant { COMPUTE_INVARIANT } else { COMPUTE };
    [STORE, compute, LOAD, INLINE_FREE].into_iter().chain(passes.fuse.then_some(FUSE)).collect()
}

/// A buffer is a parameter of the block, or is filled by a row kernel, or by a kernel tiled along any axis.
const STORE: Rule = Rule { name: "store", head: |head| *head == Head::Goal(Goal::Buffer), derive: store };

/// A body applies one of the value's forms to uses of the operands, wherever that operation needs them.
const COMPUTE: Rule = Rule {
    name: "compute",
    head: |head| matches!(head, Head::Goal(Goal::Body(_))),
    derive: |graph, term| compute(graph, term, |_, _, _| true),
};

/// Like [`COMPUTE`], but attention takes the one form that suits every size of step: MLA has its projections absorbed,
/// and the KV cache is split wherever it can be. The reduction dimension of a matmul is split wherever it can be too.
const COMPUTE_INVARIANT: Rule = Rule {
    derive: |graph, term| {
        compute(graph, term, |graph, op, operands| match op {
            Op::Attend(options) => {
                operands.len() == 3
                    && (options.split.or(options.joined).is_some() || attention_parts(graph, operands[1]) == 1)
            }
            Op::Matmul => depth_parts(graph, operands[1]) == 1,
            _ => true,
        })
    },
    ..COMPUTE
};

/// A use can read the value's buffer.
const LOAD: Rule = Rule { name: "load", head: is_use, derive: load };

/// Views only change addresses, and values without rows have no buffer, so both are computed where they are used. So is
/// a rounding to int8, which is how a matmul reads its input.
const INLINE_FREE: Rule = Rule { name: "inline-free", head: is_use, derive: inline_free };

/// A use can compute the value itself, which saves a trip through memory and perhaps a launch. This is all of fusion.
const FUSE: Rule = Rule { name: "fuse", head: is_use, derive: inline };

/// Asks for `results` in memory, and returns those goals.
pub(super) fn request(graph: &mut Graph, results: &[Id]) -> Vec<Id> {
    // Asking for every value at once lets saturation end in a few rounds, not one for each link of the longest chain.
    let values: Vec<Id> = graph.egraph.classes().map(|class| class.id).collect();
    let mut builder = graph.builder();
    for value in values {
        builder.goal(Goal::Buffer, value);
    }
    results.iter().map(|&result| builder.goal(Goal::Buffer, result)).collect()
}

fn is_use(head: &Head) -> bool {
    matches!(head, Head::Goal(Goal::Use(_)))
}

/// The place and the value that a body or a use asks for.
fn subject(term: &Term) -> (Place, Id) {
    match term.head {
        Head::Goal(Goal::Body(place) | Goal::Use(place)) => (place, term.children[0]),
        _ => unreachable!("the rule matches only bodies and uses"),
    }
}

/// Whether `value` is never worth a buffer of its own.
fn is_free(graph: &Builder, value: Id) -> bool {
    graph.forms(value).iter().all(|(op, _)| kernel::is_free(op, graph.ty(value)))
}

fn store(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let value = term.children[0];
    if let Some((Op::Param(index, ty), _)) = graph.forms(value).into_iter().find(|(op, _)| matches!(op, Op::Param(..)))
    {
        return vec![graph.step(Step::Given(index, ty), &[])];
    }
    let ty = graph.ty(value);
    if ty.class == Class::Fixed {
        return Vec::new();
    }
    let places = std::iter::once(Place::Row).chain((0..ty.shape.len()).map(Place::Tile));
    let kernel = |place| {
        let body = graph.goal(Goal::Body(place), value);
        graph.step(Step::Kernel, &[body])
    };
    places.map(kernel).collect()
}

fn compute(graph: &mut Builder, term: &Term, allows: fn(&Builder, &Op, &[Id]) -> bool) -> Vec<Id> {
    let (place, value) = subject(term);
    let mut forms = graph.forms(value);
    forms.retain(|(op, operands)| allows(graph, op, operands));
    if place == Place::Tile(0) && graph.target.gpu.is_some_and(|gpu| !gpu.splits_depth) {
        // One work item then takes the parts in turn, which gives the same bits.
        forms.retain(|(op, operands)| *op != Op::Matmul || !is_cut_along_depth(graph, operands[1]));
    }
    let body = |(op, operands): (Op, Vec<Id>)| {
        let types: Vec<_> = operands.iter().map(|&operand| graph.ty(operand)).collect();
        let places = operand_places(&op, &types, graph.ty(value), place)?;
        let uses: Vec<Id> =
            operands.iter().zip(places).map(|(&operand, at)| graph.goal(Goal::Use(at), operand)).collect();
        Some(graph.step(Step::Compute(place, op), &uses))
    };
    forms.into_iter().filter_map(body).collect()
}

/// Whether these `weights` are the parts that [`super::algebra::SPLIT_DEPTH`] has cut a matrix into.
fn is_cut_along_depth(graph: &Builder, weights: Id) -> bool {
    graph.forms(weights).iter().any(|(op, operands)| {
        *op == Op::View(View::Transpose(0, 1))
            && reshaped(graph, operands[0]).is_some_and(|whole| depth_parts(graph, whole) > 1)
    })
}

fn load(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let (place, value) = subject(term);
    if place != Place::Memory && is_free(graph, value) {
        return Vec::new();
    }
    let buffer = graph.goal(Goal::Buffer, value);
    vec![graph.step(Step::Load(place), &[buffer])]
}

fn inline_free(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let (place, value) = subject(term);
    if !is_free(graph, value) {
        return Vec::new();
    }
    let is_local = graph.forms(value).iter().any(|(op, operands)| {
        let types: Vec<_> = operands.iter().map(|&operand| graph.ty(operand)).collect();
        operand_places(op, &types, graph.ty(value), place).is_some()
    });
    let mut steps = if is_local || place.axis().is_none() { inline(graph, term) } else { Vec::new() };
    // A value that was flattened and reshaped again can, if computed in line, have only as many tiles as its old first
    // axis has entries. Those are too few for a GPU.
    let is_recut = reshaped(graph, value).is_some_and(|flat| reshaped(graph, flat).is_some());
    if steps.is_empty() || graph.target.gpu.is_some() && place == Place::Operand(0) && is_recut {
        let row = graph.goal(Goal::Use(Place::Whole), value);
        steps.push(graph.step(Step::Narrow(place), &[row]));
    }
    steps
}

/// The value that `value` is a reshape of, if it has that form.
fn reshaped(graph: &Builder, value: Id) -> Option<Id> {
    let mut forms = graph.forms(value).into_iter();
    forms.find(|(op, _)| matches!(op, Op::View(View::Reshape(_)))).map(|(_, operands)| operands[0])
}

fn inline(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let (place, value) = subject(term);
    let body = graph.goal(Goal::Body(place), value);
    vec![graph.step(Step::Inline, &[body])]
}
