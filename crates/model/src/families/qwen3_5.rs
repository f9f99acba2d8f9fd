//! Qwen3.5, dense and with experts: Qwen3-Next with other projections, published beside a vision tower.

use anyhow::Result;

use super::{qwen2_moe, qwen3_next};
use crate::blocks::{DeltaNet, Mixture, MixtureNames, Mlp, RopeKeys, SharedBlock, shared};
use crate::blueprint::{Blueprint, Names};
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(
    Family::new("Qwen3_5ForConditionalGeneration", "qwen3_5", |keys| describe(
        keys,
        dense(keys)?,
        Names::BESIDE_A_TOWER
    ))
    .with_defaults(DEFAULTS)
    .multimodal()
);
register_family!(
    Family::new("Qwen3_5ForCausalLM", "qwen3_5_text", |keys| describe(keys, dense(keys)?, Names::WITHOUT_ITS_TOWER))
        .with_defaults(DEFAULTS)
);
register_family!(
    Family::new("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", |keys| describe(
        keys,
        sparse(keys)?,
        Names::BESIDE_A_TOWER
    ))
    .with_defaults(DEFAULTS)
    .multimodal()
);
register_family!(
    Family::new("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", |keys| describe(
        keys,
        sparse(keys)?,
        Names::WITHOUT_ITS_TOWER
    ))
    .with_defaults(DEFAULTS)
);

const DEFAULTS: &str = r#"{"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "head_dim": 256,
    "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    "router_aux_loss_coef": 0.001}"#;

/// They are published stacked.
const NAMES: MixtureNames = {
    let MixtureNames { gate_up, down, .. } = MixtureNames::USUAL;
    MixtureNames {
        gate_up: &[gate_up[1], gate_up[0], gate_up[1]],
        down: &[down[1], down[0], down[1]],
        ..MixtureNames::USUAL
    }
};

fn dense(keys: &Keys) -> Result<SharedBlock> {
    Ok(shared(&Mlp::read(keys, "intermediate_size")?))
}

fn sparse(keys: &Keys) -> Result<SharedBlock> {
    Ok(shared(&qwen2_moe::with_gated_shared_expert(keys, Mixture::read_as(keys, "moe_intermediate_size", &NAMES)?)?))
}

fn describe(keys: &Keys, feed_forward: SharedBlock, roots: &'static [&'static str]) -> Result<Blueprint> {
    // On text, the three axes of its multimodal rotation all have the token's position, so it is the plain one.
    let rope = RopeKeys::PARTIAL.as_written();
    let mut blueprint = qwen3_next::hybrid(keys, &DeltaNet::read(keys, false)?, rope, |_| Ok(feed_forward.clone()))?;
    blueprint.names = blueprint.names.under(roots);
    blueprint.names.carried = &["model.visual.", "mtp."];
    Ok(blueprint)
}
