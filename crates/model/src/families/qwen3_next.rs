//! Qwen3-Next: Qwen2-MoE in which most layers have gated DeltaNet, and the rest gated attention.

use anyhow::Result;

use super::qwen2_moe;
use crate::blocks::{Attention, DeltaNet, Norm, RopeKeys, SharedBlock, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::{Keys, MAX_LAYERS};
use crate::register_family;

register_family!(Family::new("Qwen3NextForCausalLM", "qwen3_next", describe).with_defaults(
    r#"{"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 2, "head_dim": 256,
        "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts": 512,
        "num_experts_per_tok": 10, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "norm_topk_prob": true, "router_aux_loss_coef": 0.001}"#
));

fn describe(keys: &Keys) -> Result<Blueprint> {
    let mixture = qwen2_moe::with_gated_shared_expert(keys, qwen2_moe::routed(keys)?)?;
    let feed_forward = |layer| qwen2_moe::feed_forward(keys, layer, &mixture);
    let mut blueprint = hybrid(keys, &DeltaNet::read(keys, true)?, RopeKeys::PARTIAL, feed_forward)?;
    blueprint.names.carried = &["mtp."];
    Ok(blueprint)
}

pub(super) fn hybrid(
    keys: &Keys,
    delta_net: &DeltaNet,
    rope: RopeKeys,
    feed_forward: impl Fn(usize) -> Result<SharedBlock>,
) -> Result<Blueprint> {
    let attention = Attention::read_with(keys, Some(rope))?.with_bias(keys.flag("attention_bias")?);
    let attention = attention.with_offset_qk_norm(keys.positive("rms_norm_eps")?).with_output_gate();
    let interval = keys.optional_size("full_attention_interval", MAX_LAYERS)?.unwrap_or(4);
    let attends = keys.attention_layers(&["linear_attention"], |layer| (layer + 1).is_multiple_of(interval))?;
    Blueprint::like_llama_with(keys, &Norm::read(keys, "rms_norm_eps")?.offset_by_one(), |layer| {
        Ok([if attends[layer] { shared(&attention) } else { shared(delta_net) }, feed_forward(layer)?])
    })
}
