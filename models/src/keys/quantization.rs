//! `quantization_config`: how a checkpoint quantises its matrices.

use dsc_ir::{BlockFloat, Code, Scale};
use serde_json::Value;

use super::ConfigError;
use super::Keys;
use super::kinds::{HIDDEN, List};

pub(super) const KEYS: &str = "quantization_config compression_config quantization expert_dtype";

/// The keys of `quantization_config`. The last needs no reading, as the tensors show which are not quantised.
pub(super) const TABLE_KEYS: &str =
    "quant_method fmt activation_scheme weight_block_size scale_fmt expert_dtype modules_to_not_convert";

/// The number of columns that share a scale in a row of an FP4 matrix or of an FP8 lookup table.
const ROW_GROUP: usize = 32;

/// A checkpoint's quantisation: FP8 matrices with a scale for each block, and perhaps FP4 experts.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Quantization {
    /// The rows and columns that share a scale. The columns are a multiple of 16.
    pub block: [usize; 2],
    pub scales: Scale,
    /// Whether routed experts are FP4 instead. Their rows then have even lengths.
    pub fp4_experts: bool,
}

impl Quantization {
    /// The format of a table, whose rows are read one by one.
    pub(crate) const TABLE: BlockFloat = BlockFloat::by_row(Code::E4M3, Scale::E8M0, ROW_GROUP);

    /// The format of a quantised matrix that is not a routed expert's.
    pub fn dense(self) -> BlockFloat {
        BlockFloat { code: Code::E4M3, scale: self.scales, rows: self.block[0], columns: self.block[1] }
    }

    /// The format of a routed expert's matrices.
    pub fn experts(self) -> BlockFloat {
        if self.fp4_experts { BlockFloat::by_row(Code::E2M1, Scale::E8M0, ROW_GROUP) } else { self.dense() }
    }

    /// Reads `quantization_config`. FP4 experts and scales of one byte are accepted only if the family
    /// `has_microscaling`.
    pub(crate) fn read(keys: &mut Keys, has_microscaling: bool) -> Result<Option<Self>, ConfigError> {
        const BLOCK: &str = "quantization_config.weight_block_size";
        let Some(table) = keys.peek("quantization_config") else { return Ok(None) };
        keys.ensure(table.is_object(), "quantization_config", "a table of keys")?;
        keys.choice("quantization_config.quant_method", &[("fp8", ())], None)?;
        keys.only("quantization_config.fmt", "e4m3")?;
        keys.only("quantization_config.activation_scheme", "dynamic")?;

        let block = match keys.assume(BLOCK, List(HIDDEN), vec![128, 128])?[..] {
            [rows, columns] if columns.is_multiple_of(16) => [rows, columns],
            _ => return Err(keys.invalid(BLOCK, "[rows, columns], with the columns a multiple of 16".to_owned())),
        };
        let scales = keys.choice(
            "quantization_config.scale_fmt",
            &[("ue8m0", Scale::E8M0), ("float", Scale::F32)],
            Some("float"),
        )?;
        // Some releases state the experts' type at the top level.
        let outer = keys.peek("expert_dtype").map_or(Some("fp8"), Value::as_str);
        let expert_types = &[("fp8", false), ("fp4", true)][..=usize::from(has_microscaling)];
        if !expert_types.iter().any(|&(name, _)| Some(name) == outer) {
            keys.choice("expert_dtype", expert_types, None)?;
        }
        let fp4_experts = keys.choice("quantization_config.expert_dtype", expert_types, outer)?;
        let agree = keys.peek("expert_dtype").is_none() || fp4_experts == (outer == Some("fp4"));
        keys.ensure(agree, "expert_dtype", "equal to `quantization_config.expert_dtype`")?;
        Ok(Some(Self { block, scales: if has_microscaling { scales } else { Scale::F32 }, fp4_experts }))
    }

    /// Refuses FP4 experts whose rows would end in a partial group.
    pub(crate) fn ensure_experts_fit(
        this: Option<Self>,
        keys: &Keys,
        hidden: usize,
        width: usize,
    ) -> Result<(), ConfigError> {
        if this.is_some_and(|quantization| quantization.fp4_experts) {
            ensure_whole_groups(keys, "hidden_size", hidden, "FP4 experts")?;
            ensure_whole_groups(keys, "moe_intermediate_size", width, "FP4 experts")?;
        }
        Ok(())
    }
}

/// Refuses `key` unless its `width` is a whole number of the groups in which `rows` are scaled.
pub(crate) fn ensure_whole_groups(keys: &Keys, key: &str, width: usize, rows: &str) -> Result<(), ConfigError> {
    let expected = format!("a multiple of {ROW_GROUP}, as {rows} have a scale for every {ROW_GROUP} columns");
    keys.ensure(width.is_multiple_of(ROW_GROUP), key, expected)
}
