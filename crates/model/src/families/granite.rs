//! Dense Granite: Llama with four multipliers.

use anyhow::Result;

use super::{Family, read_attention_bias};
use crate::config::{Config, Keys};

pub(super) static FAMILY: Family = Family {
    architecture: "GraniteForCausalLM",
    model_type: "granite",
    dialect: &super::LLAMA_DIALECT,
    defaults: r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 2}"#,
    configure: |keys, config| {
        config.mlp_bias = keys.flag("mlp_bias")?;
        read_attention_bias(keys, config)?;
        read_multipliers(keys, config)
    },
    moe: None,
};

pub(super) fn read_multipliers(keys: &Keys, config: &mut Config) -> Result<()> {
    let multiplier = |key| anyhow::Ok(keys.optional_positive(key)?.unwrap_or(1.0) as f32);
    config.embedding_scale = multiplier("embedding_multiplier")?;
    config.attention.scale = multiplier("attention_multiplier")?;
    config.branch_scale = multiplier("residual_multiplier")?;
    config.logit_scale = multiplier("logits_scaling")?.recip();
    Ok(())
}
