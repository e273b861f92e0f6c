//! How far a kernel may be from the interpreter, and how far it is.

use dsc_ir::{Format, Function, Map, Op};

/// Sums in f32, in any order, of up to some ten thousand terms of mixed sign stay a tenth of this from the exact one.
const SUMMING: f64 = 1e-4;

/// A kernel that rounds may put a number on the other side of a tie than the interpreter does, which moves that number by
/// one unit in the last place of the format. Nothing else may differ by more than summing explains.
pub(super) fn tolerance(kernel: &Function) -> f64 {
    let last_place = |format| match format {
        Format::Bf16 => 2f64.powi(-7),
        Format::F16 => 2f64.powi(-10),
        Format::F32 | Format::I32 => 0.0,
    };
    let roundings = kernel.insts().filter(|(_, inst)| matches!(inst.op, Op::Map(Map::Round(_)) | Op::Write));
    SUMMING + roundings.map(|(_, inst)| last_place(inst.ty.format)).fold(0.0, f64::max)
}

/// The largest difference, relative to the largest number in its row. Indices must be equal. `None` if `expected` has a NaN.
pub(super) fn error(actual: &[f64], expected: &[f64], row_len: usize, format: Format) -> Option<f64> {
    if expected.iter().any(|number| number.is_nan()) {
        return None;
    }
    let row_error = |(actual, expected): (&[f64], &[f64])| {
        // Masks are infinite, and an empty part of a softmax is the most negative f32: neither says how large a row is.
        let sizes = expected.iter().map(|number| number.abs()).filter(|&size| size < f32::MAX.into());
        let scale = if format.is_real() { sizes.fold(f32::MIN_POSITIVE.into(), f64::max) } else { 0.0 };
        let differences = actual.iter().zip(expected).filter(|(a, e)| a != e).map(|(a, e)| (a - e).abs() / scale);
        differences.map(|error| if error.is_nan() { f64::INFINITY } else { error }).fold(0.0, f64::max)
    };
    Some(actual.chunks(row_len).zip(expected.chunks(row_len)).map(row_error).fold(0.0, f64::max))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_is_its_own_scale() {
        assert_eq!(error(&[100.0, 1.0, 2.0, 1.5], &[100.0, 2.0, 2.0, 1.0], 2, Format::F32), Some(0.25));
    }

    #[test]
    fn sentinels_do_not_hide_a_difference() {
        let (lowest, masked) = (f32::MIN.into(), f64::NEG_INFINITY);
        assert_eq!(error(&[lowest, masked, 3.0], &[lowest, masked, 2.0], 3, Format::F32), Some(0.5));
    }

    #[test]
    fn a_wrong_index_or_a_stray_nan_is_never_close() {
        assert_eq!(error(&[1000.0, 7.0], &[1000.0, 8.0], 2, Format::I32), Some(f64::INFINITY));
        assert_eq!(error(&[f64::NAN], &[1.0], 1, Format::F32), Some(f64::INFINITY));
        assert_eq!(error(&[1.0], &[f64::NAN], 1, Format::F32), None);
    }
}
