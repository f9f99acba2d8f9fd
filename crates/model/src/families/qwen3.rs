//! Qwen3: Qwen2 with a norm on each query and key head in place of the biases.

use super::{Family, qwen2, read_attention_bias};
use crate::config::QkNorm;

pub(super) static FAMILY: Family = Family {
    architecture: "Qwen3ForCausalLM",
    model_type: "qwen3",
    dialect: &super::LLAMA_DIALECT,
    defaults: r#"{"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 32, "head_dim": 128,
        "sliding_window": 4096, "max_window_layers": 28}"#,
    configure: |keys, config| {
        (qwen2::FAMILY.configure)(keys, config)?;
        config.attention.qk_norm = Some(QkNorm::EachHead);
        read_attention_bias(keys, config)
    },
    moe: None,
};
