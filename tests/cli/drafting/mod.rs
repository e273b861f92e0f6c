//! Tests speculative decoding: the drafters' logits, that replies do not change, and what the commands say.

mod commands;
mod numbers;
mod reference;
mod sameness;

use safetensors::Dtype;
use serde_json::json;

use crate::sandbox::{Sandbox, Tensor};

/// The name of the checkpoint that [`Sandbox::with_v4_dspark`] makes.
const V4_DSPARK: &str = "v4-dspark";

impl Sandbox {
    /// The miniature V4 with DSpark in place of its MTP layer, put together from the tensors that it has.
    fn with_v4_dspark() -> Self {
        let sandbox = Self::with(&[]);
        sandbox.copy("v4", V4_DSPARK);
        sandbox.edit_json(&format!("{V4_DSPARK}/config.json"), |config| {
            config["dspark_block_size"] = json!(4);
            config["dspark_noise_token_id"] = json!(300);
            config["dspark_markov_rank"] = json!(96);
            config["dspark_target_layer_ids"] = json!([1, 3]);
        });
        sandbox.edit_tensors(V4_DSPARK, |all| {
            for (name, tensor) in all.clone() {
                let Some(part) = name.strip_prefix("mtp.0.") else { continue };
                all.insert(format!("mtp.1.{part}"), all.get(&format!("layers.3.{part}")).cloned().unwrap_or(tensor));
            }
            let joined = |[one, other]: [&Tensor; 2], dtype, shape: &[usize]| Tensor {
                dtype,
                shape: shape.to_vec(),
                data: [&one.data[..], &other.data].concat(),
            };
            let both = |part: &str| ["e_proj", "h_proj"].map(|name| &all[&format!("mtp.0.{name}.{part}")]);
            let norms = ["enorm", "hnorm"].map(|name| &all[&format!("mtp.0.{name}.weight")]);
            let added = [
                ("mtp.0.main_proj.weight", joined(both("weight"), Dtype::F8_E4M3, &[96, 192])),
                ("mtp.0.main_proj.scale", joined(both("scale"), Dtype::F8_E8M0, &[1, 2])),
                ("mtp.0.main_norm.weight", norms[0].clone()),
                ("mtp.1.markov_head.markov_w1.weight", all["head.weight"].clone()),
                ("mtp.1.markov_head.markov_w2.weight", all["embed.weight"].clone()),
                ("mtp.1.confidence_head.proj.weight", joined(norms, Dtype::BF16, &[1, 192])),
            ];
            all.extend(added.map(|(name, tensor)| (name.to_owned(), tensor)));
            all.retain(|name, _| !["e_proj", "h_proj", "enorm", "hnorm"].iter().any(|part| name.contains(part)));
        });
        sandbox
    }
}
