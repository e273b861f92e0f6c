//! `quantization_config`: how a checkpoint packs its matrices.

use serde_json::Value;

use super::ConfigError;
use super::keys::{HIDDEN, Keys, List};

/// The columns that share a scale where each row has its own: in FP4 matrices and in FP8 tables.
const ROW_GROUP: usize = 32;

/// FP8 matrices with a scale for each block.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Quantization {
    /// The rows and columns that share a scale. The columns are a multiple of 16.
    pub block: [usize; 2],
    pub scales: ScaleType,
    /// Whether routed experts are packed as FP4 instead. Their rows then have even lengths.
    pub fp4_experts: bool,
}

/// How the checkpoint stores a scale.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ScaleType {
    E8M0,
    F32,
}

impl Quantization {
    pub(super) fn read(keys: &mut Keys) -> Result<Option<Self>, ConfigError> {
        const BLOCK: &str = "quantization_config.weight_block_size";
        keys.only("compression_config", Value::Null)?;
        keys.only("quantization", Value::Null)?;
        let Some(table) = keys.peek("quantization_config") else { return Ok(None) };
        keys.ensure(table.is_object(), "quantization_config", "a table of keys")?;
        keys.choice("quantization_config.quant_method", &[("fp8", ())], None)?;
        keys.only("quantization_config.fmt", "e4m3")?;
        keys.only("quantization_config.activation_scheme", "dynamic")?;

        let block = match keys.required(BLOCK, List(HIDDEN))?[..] {
            [rows, columns] if columns.is_multiple_of(16) => [rows, columns],
            _ => return Err(keys.invalid(BLOCK, "[rows, columns], with the columns a multiple of 16".to_owned())),
        };
        let scale_types = [("ue8m0", ScaleType::E8M0), ("float", ScaleType::F32)];
        let expert_types = [("fp4", true), ("fp8", false)];
        Ok(Some(Self {
            block,
            scales: keys.choice("quantization_config.scale_fmt", &scale_types, Some("float"))?,
            fp4_experts: keys.choice("quantization_config.expert_dtype", &expert_types, Some("fp8"))?,
        }))
    }
}

/// Refuses `key` unless its `width` is a whole number of the groups in which `rows` are scaled.
pub(super) fn ensure_whole_groups(keys: &Keys, key: &str, width: usize, rows: &str) -> Result<(), ConfigError> {
    let expected = format!("a multiple of {ROW_GROUP}, as {rows} have a scale for every {ROW_GROUP} columns");
    keys.ensure(width.is_multiple_of(ROW_GROUP), key, expected)
}
