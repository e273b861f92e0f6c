//! Canonicalisation rules, which find operations that do nothing. No cost is weighed: what these rules match is gone
//! before any other rule runs.

use dsc_ir::{Map, Op, View};
use egg::Id;

use super::graph::{Builder, Head, Rule, Term};

pub(super) const RULES: [Rule; 3] = [NEUTRAL, IDLE_VIEW, INVERSE];

/// `x * 1`, `x / 1`, `x + 0` and `x - 0` are `x`, and so is rounding it to its own format. Keeps every value, though a
/// sum with zero would have lost the sign of a zero.
const NEUTRAL: Rule = Rule { name: "neutral", head: |head| matches!(head, Head::Value(Op::Map(_))), derive: neutral };

/// Removes a reshape to the same shape, a slice of a whole axis, and a transpose of an axis with itself. Keeps bits.
const IDLE_VIEW: Rule =
    Rule { name: "idle-view", head: |head| matches!(head, Head::Value(Op::View(_))), derive: idle_view };

/// Removes a negation, a transpose or a reshape that undoes the one before it. Keeps bits.
const INVERSE: Rule = Rule {
    name: "inverse",
    head: |head| matches!(head, Head::Value(Op::Map(Map::Neg) | Op::View(View::Transpose(..) | View::Reshape(_)))),
    derive: inverse,
};

fn neutral(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let kept = match (&term.head, &term.children[..]) {
        (Head::Value(Op::Map(Map::Round(_))), &[x]) => x,
        (Head::Value(Op::Map(Map::Mul | Map::Div)), &[x, one]) if is_all(graph, one, 1.0) => x,
        (Head::Value(Op::Map(Map::Mul)), &[one, x]) if is_all(graph, one, 1.0) => x,
        (Head::Value(Op::Map(Map::Add | Map::Sub)), &[x, zero]) if is_all(graph, zero, 0.0) => x,
        (Head::Value(Op::Map(Map::Add)), &[zero, x]) if is_all(graph, zero, 0.0) => x,
        _ => return Vec::new(),
    };
    of_same_type(graph, term, [kept])
}

fn idle_view(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let moves_numbers = matches!(term.head, Head::Value(Op::View(View::Transpose(a, b))) if a != b);
    of_same_type(graph, term, (!moves_numbers).then_some(term.children[0]))
}

fn inverse(graph: &mut Builder, term: &Term) -> Vec<Id> {
    let undoes = |earlier: &Op| match (&term.head, earlier) {
        (Head::Value(Op::View(View::Transpose(a, b))), Op::View(View::Transpose(c, d))) => {
            (a, b) == (c, d) || (a, b) == (d, c)
        }
        (Head::Value(Op::View(View::Reshape(_))), Op::View(View::Reshape(_))) => true,
        (head, earlier) => *earlier == Op::Map(Map::Neg) && *head == Head::Value(Op::Map(Map::Neg)),
    };
    let earlier = graph.forms(term.children[0]).into_iter().filter(|(op, _)| undoes(op));
    of_same_type(graph, term, earlier.map(|(_, operands)| operands[0]))
}

/// The subset of `values` that have the type of `term`. An operation that widens its operand, or gives it rows, is no
/// identity.
fn of_same_type(graph: &mut Builder, term: &Term, values: impl IntoIterator<Item = Id>) -> Vec<Id> {
    let Head::Value(op) = &term.head else { return Vec::new() };
    let own = graph.value(op.clone(), &term.children);
    values.into_iter().filter(|&value| graph.ty(value) == graph.ty(own)).collect()
}

/// Whether `value` is a scalar of this `number`, or views of one.
fn is_all(graph: &Builder, mut value: Id, number: f32) -> bool {
    let mut seen = Vec::new();
    while !seen.iter().any(|&known| graph.same(known, value)) {
        seen.push(value);
        let forms = graph.forms(value);
        if forms.iter().any(|(op, _)| matches!(op, Op::Scalar(scalar) if scalar.get() == number)) {
            return true;
        }
        let mut views = forms.iter().filter(|(op, _)| matches!(op, Op::View(_))).map(|(_, operands)| operands[0]);
        value = views.find(|&viewed| !seen.iter().any(|&known| graph.same(known, viewed))).unwrap_or(value);
    }
    false
}
