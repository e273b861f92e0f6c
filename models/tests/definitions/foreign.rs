//! The keys with which other tools mark their quantisations.

use serde_json::json;

use super::*;

#[test]
fn each_mark_is_refused_by_the_name_of_its_scheme() {
    let table = |table: Value| json!({"quantization_config": table});
    let mlx = json!({"group_size": 64, "bits": 4});
    for (changes, scheme) in [
        (table(json!({"quant_method": "fp8", "moe_quant_algo": "NVFP4"})), "NVFP4"),
        (table(json!({"quant_method": "modelopt", "quant_algo": "NVFP4"})), "NVFP4"),
        (json!({"quantization": {"quant_algo": "NVFP4"}}), "NVFP4"),
        (json!({"moe_quant_algo": "NVFP4"}), "NVFP4"),
        (json!({"text_config": table(json!({"quant_algo": "W4A8_AWQ"}))}), "W4A8_AWQ"),
        (
            table(json!({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"})),
            "compressed-tensors (nvfp4-pack-quantized)",
        ),
        (json!({"compression_config": {"format": "int-quantized"}}), "compressed-tensors"),
        (json!({"quantization": mlx, "quantization_config": mlx}), "MLX"),
        (table(mlx.clone()), "MLX"),
        (table(json!({"quant_method": "gptq", "bits": 4})), "gptq"),
        (table(json!({"load_in_4bit": false, "load_in_8bit": true})), "bitsandbytes"),
    ] {
        for name in ["llama", "v3-fp8", "v4", "granite-moe"] {
            let error = parse(&case(name, changes.clone())).unwrap_err();
            assert_says(error, &format!("quantised with {scheme}, which dsc does not read | use the release"));
        }
    }
}
