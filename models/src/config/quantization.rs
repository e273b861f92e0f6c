//! `quantization_config`: how a checkpoint packs its matrices.

use dsc_ir::{Code, Scale, Scaled};
use serde_json::Value;

use super::ConfigError;
use super::keys::Keys;
use super::kinds::{HIDDEN, List};

/// The columns that share a scale where each row has its own: in FP4 matrices and in FP8 tables.
const ROW_GROUP: usize = 32;

/// FP8 matrices with a scale for each block.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Quantization {
    /// The rows and columns that share a scale. The columns are a multiple of 16.
    pub block: [usize; 2],
    pub scales: Scale,
    /// Whether routed experts are packed as FP4 instead. Their rows then have even lengths.
    pub fp4_experts: bool,
}

impl Quantization {
    /// The format of a table, whose rows are read one by one.
    pub(crate) const TABLE: Scaled = Scaled::by_row(Code::E4M3, Scale::E8M0, ROW_GROUP);

    /// The format of a packed matrix that is not a routed expert's.
    pub fn dense(self) -> Scaled {
        Scaled { code: Code::E4M3, scale: self.scales, rows: self.block[0], columns: self.block[1] }
    }

    /// The format of a routed expert's matrices.
    pub fn experts(self) -> Scaled {
        if self.fp4_experts { Scaled::by_row(Code::E2M1, Scale::E8M0, ROW_GROUP) } else { self.dense() }
    }

    /// Only DeepSeek's own layout, since V4, has FP4 experts and scales in one byte.
    pub(super) fn read(keys: &mut Keys, is_own_layout: bool) -> Result<Option<Self>, ConfigError> {
        const BLOCK: &str = "quantization_config.weight_block_size";
        keys.only("compression_config", Value::Null)?;
        keys.only("quantization", Value::Null)?;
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
        // V4 states the experts' type at the top level.
        let outer = keys.peek("expert_dtype").map_or(Some("fp8"), Value::as_str);
        let expert_types = &[("fp8", false), ("fp4", true)][..=usize::from(is_own_layout)];
        if !expert_types.iter().any(|&(name, _)| Some(name) == outer) {
            keys.choice("expert_dtype", expert_types, None)?;
        }
        let fp4_experts = keys.choice("quantization_config.expert_dtype", expert_types, outer)?;
        let agree = keys.peek("expert_dtype").is_none() || fp4_experts == (outer == Some("fp4"));
        keys.ensure(agree, "expert_dtype", "equal to `quantization_config.expert_dtype`")?;
        Ok(Some(Self { block, scales: if is_own_layout { scales } else { Scale::F32 }, fp4_experts }))
    }

    pub(super) fn ensure_experts_fit(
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
pub(super) fn ensure_whole_groups(keys: &Keys, key: &str, width: usize, rows: &str) -> Result<(), ConfigError> {
    let expected = format!("a multiple of {ROW_GROUP}, as {rows} have a scale for every {ROW_GROUP} columns");
    keys.ensure(width.is_multiple_of(ROW_GROUP), key, expected)
}
