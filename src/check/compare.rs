//! How far a kernel may be from the interpreter, and how far it is.

use std::fmt;

use dsc_ir::{Format, Function, Map, Op};

/// Sums in f32, in any order, of up to some ten thousand terms of mixed sign stay a tenth of this from the exact one.
const SUMMING: f64 = 1e-4;

/// Differences from the interpreter, each relative to the largest number of its row.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Deviation {
    pub largest: f64,
    pub mean: f64,
}

impl Deviation {
    /// What `kernel` is allowed.
    ///
    /// A kernel that rounds may put a number on the other side of a tie than the interpreter does, which moves that
    /// number by one unit in the last place of the format. That is rare, whereas a fault moves most numbers, so the
    /// mean is held to a small part of that unit. Nothing else may differ by more than summing explains.
    pub(super) fn allowed(kernel: &Function) -> Self {
        let last_place = |format| match format {
            Format::Bf16 => 2f64.powi(-7),
            Format::F16 => 2f64.powi(-10),
            Format::Scaled(scaled) => 2f64.powi(-scaled.code.mantissa_bits()),
            Format::F32 | Format::I32 | Format::I64 => 0.0,
        };
        let roundings = kernel.insts().filter_map(|(_, inst)| match inst.op {
            Op::Map(Map::Round(_)) | Op::Write => Some(inst.ty.format),
            Op::Quantize(scaled) => Some(Format::Scaled(scaled)),
            _ => None,
        });
        let unit = roundings.map(last_place).fold(0.0, f64::max);
        Self { largest: SUMMING + unit, mean: SUMMING + unit / 32.0 }
    }

    /// Indices must be equal. `None` if `expected` has a NaN.
    pub(super) fn between(actual: &[f64], expected: &[f64], row_len: usize, format: Format) -> Option<Self> {
        if expected.iter().any(|number| number.is_nan()) {
            return None;
        }
        let mut deviation = Self::default();
        for (actual_row, row) in actual.chunks(row_len).zip(expected.chunks(row_len)) {
            // Masks are infinite, and an empty part of a softmax is the lowest f32: neither says how large a row is.
            let sizes = row.iter().map(|number| number.abs()).filter(|&size| size < f32::MAX.into());
            let scale = if !format.is_integer() { sizes.fold(f32::MIN_POSITIVE.into(), f64::max) } else { 0.0 };
            for (a, e) in actual_row.iter().zip(row).filter(|(a, e)| a != e) {
                let error = Some((a - e).abs() / scale).filter(|error| !error.is_nan()).unwrap_or(f64::INFINITY);
                deviation.largest = deviation.largest.max(error);
                deviation.mean += error / expected.len() as f64;
            }
        }
        Some(deviation)
    }

    pub(super) fn max(self, other: Self) -> Self {
        Self { largest: self.largest.max(other.largest), mean: self.mean.max(other.mean) }
    }

    pub(super) fn exceeds(self, limit: Self) -> bool {
        self.largest > limit.largest || self.mean > limit.mean
    }
}

impl fmt::Display for Deviation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:.1e} (mean {:.1e})", self.largest, self.mean))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(actual: &[f64], expected: &[f64], row_len: usize, format: Format) -> Option<f64> {
        Deviation::between(actual, expected, row_len, format).map(|deviation| deviation.largest)
    }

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
