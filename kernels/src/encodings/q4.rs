//! The kernels for [`dsc_abi::encoding::Q4`].

use crate::int8::{IntegerCodes, ScaleType};

pub(crate) enum Q4 {}

impl IntegerCodes for Q4 {
    const CODEBOOK: Option<[i8; 16]> = Some(dsc_abi::encoding::Q4::CODEBOOK);
    const SCALE: ScaleType = ScaleType::Bf16;
}
