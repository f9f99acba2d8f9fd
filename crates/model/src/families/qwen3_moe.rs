//! Qwen3-MoE: Qwen3's attention with Qwen2-MoE's experts, less the shared one.

use super::{Family, qwen2_moe, read_attention_bias, read_experts, read_sliding_window};
use crate::config::QkNorm;

pub(super) static FAMILY: Family = Family {
    architecture: "Qwen3MoeForCausalLM",
    model_type: "qwen3_moe",
    dialect: &super::LLAMA_DIALECT,
    defaults: r#"{"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 4,
        "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "router_aux_loss_coef": 0.001}"#,
    configure: |keys, config| {
        config.attention.qk_norm = Some(QkNorm::EachHead);
        read_attention_bias(keys, config)?;
        read_experts(keys, config, "moe_intermediate_size")?.renormalize = keys.flag("norm_topk_prob")?;
        qwen2_moe::read_dense_layers(keys, config)?;
        let slides = keys.flag("use_sliding_window")?;
        read_sliding_window(keys, config, |_| slides)
    },
    moe: Some(&qwen2_moe::ROUTED_NAMES),
};
