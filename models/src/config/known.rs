//! The keys that `[architecture]` accepts. A `config.json` may hold any others; in a `model.toml` they are slips.

/// Keys that the tokenizer's side reads.
pub(super) const TOKEN_IDS: [&str; 2] = ["bos_token_id", "eos_token_id"];

/// Keys that shape the model, or that are read in order to be refused.
const READ: &str = "
    model_type dtype torch_dtype text_config vocab_size hidden_size num_hidden_layers max_position_embeddings
    rms_norm_eps tie_word_embeddings hidden_act intermediate_size mlp_bias
    num_attention_heads num_key_value_heads head_dim attention_bias
    q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim use_mla
    n_routed_experts n_shared_experts num_experts_per_tok moe_intermediate_size first_k_dense_replace moe_layer_freq
    scoring_func topk_method n_group topk_group norm_topk_prob routed_scaling_factor
    rope_theta rope_scaling rope_parameters original_max_position_embeddings partial_rotary_factor
    rope_interleave rope_interleaved rope_traditional
    sliding_window use_sliding_window is_causal attn_logit_softcapping final_logit_softcapping
    layer_types mlp_layer_types compress_rates compress_rate_csa compress_rate_hca
    max_window_layers use_mrope dual_chunk_attention_config indexer_rope_interleave
    quantization_config compression_config quantization expert_dtype num_hash_layers
    hc_mult hc_sinkhorn_iters hc_eps o_groups o_lora_rank swiglu_limit
    compress_ratios compress_rope_theta kv_source_layer_ids index_source_layer_ids
    index_n_heads index_head_dim index_topk candidate_source_layer_id candidate_topk_blocks candidate_block_size
    engram_layer_ids engram_num_embeddings engram_max_ngram_size engram_vocab_size engram_n_heads engram_head_dim
    engram_pad_token_id engram_compressed_vocab_size";

/// Keys that real files carry and that have no effect on inference from text.
const INERT: &str = "
    _name_or_path _attn_implementation _attn_implementation_autoset _flash_attn_2_enabled architectures auto_map
    transformers_version transformers.js_config unsloth_version unsloth_fixed is_llama_config use_cache
    attention_dropout initializer_range pretraining_tp aux_loss_alpha seq_aux ep_size output_router_logits
    router_aux_loss_coef router_jitter_noise pad_token_id qk_head_dim num_nextn_predict_layers max_sequence_length
    vision_config image_token_id dspark_block_size dspark_noise_token_id dspark_target_layer_ids dspark_markov_rank
    dspark_n_routed_experts dspark_num_experts_per_tok";

/// Keys of `rope_scaling` and `rope_parameters`.
const ROPE: &str = "
    rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings
    beta_fast beta_slow mscale mscale_all_dim attention_factor attn_factor truncate
    low_freq_factor high_freq_factor mrope_section";

/// Keys of `quantization_config`.
const QUANTIZATION: &str = "quant_method fmt activation_scheme weight_block_size scale_fmt expert_dtype";

/// The keys at the top of a configuration.
pub(crate) fn top_level() -> Vec<&'static str> {
    READ.split_whitespace().chain(TOKEN_IDS).chain(INERT.split_whitespace()).collect()
}

/// The keys of the table called `name`, or `None` if its content is free.
pub(crate) fn inside(name: &str) -> Option<Vec<&'static str>> {
    match name {
        "text_config" => Some(top_level()),
        "rope_scaling" | "main" | "compress" => Some(ROPE.split_whitespace().collect()),
        // DeepSeek-V4 has a table for each of its two rotations.
        "rope_parameters" => Some(ROPE.split_whitespace().chain(["main", "compress"]).collect()),
        "quantization_config" => Some(QUANTIZATION.split_whitespace().collect()),
        _ => None,
    }
}

/// Whether `key` or `table.key` is accepted.
pub(super) fn is_known(key: &str) -> bool {
    match key.split_once('.') {
        Some((table, key)) => is_known(table) && inside(table).is_none_or(|keys| keys.contains(&key)),
        None => top_level().contains(&key),
    }
}
