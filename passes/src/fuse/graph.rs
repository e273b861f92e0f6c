//! The e-graph's language, and rules as plain functions.

use std::time::Duration;

use dsc_ir::{Function, Op, Type, Value};
use egg::{
    Analysis, Applier, DidMerge, EGraph, Id, Language, PatternAst, Rewrite, Runner, SearchMatches, Searcher,
    SimpleScheduler, StopReason, Subst, Symbol, Var,
};

use crate::{Place, Target};

/// The most nodes of an e-graph, which is far more than any block needs. There is no time limit, so that the same input
/// always gives the same output.
const NODE_LIMIT: usize = 1_000_000;

/// The operator of a term: a value, a goal that asks for a value somewhere, or a step that meets a goal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Head {
    Value(Op),
    /// A request for a value, which is the term's one child.
    Goal(Goal),
    /// A way to meet a goal. The term's children are the goals that it needs in turn.
    Step(Step),
}

/// A request for a value in some form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Goal {
    /// The value, in memory.
    Buffer,
    /// The value, computed at this place.
    Body(Place),
    /// The value, available at this place, whether it is loaded or computed.
    Use(Place),
}

/// A way to meet a goal. Each variant lists the goals that it needs in parentheses.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Step {
    /// A buffer that is this parameter of the block.
    Given(usize, Type),
    /// `(body)`: a buffer that a kernel fills.
    Kernel,
    /// `(uses...)`: a body.
    Compute(Place, Op),
    /// `(buffer)`: a use that reads memory.
    Load(Place),
    /// `(body)`: a use that computes the value again.
    Inline,
    /// `(use of the whole row)`: a use that takes the tile's part.
    Narrow(Place),
}

/// An e-node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Term {
    pub(super) head: Head,
    pub(super) children: Vec<Id>,
}

impl Language for Term {
    type Discriminant = std::mem::Discriminant<Head>;

    fn discriminant(&self) -> Self::Discriminant {
        std::mem::discriminant(&self.head)
    }

    fn matches(&self, other: &Self) -> bool {
        self.head == other.head && self.children.len() == other.children.len()
    }

    fn children(&self) -> &[Id] {
        &self.children
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.children
    }
}

/// Gives each class its type, and so holds every rule to the shape rules.
#[derive(Debug, Default)]
pub(super) struct Types;

impl Analysis<Term> for Types {
    type Data = Type;

    fn make(egraph: &mut EGraph<Term, Self>, term: &Term, _: Id) -> Type {
        let operands: Vec<&Type> = term.children.iter().map(|&child| &egraph[child].data).collect();
        match &term.head {
            Head::Value(op) | Head::Step(Step::Compute(_, op)) => {
                op.infer(&operands).unwrap_or_else(|error| panic!("a rule made {error}"))
            }
            Head::Step(Step::Given(_, ty)) => ty.clone(),
            Head::Goal(_) | Head::Step(_) => operands[0].clone(),
        }
    }

    fn merge(&mut self, kept: &mut Type, other: Type) -> DidMerge {
        assert_eq!(*kept, other, "a rule changed a type");
        DidMerge(false, false)
    }
}

/// A directed rewrite.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub(super) name: &'static str,
    /// Whether a term is worth looking at.
    pub(super) head: fn(&Head) -> bool,
    /// Adds terms that equal the given one.
    pub(super) derive: fn(&mut Builder, &Term) -> Vec<Id>,
}

/// The e-graph of one block.
pub(super) struct Graph<'t> {
    pub(super) egraph: EGraph<Term, Types>,
    /// Each rule that was tried, and how many times it added an equality.
    pub(super) fired: Vec<(&'static str, usize)>,
    target: &'t Target,
}

impl<'t> Graph<'t> {
    /// The graph of `block`, and the classes of its results.
    pub(super) fn of(block: &Function, target: &'t Target) -> (Self, Vec<Id>) {
        Self::with_aliases(block, target, |value| value)
    }

    /// Like [`Self::of`], but a value whose `alias` is an earlier value is replaced by that one.
    fn with_aliases(block: &Function, target: &'t Target, alias: impl Fn(Value) -> Value) -> (Self, Vec<Id>) {
        let mut graph = Self { egraph: EGraph::default(), fired: Vec::new(), target };
        let classes = graph.add(block, alias);
        (graph, block.results.iter().map(|result| classes[result.0]).collect())
    }

    /// Adds the values of `block`, and returns the e-class of each.
    fn add(&mut self, block: &Function, alias: impl Fn(Value) -> Value) -> Vec<Id> {
        let mut classes: Vec<Id> = Vec::new();
        for (value, inst) in block.insts() {
            let operands: Vec<Id> = inst.operands.iter().map(|operand| classes[operand.0]).collect();
            classes.push(
                classes
                    .get(alias(value).0)
                    .copied()
                    .unwrap_or_else(|| self.builder().value(inst.op.clone(), &operands)),
            );
        }
        classes
    }

    /// Saturates the graph of `block` with `rules`, and rebuilds it with only the first of each set of values that they
    /// show to be equal.
    pub(super) fn simplified(self, rules: &[Rule], block: &Function) -> Option<(Self, Vec<Id>)> {
        let mut saturated = self.saturate(rules)?;
        let classes =
            Vec::from_iter(saturated.add(block, |value| value).into_iter().map(|id| saturated.egraph.find(id)));
        let first =
            |value: Value| Value(classes.iter().position(|&class| class == classes[value.0]).unwrap_or(value.0));
        let (graph, results) = Self::with_aliases(block, saturated.target, first);
        Some((Self { fired: saturated.fired, ..graph }, results))
    }

    pub(super) fn builder(&mut self) -> Builder<'_> {
        Builder { egraph: &mut self.egraph, target: self.target }
    }

    /// Applies `rules` until nothing changes. It gives `None` if the graph outgrows [`NODE_LIMIT`] first.
    pub(super) fn saturate(mut self, rules: &[Rule]) -> Option<Self> {
        let rewrite = |&rule: &Rule| Rewrite::new(rule.name, rule, Bound { rule, target: self.target.clone() });
        let rewrites: Vec<_> = rules.iter().map(rewrite).collect::<Result<_, _>>().expect("rules bind no variables");
        let runner = Runner::<Term, Types>::default()
            .with_egraph(self.egraph)
            .with_scheduler(SimpleScheduler)
            .with_iter_limit(usize::MAX)
            .with_node_limit(NODE_LIMIT)
            .with_time_limit(Duration::MAX)
            .run(&rewrites);
        let times = |name| runner.iterations.iter().filter_map(|round| round.applied.get(&Symbol::from(name))).sum();
        self.fired.extend(rules.iter().map(|rule| (rule.name, times(rule.name))));
        matches!(runner.stop_reason, Some(StopReason::Saturated)).then_some(Self { egraph: runner.egraph, ..self })
    }
}

/// The view of the e-graph through which a rule reads and adds terms.
pub(super) struct Builder<'g> {
    egraph: &'g mut EGraph<Term, Types>,
    pub(super) target: &'g Target,
}

impl Builder<'_> {
    pub(super) fn ty(&self, class: Id) -> &Type {
        &self.egraph[class].data
    }

    pub(super) fn same(&self, a: Id, b: Id) -> bool {
        self.egraph.find(a) == self.egraph.find(b)
    }

    /// The known ways to compute a value.
    pub(super) fn forms(&self, class: Id) -> Vec<(Op, Vec<Id>)> {
        let form = |term: &Term| match &term.head {
            Head::Value(op) => Some((op.clone(), term.children.clone())),
            Head::Goal(_) | Head::Step(_) => None,
        };
        self.egraph[class].iter().filter_map(form).collect()
    }

    pub(super) fn value(&mut self, op: Op, operands: &[Id]) -> Id {
        self.egraph.add(Term { head: Head::Value(op), children: operands.to_vec() })
    }

    pub(super) fn goal(&mut self, goal: Goal, value: Id) -> Id {
        self.egraph.add(Term { head: Head::Goal(goal), children: vec![value] })
    }

    pub(super) fn step(&mut self, step: Step, goals: &[Id]) -> Id {
        self.egraph.add(Term { head: Head::Step(step), children: goals.to_vec() })
    }
}

impl Searcher<Term, Types> for Rule {
    fn search_eclass_with_limit(
        &self,
        egraph: &EGraph<Term, Types>,
        eclass: Id,
        _: usize,
    ) -> Option<SearchMatches<'_, Term>> {
        let found = egraph[eclass].iter().any(|term| (self.head)(&term.head));
        found.then(|| SearchMatches { eclass, substs: vec![Subst::default()], ast: None })
    }

    fn vars(&self) -> Vec<Var> {
        Vec::new()
    }
}

/// A rule, with the target that it may consult.
struct Bound {
    rule: Rule,
    target: Target,
}

impl Applier<Term, Types> for Bound {
    fn apply_one(
        &self,
        egraph: &mut EGraph<Term, Types>,
        eclass: Id,
        _: &Subst,
        _: Option<&PatternAst<Term>>,
        _: Symbol,
    ) -> Vec<Id> {
        let terms: Vec<Term> = egraph[eclass].iter().filter(|term| (self.rule.head)(&term.head)).cloned().collect();
        let mut builder = Builder { egraph, target: &self.target };
        let mut equal: Vec<Id> = terms.iter().flat_map(|term| (self.rule.derive)(&mut builder, term)).collect();
        equal.retain(|&class| egraph.union(eclass, class));
        equal
    }
}
