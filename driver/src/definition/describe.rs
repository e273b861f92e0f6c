//! What reports and messages say about a definition.

use std::collections::BTreeSet;

use dsc_ir::{Class, Encoding, Function, Global, Op, Rounding};
use dsc_models::manifest::WeightFormat;
use dsc_passes::Experts;

use super::Definition;

impl Definition {
    /// How the model's weights are held, as `--weights` spells it.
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

    /// The weights that every rank of a group holds whole only because they do not divide, and their bytes.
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
}
