//! The kernels for [`dsc_abi::encoding::Q8`], which are those of [`crate::int8`] for its bytes.

use crate::int8::{IntegerCodes, ScaleType};

pub(crate) enum Q8 {}

impl IntegerCodes for Q8 {
    const CODEBOOK: Option<[i8; 16]> = None;
    const SCALE: ScaleType = ScaleType::Bf16;
}
