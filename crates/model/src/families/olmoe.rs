//! OLMoE: experts in every layer, and one norm over all the queries and one over all the keys.

use super::{Family, qwen2_moe, read_attention_bias, read_experts};
use crate::config::QkNorm;

pub(super) static FAMILY: Family = Family {
    architecture: "OlmoeForCausalLM",
    model_type: "olmoe",
    dialect: &super::LLAMA_DIALECT,
    defaults: r#"{"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "pad_token_id": 1, "eos_token_id": 50279,
        "num_experts": 64, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.01}"#,
    configure: |keys, config| {
        keys.require("clip_qkv", &[])?;
        config.attention.qk_norm = Some(QkNorm::AllHeads);
        read_experts(keys, config, "intermediate_size")?.renormalize = keys.flag("norm_topk_prob")?;
        read_attention_bias(keys, config)
    },
    moe: Some(&qwen2_moe::ROUTED_NAMES),
};
