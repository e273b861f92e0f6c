//! Compares the float conversions that generated code does by hand with the `half` crate.

use std::sync::Arc;

use dsc_driver::compile::compile;
use dsc_ir::{Format, Map, ProgramBuilder, TokenDim};
use dsc_runtime::{Segment, Weights};

use crate::support::{DEFAULT, session};

/// Every finite number of `format`, each tie between two of them, and the f32 on both sides of each tie.
fn hard_cases(format: Format) -> Vec<f32> {
    let codes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let numbers = format.decode(&codes);
    let ties = numbers.windows(2).map(|pair| ((pair[0] + pair[1]) / 2.0) as f32);
    let around = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]);
    let beyond = [65519.9, 65520.0, -65520.0, 1e10, f32::MAX, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    numbers
        .iter()
        .map(|&number| number as f32)
        .chain(around)
        .filter(|number| number.is_finite())
        .chain(beyond)
        .collect()
}

#[test]
fn rounding_to_16_bits_is_exact() {
    // Logits must be finite, so the program reports an infinity and a NaN as numbers that rounding cannot give.
    const INFINITE: f32 = f32::MAX;
    const NOT_A_NUMBER: f32 = 0.1;
    for format in [Format::F16, Format::Bf16] {
        let inputs = hard_cases(format);
        let mut builder = ProgramBuilder::default();
        let [rounded] = builder.call("round", |block| {
            let zero = block.positions().map(Map::Round(Format::F32)).restrict(TokenDim::Outputs);
            [(block.constant(inputs.iter().copied()) - zero).map(Map::Round(format))]
        });
        let [logits] = builder.call("report", |block| {
            let x = block.import(rounded);
            let clamped =
                block.map(Map::Min, &[block.map(Map::Max, &[x, block.scalar(-INFINITE)]), block.scalar(INFINITE)]);
            [block.map(Map::Where, &[block.map(Map::AtLeast, &[x, x]), clamped, block.scalar(NOT_A_NUMBER)])]
        });
        let executable = compile(&builder.finish(logits), DEFAULT).unwrap();
        let mut session = session(executable, Arc::new(Weights::random(&[], 0, Vec::new()).unwrap()));
        let sequence = session.open().unwrap();
        let outputs = session.step(&[Segment { sequence, tokens: &[0], outputs: 1 }]).unwrap();

        assert_eq!(outputs.len(), inputs.len());
        for (&input, &output) in inputs.iter().zip(outputs) {
            let expected = if input.is_nan() { NOT_A_NUMBER } else { format.round(input.into()) as f32 };
            assert_eq!(output, expected.clamp(-INFINITE, INFINITE), "{input:e} to {format}");
        }
    }
}
