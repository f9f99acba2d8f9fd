//! Mistral: Llama with a sliding window.

use super::{Family, read_sliding_window};

pub(super) static FAMILY: Family = Family {
    architecture: "MistralForCausalLM",
    model_type: "mistral",
    dialect: &super::LLAMA_DIALECT,
    defaults: r#"{"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "eos_token_id": 2,
        "num_key_value_heads": 8, "sliding_window": 4096}"#,
    configure: |keys, config| {
        // With this key, transformers loads another class, in which only some layers slide.
        keys.require("layer_types", &[])?;
        read_sliding_window(keys, config, |_| true)
    },
    moe: None,
};
