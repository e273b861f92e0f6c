//! Generates random inputs for a bare block, which has tensors as inputs in place of tokens.

use dsc_ir::{Class, Format, Program, Source};

/// The bound of random integers. In a block with experts, the number of experts is the bound instead.
const USUAL_RANGE: usize = 64;

/// The name and the bytes of each input of `program`, for this many `rows`. Real numbers are uniform, with a variance
/// of one.
pub(super) fn made_up(program: &Program, rows: usize) -> Vec<(String, Vec<u8>)> {
    let stacks = program.globals.iter().filter(|global| matches!(global.ty.class, Class::Stack(_)));
    let range = stacks.map(|stack| stack.ty.shape[0]).min().unwrap_or(USUAL_RANGE) as u32;
    let input = |global: &dsc_ir::Global| {
        let Source::Activation(name) = &global.source else { return None };
        let mut noise = vec![0; size_of::<u32>() * rows * global.ty.elements()];
        blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut noise);
        let mut bytes = Vec::with_capacity(rows * global.ty.bytes());
        for bits in noise.as_chunks().0.iter().copied().map(u32::from_le_bytes) {
            let real = 3f32.sqrt() * (bits.cast_signed() as f32 / i32::MAX as f32);
            match global.ty.format {
                Format::F32 => bytes.extend(real.to_le_bytes()),
                Format::F16 => bytes.extend(half::f16::from_f32(real).to_le_bytes()),
                Format::Bf16 => bytes.extend(half::bf16::from_f32(real).to_le_bytes()),
                Format::I32 => bytes.extend((bits % range).to_le_bytes()),
                Format::I64 => bytes.extend(u64::from(bits % range).to_le_bytes()),
                Format::Encoded(_) => unreachable!("no activation is encoded"),
            }
        }
        Some((name.clone(), bytes))
    };
    program.globals.iter().filter_map(input).collect()
}
