//! The kernels for [`dsc_abi::encoding::Q4`], which are those of [`crate::int8`] for its nibbles.

use crate::int8::{IntegerCodes, ScaleType};

pub(crate) enum Q4 {}

impl IntegerCodes for Q4 {
    const CODEBOOK: Option<[i8; 16]> = Some(dsc_abi::encoding::Q4::CODEBOOK);
    const SCALE: ScaleType = ScaleType::Bf16;
}
