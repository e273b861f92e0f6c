//! Each kind of block: its graph, the rules that fired, and the ways to cut it into kernels.

use dsc_ir::{Class, Function, Global, Inst, Op, Program, Source};
use dsc_passes::explain::{Block, Cost, Input, Origin, Placed, Way};
use dsc_passes::is_hero;
use serde::Serialize;
use serde_json::{Value, json};

use super::Step;
use super::table::Table;

/// The graphs of all blocks and kernels, and the operations that they are made of.
#[derive(Default)]
pub(super) struct Graphs {
    graphs: Table<Graph>,
    operations: Table<Operation>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Graph {
    /// For each value: the number of its operation, and then its operands.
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

/// How an operation is drawn.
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
    pub(super) fn block(&mut self, block: &Block, program: &Program, step: Step, texts: &mut Table<String>) -> Value {
        let globals = block.globals.iter().map(|id| Some(texts.number(global_name(&program.globals[id.as_ref()?.0])?)));
        json!({
            "name": block.function.name,
            "calls": block.calls,
            "graph": self.number(&block.function),
            "paramNames": globals.collect::<Vec<_>>(),
            "rules": block.saturation.fired,
            "classes": block.saturation.classes,
            "nodes": block.saturation.nodes,
            "ways": block.ways.iter().map(|way| self.way(way, step)).collect::<Value>(),
            "unfused": cost(block.unfused),
        })
    }

    pub(super) fn into_json(self) -> Value {
        json!({"graphs": self.graphs.into_items(), "operations": self.operations.into_items()})
    }

    fn way(&mut self, way: &Way, step: Step) -> Value {
        let mut kernel = |Placed { kernel, inputs, launch, work }: &Placed| {
            json!({
                "name": kernel.body.name,
                "compiled": step.calls().find(|call| call.fused == kernel).map(|call| call.compiled),
                "graph": self.number(&kernel.body),
                "inputs": inputs.iter().map(input).collect::<Value>(),
                "launch": launch,
                "seconds": work.seconds,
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
        Source::Supplied(name) => Some(name),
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
