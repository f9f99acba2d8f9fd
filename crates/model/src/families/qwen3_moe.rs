//! Qwen3-MoE: Qwen3's attention with Qwen2-MoE's experts, less the shared one.

use anyhow::Result;

use super::{mistral, qwen2_moe, qwen3};
use crate::blocks::shared;
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(Family::new("Qwen3MoeForCausalLM", "qwen3_moe", describe).with_defaults(
    r#"{"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 4, "sliding_window": 4096,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "router_aux_loss_coef": 0.001}"#
));

fn describe(keys: &Keys) -> Result<Blueprint> {
    let window = if keys.flag("use_sliding_window")? { mistral::window(keys)? } else { None };
    let (attention, mixture) = (qwen3::attention(keys)?.with_window(window), qwen2_moe::routed(keys)?);
    Blueprint::like_llama(keys, |layer| Ok([shared(&attention), qwen2_moe::feed_forward(keys, layer, &mixture)?]))
}
