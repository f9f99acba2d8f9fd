//! Llama, and the many models that borrow its class, such as SmolLM2.

use super::{Family, read_attention_bias};

pub(super) static FAMILY: Family = Family {
    architecture: "LlamaForCausalLM",
    model_type: "llama",
    dialect: &super::LLAMA_DIALECT,
    defaults: r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 2}"#,
    configure: |keys, config| {
        config.mlp_bias = keys.flag("mlp_bias")?;
        read_attention_bias(keys, config)
    },
    moe: None,
};
