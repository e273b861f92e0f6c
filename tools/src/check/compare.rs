//! Measures how far a kernel's results are from the interpreter's, and works out how far they may be.

use std::collections::BTreeSet;
use std::fmt;

use dsc_ir::interp::{Data, Step};
use dsc_ir::{Attend, BlockFloat, Class, Format, Function, Inst, Map, Op, Products, Rounding, Sets, Type, Value, View};

/// The relative error allowed for the order of summation. Sums in f32, in any order, of up to some ten thousand terms
/// of mixed sign stay within a tenth of this.
const SUMMING: f64 = 1e-4;

/// Differences from the interpreter, each relative to the largest number of its row.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Deviation {
    pub largest: f64,
    pub mean: f64,
}

impl Deviation {
    /// The tolerance for a `result` of `kernel`.
    ///
    /// A kernel that rounds may put a number on the other side of a tie than the interpreter does, which moves that
    /// number by one unit in the last place of the format. That is rare, whereas a fault moves most numbers, so the
    /// mean is held to a small part of that unit. Nothing else may differ by more than summing explains.
    ///
    /// The unit of an encoded format would hide most faults. So none is allowed for an encoded result, which is judged
    /// by the numbers before their encoding, or for a quantisation that leads to indices, whose ties are tried both
    /// ways.
    pub(super) fn allowed(kernel: &Function, result: Value) -> Self {
        let last = source(kernel, result);
        let mut ancestors = BTreeSet::from([packing(&kernel[last]).map_or(last, |(_, operand)| operand)]);
        let mut unit: f64 = 0.0;
        while let Some(value) = ancestors.pop_last() {
            ancestors.extend(&kernel[value].operands);
            unit = unit.max(match rounding(&kernel[value]) {
                Some(Coarse::Float(format)) => 2f64.powi(if format == Format::Bf16 { -7 } else { -10 }),
                Some(Coarse::Blocks(_)) if kernel[result].ty.format.is_integer() => 0.0,
                Some(Coarse::Blocks(Rounding::BlockFloat(format))) => 2f64.powi(-format.code.mantissa_bits()),
                Some(Coarse::Blocks(Rounding::Int8)) => 2f64.powi(-7),
                None => 0.0,
            });
        }
        Self { largest: SUMMING + unit, mean: SUMMING + unit / 32.0 }
    }

    /// The deviation of one row, or `None` if `expected` has a NaN. Indices must be equal.
    pub(super) fn between(actual: &[f64], expected: &[f64], format: Format) -> Option<Self> {
        if expected.iter().any(|number| number.is_nan()) {
            return None;
        }
        let (size, mut deviation) = (if format.is_integer() { 0.0 } else { size(expected) }, Self::default());
        for error in actual.iter().zip(expected).map(|(&actual, &expected)| distance(actual, expected, size)) {
            deviation.largest = deviation.largest.max(error);
            deviation.mean += error / expected.len() as f64;
        }
        Some(deviation)
    }

    /// The fraction of `limit` that this deviation uses up.
    pub(super) fn share_of(self, limit: Self) -> f64 {
        (self.largest / limit.largest).max(self.mean / limit.mean)
    }

    pub(super) fn exceeds(self, limit: Self) -> bool {
        self.share_of(limit) > 1.0
    }
}

impl fmt::Display for Deviation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:.1e} (mean {:.1e})", self.largest, self.mean))
    }
}

/// The largest magnitude in `numbers`. Masks are infinite, and an empty part of a softmax is the lowest f32: neither
/// counts.
pub(super) fn size(numbers: &[f64]) -> f64 {
    let sizes = numbers.iter().map(|number| number.abs()).filter(|&size| size < f32::MAX.into());
    sizes.fold(f32::MIN_POSITIVE.into(), f64::max)
}

/// The distance between `a` and `b`, relative to `size`. It is never NaN.
pub(super) fn distance(a: f64, b: f64, size: f64) -> f64 {
    if a == b { 0.0 } else { Some((a - b).abs() / size).filter(|error| !error.is_nan()).unwrap_or(f64::INFINITY) }
}

/// The value that `value` is a reshape of, or else `value` itself.
pub(super) fn source(kernel: &Function, value: Value) -> Value {
    match kernel[value].op {
        Op::View(View::Reshape(_)) => source(kernel, kernel[value].operands[0]),
        _ => value,
    }
}

/// A rounding that is coarser than f32.
pub(super) enum Coarse {
    /// Rounding to f16 or bf16.
    Float(Format),
    Blocks(Rounding),
}

/// The format that `inst` rounds to, if that is coarser than f32.
pub(super) fn rounding(inst: &Inst) -> Option<Coarse> {
    match (&inst.op, inst.ty.format) {
        (Op::Map(Map::Round(_)) | Op::Write, format @ (Format::F16 | Format::Bf16)) => Some(Coarse::Float(format)),
        (Op::Write, format) => format.block_float().map(|format| Coarse::Blocks(format.into())),
        (Op::Attend(Attend { products, .. }) | Op::AttendSets(Sets { products, .. }), _) => match products {
            Products::F32 => None,
            // Products in int16 have about the same error as those in f16.
            Products::F16 | Products::Int16 => Some(Coarse::Float(Format::F16)),
        },
        (&Op::Quantize(rounding), _) => Some(Coarse::Blocks(rounding)),
        _ => None,
    }
}

/// The format and the operand of `inst`, if it rounds a value to a block float.
pub(super) fn packing(inst: &Inst) -> Option<(BlockFloat, Value)> {
    let Coarse::Blocks(Rounding::BlockFloat(format)) = rounding(inst)? else { return None };
    Some((format, *inst.operands.last()?))
}

/// Splits a result into its numbered rows. The rows of a KV cache are the entries that this step stores, and a sort is
/// one row.
pub(super) fn rows_of(ty: &Type, data: &Data, step: &Step) -> Vec<(usize, Vec<f64>)> {
    // An i64 is carried in the bits of an f64, which may be those of a NaN.
    let halves = |number: &f64| [number.to_bits() >> 32, number.to_bits() & 0xffff_ffff].map(|half| half as f64);
    let comparable =
        |row: &[f64]| if ty.format == Format::I64 { row.iter().flat_map(halves).collect() } else { row.to_vec() };
    match (data, ty.class) {
        (Data::Groups(sorted), _) => {
            vec![(0, sorted.starts.iter().chain(&sorted.slots).map(|&index| index as f64).collect())]
        }
        (Data::Cache(cached), Class::Cache(cache)) => {
            let stored =
                step.rows(cache.written).into_iter().enumerate().filter(|(_, token)| cache.keep.stores(token.position));
            stored.map(|(row, token)| (row, comparable(&cached.get(token.sequence, token.position)))).collect()
        }
        _ => data.numbers().chunks(ty.elements()).map(comparable).enumerate().collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(actual: &[f64], expected: &[f64], format: Format) -> Option<f64> {
        Deviation::between(actual, expected, format).map(|deviation| deviation.largest)
    }

    #[test]
    fn sentinels_do_not_hide_a_difference() {
        let (lowest, masked) = (f32::MIN.into(), f64::NEG_INFINITY);
        assert_eq!(error(&[lowest, masked, 3.0], &[lowest, masked, 2.0], Format::F32), Some(0.5));
    }

    #[test]
    fn a_wrong_index_or_a_stray_nan_is_never_close() {
        assert_eq!(error(&[1000.0, 7.0], &[1000.0, 8.0], Format::I32), Some(f64::INFINITY));
        assert_eq!(error(&[f64::NAN], &[1.0], Format::F32), Some(f64::INFINITY));
        assert_eq!(error(&[1.0], &[f64::NAN], Format::F32), None);
    }
}
