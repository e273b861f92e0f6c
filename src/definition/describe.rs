//! What reports and messages say about a definition.

use std::collections::BTreeSet;

use dsc_ir::{Class, Format, Function, Global, Op, Scaled};
use dsc_models::manifest::WeightFormat;
use dsc_runtime::abi::Quantized;

use super::{Definition, Placement};

impl Definition {
    /// How its weights are held, as `--weights` spells it.
    pub fn weight_format(&self) -> WeightFormat {
        match self.recipe.weights {
            None => WeightFormat::Native,
            Some(Quantized::Q8) => WeightFormat::Q8,
            Some(Quantized::Q4) => WeightFormat::Q4,
        }
    }

    /// What the inputs of its projections are rounded to, in words.
    pub fn activation_formats(&self) -> String {
        let rounds_to_bytes = |block: &Function| block.insts().any(|(_, inst)| inst.op == Op::Quantize(Scaled::BYTES));
        let program = self.whole_program();
        let takes_bytes = |global: &Global| match (global.ty.class, global.ty.format, &global.ty.shape[..]) {
            (Class::Stack(_), Format::Scaled(scaled), &[_, rows, len]) => scaled.takes_bytes([rows, len]),
            _ => false,
        };
        let on_host =
            self.recipe.experts == Placement::Host { byte_inputs: true } && program.globals.iter().any(takes_bytes);
        let bytes = if on_host || program.blocks.iter().any(rounds_to_bytes) { "int8 and " } else { "" };
        format!("{bytes}{}", self.numerics().activations)
    }

    /// How its caches hold real numbers, in words.
    pub fn cache_formats(&self) -> String {
        let packed_bits = |global: &Global| match (global.ty.class, global.ty.format) {
            (Class::Cache(_), Format::Scaled(scaled)) => Some(scaled.code.bits()),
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
        if self.layout().tp == 1 {
            return Vec::new();
        }
        let program = self.whole_program();
        dsc_passes::undivided(&program, self.ir_layout())
            .into_iter()
            .map(|global| (global.weights().0[0].name.clone(), global.ty.bytes() as u64))
            .collect()
    }
}
