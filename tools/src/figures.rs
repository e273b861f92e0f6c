//! Works out from a kernel's tensor IR the least that it has to read and to compute in a step. Every command reports
//! these figures.
//!
//! They are worked out apart from the cost model, which knows only one depth, and whose mistakes they should show.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::{Add, Range};

use dsc_abi::executable::Executable;
use dsc_ir::{Class, Function, Inst, Op, Pool, Rounding, Sets, TokenDim, Type};
use dsc_passes::{Invocation, Plan, Planned};
use serde::{Deserialize, Serialize};

/// The positions that one group of ranks computes in a step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// The positions of each sequence's new tokens.
    pub sequences: Vec<Range<usize>>,
    /// How many of each sequence's last tokens are outputs.
    pub outputs: usize,
}

/// The memory traffic and the arithmetic of some kernel calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Figures {
    pub calls: usize,
    /// The bytes of matrices and KV caches that are read. Each counts once in a call, and experts count as chosen
    /// evenly.
    pub bytes: f64,
    /// The floating-point or integer operations on those matrices and caches, at two for each multiply-add.
    pub operations: f64,
    /// The part of the operations that is done in integers.
    #[serde(skip)]
    pub integer_operations: f64,
    /// The bytes of the activations that are read and written, which bound a kernel that multiplies with nothing.
    #[serde(skip)]
    pub activation_bytes: f64,
}

impl Step {
    /// The step by which reports describe `plan`: one sequence fills it, after the depth and with the outputs
    /// that it was planned for.
    pub fn of_plan(executable: &Executable, plan: &Plan) -> Self {
        let limits = executable.limits_of(plan.entry, executable.limits);
        let outputs = limits.max_outputs.min(plan.rows);
        Self::of(1, plan.depth..plan.depth + plan.rows.min(limits.max_context), outputs)
    }

    /// A step of this many `sequences`, which each compute the same `positions`.
    pub fn of(sequences: usize, positions: Range<usize>, outputs: usize) -> Self {
        Self { sequences: vec![positions; sequences], outputs }
    }

    pub fn tokens(&self) -> usize {
        self.sequences.iter().map(Range::len).fold(0, usize::saturating_add)
    }

    pub(crate) fn rows(&self, dim: TokenDim) -> usize {
        self.positions(dim).map(|positions| positions.len()).sum()
    }

    /// The positions that lie in `dim`, for each sequence that has any.
    fn positions(&self, dim: TokenDim) -> impl Iterator<Item = Range<usize>> {
        let within = move |all: &Range<usize>| {
            let rows = match dim.own() {
                TokenDim::Outputs => self.outputs,
                TokenDim::Reach(reach) => reach.saturating_add(self.outputs),
                TokenDim::Long(least) if all.len() < least => 0,
                TokenDim::Short(limit) if all.len() >= limit => 0,
                TokenDim::Tokens | TokenDim::Long(_) | TokenDim::Short(_) | TokenDim::Pooled(_) => all.len(),
            };
            all.end - rows.min(all.len())..all.end
        };
        self.sequences.iter().map(within).filter(|positions| !positions.is_empty())
    }
}

impl Figures {
    /// The figures of one `call`, in a model whose `groups` of ranks each take such a `step`.
    pub(crate) fn of_call(planned: &Planned, call: &Invocation, step: &Step, groups: usize) -> Self {
        let body = &planned.kernels[call.kernel.0].body;
        // Where the host and a GPU's cache share the chosen experts, the plan counts them all as the host's.
        let has_experts = body.types(body.params()).iter().any(|ty| matches!(ty.class, Class::Stack(_)));
        let counts = !has_experts || call.work.weight_bytes > 0.0;
        let heroes = body.insts().filter(|_| counts).filter_map(|(_, inst)| Self::of_hero(body, inst, step, groups));
        let moved = |ty: &Type| ty.rows().map(|rows| (step.rows(rows.dim) * rows.fan_out()) as f64 * ty.bytes() as f64);
        let activation_bytes = body.params().iter().chain(&body.results).filter_map(|&it| moved(&body[it].ty)).sum();
        Self { calls: 1, activation_bytes, ..heroes.sum() }
    }

    /// The figures of each kernel of `plan`, summed over its calls, by the kernel's name.
    pub fn of_kernels<'p>(planned: &'p Planned, plan: &Plan, step: &Step, groups: usize) -> BTreeMap<&'p str, Self> {
        let mut all = BTreeMap::<_, Self>::new();
        for call in plan.launches.iter().flatten() {
            let known = all.entry(&*planned.kernels[call.kernel.0].name).or_default();
            *known = *known + Self::of_call(planned, call, step, groups);
        }
        all
    }

    /// Divides the figures by `parts`, as for a mean.
    pub fn over(self, parts: usize) -> Self {
        let [bytes, operations, integer_operations, activation_bytes] =
            [self.bytes, self.operations, self.integer_operations, self.activation_bytes]
                .map(|all| all / parts.max(1) as f64);
        Self { calls: self.calls / parts.max(1), bytes, operations, integer_operations, activation_bytes }
    }

    fn of_hero(body: &Function, inst: &Inst, step: &Step, groups: usize) -> Option<Self> {
        let (rows, operands) = (inst.ty.rows()?, body.types(&inst.operands));
        let tokens =
            Some(step.rows(rows.dim) * if rows.dim == rows.dim.own() { 1 } else { groups }).filter(|&it| it > 0)?;
        let each_sequence = |of: &dyn Fn(Range<usize>) -> Self| step.positions(rows.dim).map(of).sum::<Self>();
        Some(match inst.op {
            Op::Matmul | Op::RoutedMatmul | Op::GroupedMatmul => {
                let (weights, choices) = (operands[1], rows.choices.unwrap_or(inst.ty.shape[0]) as f64);
                let (held, read) = match weights.class {
                    Class::Stack(all) => {
                        let all = all.unwrap_or(weights.shape[0]) as f64;
                        (weights.shape[0] as f64 / all, 1.0 - (1.0 - choices / all).max(0.0).powf(tokens as f64))
                    }
                    _ => (1.0, 1.0),
                };
                let results = tokens as f64 * (rows.fan_out() * inst.ty.elements()) as f64;
                let work = Self::new(read * weights.bytes() as f64, held * results * *weights.shape.last()? as f64);
                let is_integer = body[inst.operands[0]].op == Op::Quantize(Rounding::Int8);
                Self { integer_operations: if is_integer { work.operations } else { 0.0 }, ..work }
            }
            Op::Attend(attend) => {
                let per_entry = (operands[0].shape[0] * (operands[0].shape[1] + attend.value_width)) as f64;
                let values = if inst.operands[1] == inst.operands[2] { 0 } else { operands[2].bytes() };
                // The form that projects latents to keys and values has to do so once for each position.
                let ups = |size: fn(&Type) -> usize| operands[3..].iter().copied().map(size).sum::<usize>() as f64;
                let attends = each_sequence(&|positions| {
                    let [len, end] = [positions.len(), positions.end].map(|count| count as f64);
                    if operands[1].keep().is_none() {
                        return Self::new(0.0, len * len * per_entry);
                    }
                    let entries = len * (2.0 * end + 1.0 - len) / 2.0;
                    Self::new(
                        end * (operands[1].bytes() + values) as f64,
                        entries * per_entry + end * ups(Type::elements),
                    )
                });
                attends + Self::new(ups(Type::bytes), 0.0)
            }
            Op::AttendSets(sets) => each_sequence(&|positions| {
                let per_entry = operands[0].shape[0] * (operands[0].shape[1] + sets.value_width);
                let of_set = |set: dsc_ir::Set| {
                    let most = set.selection.map_or(usize::MAX, |selection| operands[selection].shape[0]);
                    Self::of_entries(operands[set.cache], &positions, per_entry, |seen| seen.min(most))
                };
                Sets::among(&operands).into_iter().map(of_set).sum()
            }),
            Op::Select(select) => each_sequence(&|positions| {
                let scored = |seen: usize| match select.within {
                    Some(Pool { older, size }) if seen > 0 => seen.min(older * size + (seen - 1) % size + 1),
                    _ => seen,
                };
                Self::of_entries(operands[2], &positions, operands[0].elements(), scored)
            }),
            _ => return None,
        })
    }

    /// The figures for reading a `cache` sparsely. A row that can see `seen` entries uses `used(seen)` of them. The
    /// bytes assume the best case, in which all rows choose the same entries.
    fn of_entries(cache: &Type, positions: &Range<usize>, per_entry: usize, used: impl Fn(usize) -> usize) -> Self {
        let Some(keep) = cache.keep() else { return Self::default() };
        let seen = |position| keep.seen_from(position).size_hint().0;
        let entries: usize = positions.clone().map(|position| used(seen(position))).sum();
        let seen_by_any = seen(positions.start) + positions.clone().skip(1).filter(|&at| keep.stores(at)).count();
        Self::new(used(seen_by_any) as f64 * cache.bytes() as f64, entries as f64 * per_entry as f64)
    }

    fn new(bytes: f64, multiply_adds: f64) -> Self {
        Self { bytes, operations: 2.0 * multiply_adds, ..Self::default() }
    }
}

impl Add for Figures {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            calls: self.calls + other.calls,
            bytes: self.bytes + other.bytes,
            operations: self.operations + other.operations,
            integer_operations: self.integer_operations + other.integer_operations,
            activation_bytes: self.activation_bytes + other.activation_bytes,
        }
    }
}

impl Sum for Figures {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Self::add)
    }
}
