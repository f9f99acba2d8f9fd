//! Dense Granite: Llama with multipliers on the embeddings, the scores, each block and the logits.

use anyhow::Result;

use crate::blocks::{Attention, Mlp, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(
    Family::new("GraniteForCausalLM", "granite", describe)
        .with_defaults(r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 2}"#)
);

fn describe(keys: &Keys) -> Result<Blueprint> {
    let attention = scaled_attention(keys, Attention::read(keys)?)?;
    let mlp = Mlp::read(keys, "intermediate_size")?.with_bias(keys.flag("mlp_bias")?);
    with_multipliers(keys, Blueprint::like_llama(keys, |_| Ok([shared(&attention), shared(&mlp)]))?)
}

pub(super) fn scaled_attention(keys: &Keys, attention: Attention) -> Result<Attention> {
    Ok(attention.with_bias(keys.flag("attention_bias")?).with_scale(multiplier(keys, "attention_multiplier")?))
}

pub(super) fn with_multipliers(keys: &Keys, mut blueprint: Blueprint) -> Result<Blueprint> {
    blueprint.embedding_scale = multiplier(keys, "embedding_multiplier")?;
    blueprint.noise_scale = blueprint.embedding_scale;
    blueprint.branch_scale = multiplier(keys, "residual_multiplier")?;
    blueprint.logit_scale = multiplier(keys, "logits_scaling")?.recip();
    Ok(blueprint)
}

fn multiplier(keys: &Keys, key: &str) -> Result<f32> {
    Ok(keys.optional_positive(key)?.unwrap_or(1.0) as f32)
}
