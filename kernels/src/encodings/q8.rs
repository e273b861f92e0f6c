//! The kernels for [`dsc_abi::encoding::Q8`].

use crate::int8::{IntegerCodes, ScaleType};

pub(crate) enum Q8 {}

impl IntegerCodes for Q8 {
    const CODEBOOK: Option<[i8; 16]> = None;
    const SCALE: ScaleType = ScaleType::Bf16;
}
