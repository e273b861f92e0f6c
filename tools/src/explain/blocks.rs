//! The report's data on each kind of block: its graph, the rules that fired, and the ways to cut it into kernels.

use std::collections::BTreeSet;

use dsc_ir::{Class, Function, Global, Inst, Op, Program, Source};
use dsc_passes::explain::{Block, Cost, Input, Origin, Placed, Way};
use dsc_passes::is_hero;
use dsc_passes::names::{Names, describe};
use serde::Serialize;
use serde_json::{Value, json};

use super::PlanView;
use super::table::Table;
use crate::workbench::label_in_layer;

/// The graphs of all blocks and kernels, and the operations that they are made of.
#[derive(Default)]
pub(super) struct Graphs {
    graphs: Table<Graph>,
    operations: Table<Operation>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Graph {
    /// One list for each value, with the number of its operation and then its operands.
    values: Vec<Vec<usize>>,
    results: Vec<usize>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Operation {
    kind: Kind,
    text: String,
    #[serde(rename = "type")]
    ty: String,
}

/// The class by which the page draws an operation.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Input,
    Weight,
    Cache,
    Scalar,
    View,
    Hero,
    Map,
    Other,
}

impl Graphs {
    /// The JSON of each of the `kinds` of block in a step.
    pub(super) fn blocks(
        &mut self,
        kinds: &[Block],
        program: &Program,
        step: PlanView,
        texts: &mut Table<String>,
    ) -> Value {
        let names = Names::of(step.planned);
        let mut block = |block: &Block| {
            let calls = Vec::from_iter(step.calls().filter(|call| call.invocation.keys.block == block.key));
            let layers = [calls.first(), calls.last()].map(|call| call.map_or(0, |call| call.invocation.layer));
            // The labels are those that `--block` takes.
            let name = &block.function.name;
            let namesakes = Vec::from_iter(kinds.iter().filter(|other| other.function.name == *name));
            let label = if namesakes.iter().rev().max_by_key(|it| it.calls).is_some_and(|it| it.key == block.key) {
                name.clone()
            } else {
                let first = calls.iter().map(|call| call.invocation.call).min().unwrap_or(0);
                let earlier = step.calls().map(|call| call.invocation).filter(|it| {
                    it.call < first && it.layer == layers[0] && namesakes.iter().any(|kind| kind.key == it.keys.block)
                });
                label_in_layer(name, layers[0], BTreeSet::from_iter(earlier.map(|it| it.call)).len())
            };
            let mut json = self.block(block, program, (step, &names), texts);
            (json["label"], json["layers"]) = (label.into(), json!(layers));
            json["seconds"] = calls.iter().map(|call| call.seconds).sum::<f64>().into();
            json
        };
        kinds.iter().map(&mut block).collect()
    }

    fn block(
        &mut self,
        block: &Block,
        program: &Program,
        within: (PlanView, &Names),
        texts: &mut Table<String>,
    ) -> Value {
        let globals = Vec::from_iter(block.globals.iter().map(|id| Some(&program.globals[id.as_ref()?.0])));
        let param_names = globals.iter().map(|global| Some(texts.number(global_name((*global)?)?)));
        let results = block.function.types(&block.function.results);
        json!({
            "name": block.function.name,
            "gives": Vec::from_iter(results.iter().map(ToString::to_string)).join(" and "),
            "calls": block.calls,
            "graph": self.number(&block.function),
            "paramNames": param_names.collect::<Vec<_>>(),
            "rules": block.saturation.fired,
            "classes": block.saturation.classes,
            "nodes": block.saturation.nodes,
            "ways": block.ways.iter().map(|way| self.way(way, &globals, within)).collect::<Value>(),
            "unfused": cost(block.unfused),
        })
    }

    pub(super) fn into_json(self) -> Value {
        json!({"graphs": self.graphs.into_items(), "operations": self.operations.into_items()})
    }

    fn way(&mut self, way: &Way, globals: &[Option<&Global>], (step, names): (PlanView, &Names)) -> Value {
        let mut kernel = |Placed { kernel, inputs, launch, .. }: &Placed| {
            let passed = inputs.iter().map(|input| {
                if let Input::Param(index) = *input { globals.get(index).copied().flatten() } else { None }
            });
            let known = names.get(kernel);
            json!({
                "name": known.map_or_else(|| describe(kernel, passed), str::to_owned),
                "isInPlan": step.calls().any(|call| Some(&*call.fused.name) == known),
                "graph": self.number(&kernel.body),
                "inputs": inputs.iter().map(input).collect::<Value>(),
                "launch": launch,
            })
        };
        json!({
            "origin": match way.origin {
                Origin::Cheapest => "cheapest found".to_owned(),
                Origin::Close => "close form".to_owned(),
                Origin::Parts(1) => "attention not split".to_owned(),
                Origin::Parts(parts) => format!("attention in {parts} parts"),
                Origin::Tuned => "fastest in tuning".to_owned(),
            },
            "whyNot": match way.origin {
                Origin::Cheapest => "tuning measured another to be faster",
                Origin::Parts(_) => {
                    "the best count of parts depends on the depth, so the compiler keeps to one, and `dsc tune --depth` times the others"
                }
                Origin::Close | Origin::Tuned => "the compiler's search does not reach it, and `dsc tune` times it",
            },
            "kernels": way.kernels.iter().map(&mut kernel).collect::<Value>(),
            "results": way.results.iter().map(input).collect::<Value>(),
            "cost": cost(way.cost),
        })
    }

    fn number(&mut self, function: &Function) -> usize {
        let value = |(_, inst): (_, &Inst)| {
            let operation = Operation { kind: kind(inst), text: inst.op.to_string(), ty: inst.ty.to_string() };
            let operands = inst.operands.iter().map(|operand| operand.0);
            std::iter::once(self.operations.number(operation)).chain(operands).collect()
        };
        let values = function.insts().map(value).collect();
        self.graphs.number(Graph { values, results: function.results.iter().map(|result| result.0).collect() })
    }
}

fn kind(inst: &Inst) -> Kind {
    match (&inst.op, inst.ty.class) {
        (Op::Param(..), Class::Fixed | Class::Stack(_)) => Kind::Weight,
        (Op::Param(..) | Op::Write, Class::Cache(_)) => Kind::Cache,
        (Op::Param(..) | Op::Token(_) | Op::Position(_), _) => Kind::Input,
        (Op::Scalar(_), _) => Kind::Scalar,
        (Op::View(_), _) => Kind::View,
        (Op::Map(_), _) => Kind::Map,
        (op, _) if is_hero(op) => Kind::Hero,
        _ => Kind::Other,
    }
}

fn global_name(global: &Global) -> Option<&str> {
    match &global.source {
        Source::Supplied(name) | Source::Activation(name) => Some(name),
        _ => global.weights().0.first().map(|named| named.name.as_str()),
    }
}

fn input(input: &Input) -> Value {
    match input {
        Input::Param(index) => json!({"param": index}),
        Input::Kernel(index) => json!({"kernel": index}),
    }
}

fn cost(Cost { kernels, launches, seconds }: Cost) -> Value {
    json!({"kernels": kernels, "launches": launches, "seconds": seconds})
}
