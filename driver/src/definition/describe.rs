//! Facts about a definition that reports, messages and the choice of a placement need.

use std::collections::BTreeSet;

use dsc_ir::{Class, Encoding, Function, Global, Op, Rounding, Source};
use dsc_models::manifest::{ExpertPlacement, WeightFormat};
use dsc_passes::Experts;

use super::Definition;

impl Definition {
    /// The format of the model's weights, as `--weights` spells it.
    pub fn weight_format(&self) -> WeightFormat {
        let named = |encoding: Encoding| encoding.to_string().parse().expect("each quantizer has a flag's value");
        self.recipe.numerics.weights.map_or(WeightFormat::Native, named)
    }

    /// The formats that the inputs of the model's matmuls are rounded to, in words.
    pub fn activation_formats(&self) -> String {
        if self.written().is_some() {
            return "the IR's own".to_owned();
        }
        let rounds_to_int8 = |block: &Function| block.insts().any(|(_, inst)| inst.op == Op::Quantize(Rounding::Int8));
        let program = self.whole_program();
        let takes_int8 = |global: &Global| matches!(global.ty.class, Class::Stack(_)) && global.ty.takes_int8();
        let on_host =
            self.recipe.passes.experts == Experts::Host { int8_inputs: true } && program.globals.iter().any(takes_int8);
        let bytes = if on_host || program.blocks.iter().any(rounds_to_int8) { "int8 and " } else { "" };
        format!("{bytes}{}", self.numerics().activations)
    }

    /// The formats of the model's KV caches, in words.
    pub fn cache_formats(&self) -> String {
        if self.written().is_some() {
            return "the IR's own".to_owned();
        }
        let packed_bits = |global: &Global| match (global.ty.class, global.ty.format.block_float()) {
            (Class::Cache(_), Some(format)) => Some(format.code.bits()),
            _ => None,
        };
        let packed: BTreeSet<_> = self.whole_program().globals.iter().filter_map(packed_bits).collect();
        if packed.is_empty() {
            return self.numerics().cache.to_string();
        }
        packed.iter().rev().map(|bits| format!("fp{bits}")).collect::<Vec<_>>().join(" and ")
    }

    /// The shape of one token's residual state after each layer.
    pub fn layer_shapes(&self) -> Vec<Vec<usize>> {
        let program = self.program();
        program.layers.iter().map(|&state| program.type_of(state).expect("a built program").shape.clone()).collect()
    }

    /// The name and the bytes of each weight that tensor parallelism has to replicate, because it does not divide among
    /// the ranks.
    pub fn undivided(&self) -> Vec<(String, u64)> {
        if self.layout().tp == 1 || self.written().is_some() {
            return Vec::new();
        }
        let program = self.whole_program();
        dsc_passes::undivided(&program, self.layout())
            .into_iter()
            .map(|global| (global.weights().0[0].name.clone(), global.ty.bytes() as u64))
            .collect()
    }

    /// Whether the model has routed experts.
    pub fn has_experts(&self) -> bool {
        self.whole_program().globals.iter().any(|global| matches!(global.ty.class, Class::Stack(_)))
    }

    /// The bytes of all the model's weights.
    pub fn weight_bytes(&self) -> u64 {
        let program = self.whole_program();
        program.globals.iter().filter(|it| !it.weights().0.is_empty()).map(|it| it.ty.bytes() as u64).sum()
    }

    /// The bytes of weights that a rank's GPUs certainly have to hold. It is 0 if the host runs layers, as any of the
    /// weights may then be there.
    pub(crate) fn least_device_bytes(&self) -> u64 {
        let has_layers = self.split().is_some_and(|split| split.counts().next() != Some(0));
        let is_held = |global: &&Global| !has_layers && !global.weights().0.is_empty() && !self.leaves_to_host(global);
        self.program().globals.iter().filter(is_held).map(|global| global.ty.bytes() as u64).sum()
    }

    /// Whether `global` stays in the host's memory even if a GPU runs its layer.
    pub(crate) fn leaves_to_host(&self, global: &Global) -> bool {
        match global.source {
            Source::SparseTable(_) => true,
            Source::Stack(_) => self.experts() == ExpertPlacement::Host,
            _ => false,
        }
    }
}
