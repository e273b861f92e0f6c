//! Recognises checkpoints that other tools have quantised, rearranged or adapted, so that they are refused by name.
//!
//! A tool leaves its mark in a file of its own, in the names of tensors or in a header's metadata. Marks in
//! `config.json` are for the reader of that file to find.

use std::path::Path;

use serde_json::Value;

use crate::{CheckpointError, mapped};

const ADAPTER: &str = "adapter_config.json";
const MODELOPT: &str = "hf_quant_config.json";
const GPTQ: &str = "quantize_config.json";
const AWQ: &str = "quant_config.json";

/// The files that [`refuse_marker_files`] looks for.
pub const MARKER_FILES: [&str; 4] = [ADAPTER, MODELOPT, GPTQ, AWQ];

/// A part of a tensor's name that follows a dot, and the scheme that writes it. Schemes share some parts, such as
/// `scales` and `weight_scale`, so the first row that matches any tensor wins.
const NAME_PARTS: [(&str, &str); 18] = [
    ("weight_scale_2", "NVFP4"),
    ("weight_global_scale", "compressed-tensors (NVFP4)"),
    ("weight_packed", "compressed-tensors"),
    ("qweight", "AWQ or GPTQ"),
    ("absmax", "bitsandbytes"),
    ("SCB", "bitsandbytes"),
    ("gate_up_proj_blocks", "MXFP4"),
    ("q_invperm", "EXL2"),
    ("trellis", "EXL3"),
    ("W_q", "HQQ"),
    ("codebooks", "AQLM"),
    ("_data", "Quanto"),
    ("scales", "MLX"),
    ("biases", "MLX"),
    ("switch_mlp", "MLX"),
    ("embed_q", "MLX"),
    ("weight_scale", "compressed-tensors or ModelOpt (FP8 or INT8, scaled by tensor or by row)"),
    ("lora_A", "a PEFT adapter (LoRA)"),
];

/// The schemes that free text about quantisation may name.
const SCHEMES: [&str; 7] = ["NVFP4", "MXFP4", "compressed-tensors", "AWQ", "GPTQ", "bitsandbytes", "MLX"];

/// Refuses a folder with a file which says that its weights are not to be used as they are. It needs no weights.
pub fn refuse_marker_files(dir: &Path) -> Result<(), CheckpointError> {
    for name in MARKER_FILES {
        let file = dir.join(name);
        if file.symlink_metadata().is_err() {
            continue;
        }
        let scheme = match name {
            ADAPTER => return Err(CheckpointError::Adapter { file }),
            MODELOPT => modelopt_scheme(&String::from_utf8_lossy(&mapped::map(&file)?)),
            _ => Some("AWQ or GPTQ".to_owned()),
        };
        if let Some(scheme) = scheme {
            return Err(CheckpointError::ForeignScheme { file, sign: "is present".to_owned(), scheme });
        }
    }
    Ok(())
}

/// The scheme in an `hf_quant_config.json`, unless it leaves the weights plain or in FP8 with block scales.
fn modelopt_scheme(text: &str) -> Option<String> {
    let json: Option<Value> = serde_json::from_str(text.trim_start_matches('\u{FEFF}')).ok();
    let algorithm = json.as_ref().and_then(|json| json.pointer("/quantization/quant_algo").or(json.get("quant_algo")));
    match (algorithm, scheme_in(text)) {
        (Some(Value::Null), _) => None,
        (_, Some(scheme)) => Some(scheme.to_owned()),
        (Some(Value::String(name)), None) => {
            (name != "FP8_BLOCK_SCALES").then(|| format!("ModelOpt ({})", name.escape_debug()))
        }
        _ => Some("ModelOpt".to_owned()),
    }
}

/// Refuses the tensors that `file` holds or lists if their `names` are those of another tool.
pub(crate) fn refuse_names<'n>(file: &Path, names: impl Iterator<Item = &'n str>) -> Result<(), CheckpointError> {
    let row = |part: &str| NAME_PARTS.iter().position(|(known, _)| *known == part);
    let marked = names.filter_map(|name| Some((name.split('.').skip(1).filter_map(row).min()?, name))).min();
    marked.map_or(Ok(()), |(row, name)| {
        let (sign, scheme) = (format!("has the tensor `{name}`"), NAME_PARTS[row].1.to_owned());
        Err(CheckpointError::ForeignScheme { file: file.to_owned(), sign, scheme })
    })
}

/// Refuses `file` if its header's `metadata` has an entry about quantisation that names another tool's scheme.
pub(crate) fn refuse_metadata(file: &Path, metadata: &Value) -> Result<(), CheckpointError> {
    let entries = metadata.as_object().into_iter().flatten();
    let mut about_quantization = entries.filter(|(key, _)| key.contains("quant"));
    let marked = about_quantization.find_map(|(key, value)| Some((key, scheme_in(&value.to_string())?)));
    marked.map_or(Ok(()), |(key, scheme)| {
        let sign = format!("has `{}` in its metadata", key.escape_debug());
        Err(CheckpointError::ForeignScheme { file: file.to_owned(), sign, scheme: scheme.to_owned() })
    })
}

fn scheme_in(text: &str) -> Option<&'static str> {
    let text = text.to_lowercase();
    SCHEMES.into_iter().find(|scheme| text.contains(&scheme.to_lowercase()))
}
