//! Qwen2-MoE (and Qwen1.5-MoE): Qwen2 with experts in some layers, beside a shared expert behind a sigmoid gate.

use anyhow::Result;

use super::qwen2;
use crate::blocks::{Attention, Mixture, Mlp, SharedBlock, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(Family::new("Qwen2MoeForCausalLM", "qwen2_moe", describe).with_defaults(
    r#"{"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 16, "qkv_bias": true,
        "sliding_window": 4096, "max_window_layers": 28, "num_experts": 60, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "router_aux_loss_coef": 0.001}"#
));

fn describe(keys: &Keys) -> Result<Blueprint> {
    let attention = Attention::read(keys)?.with_qkv_bias(keys.flag("qkv_bias")?);
    let windows = qwen2::windows(keys, |layer, limit| layer.is_multiple_of(2) && layer < limit)?;
    let mixture = with_gated_shared_expert(keys, routed(keys)?)?;
    Blueprint::like_llama(keys, |layer| {
        Ok([shared(&attention.clone().with_window(windows[layer])), feed_forward(keys, layer, &mixture)?])
    })
}

pub(super) fn routed(keys: &Keys) -> Result<Mixture> {
    Ok(Mixture::read(keys, "moe_intermediate_size")?.renormalizing(keys.flag("norm_topk_prob")?))
}

pub(super) fn with_gated_shared_expert(keys: &Keys, mixture: Mixture) -> Result<Mixture> {
    let expert = Mlp::read(keys, "shared_expert_intermediate_size")?;
    let expert = expert.stored_as("mlp.shared_expert", &["gate_proj", "up_proj"], "down_proj");
    Ok(mixture.with_shared_expert(expert).with_shared_gate("mlp.shared_expert_gate.weight"))
}

/// Every `decoder_sparse_step`-th layer has experts, unless `mlp_only_layers` lists it.
pub(super) fn feed_forward(keys: &Keys, layer: usize, mixture: &Mixture) -> Result<SharedBlock> {
    let step = keys.optional_size("decoder_sparse_step", i32::MAX as usize)?.unwrap_or(1);
    let dense: Vec<usize> = keys.get("mlp_only_layers")?.unwrap_or_default();
    let is_sparse = (layer + 1).is_multiple_of(step) && !dense.contains(&layer);
    Ok(if is_sparse { shared(mixture) } else { shared(&Mlp::read(keys, "intermediate_size")?) })
}
