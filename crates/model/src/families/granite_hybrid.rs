//! Granite 4: GraniteMoeShared with Mamba-2 in most layers. With no experts, only the shared one remains.

use anyhow::Result;

use super::{granite, granite_moe};
use crate::blocks::{Attention, Mamba, MambaShape, Mixture, RopeKeys, count_key, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::{Keys, MAX_HEAD_SIZE, MAX_HEADS};
use crate::register_family;

register_family!(Family::new("GraniteMoeHybridForCausalLM", "granitemoehybrid", describe).with_defaults(
    r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 2, "num_local_experts": 8,
        "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001, "shared_intermediate_size": 1024,
        "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2}"#
));

fn describe(keys: &Keys) -> Result<Blueprint> {
    let is_rotary = keys.get::<String>("position_embedding_type")?.is_some_and(|kind| kind == "rope");
    let attention = Attention::read_with(keys, is_rotary.then_some(RopeKeys::WHOLE_HEADS))?;
    let (attention, mlp) = (granite::scaled_attention(keys, attention)?, granite_moe::shared_mlp(keys)?);
    let feed_forward = match keys.get(count_key(keys, &granite_moe::NAMES))? {
        Some(0usize) | None => shared(&mlp),
        _ => shared(&Mixture::read_as(keys, "intermediate_size", &granite_moe::NAMES)?.with_shared_expert(mlp)),
    };
    let attends = keys.attention_layers(&["linear_attention", "mamba"], |_| false)?;
    let blocks = |layer: usize| {
        Ok([if attends[layer] { shared(&attention) } else { shared(&mamba(keys)?) }, feed_forward.clone()])
    };
    granite::with_multipliers(keys, Blueprint::like_llama(keys, blocks)?)
}

fn mamba(keys: &Keys) -> Result<Mamba> {
    let (heads, width) = (keys.size("mamba_n_heads", MAX_HEADS)?, keys.size("mamba_expand", 64)? * keys.hidden()?);
    if !width.is_multiple_of(heads) || width / heads > MAX_HEAD_SIZE {
        let problem = format!("is {heads}; it must cut {width} columns into equal heads of at most {MAX_HEAD_SIZE}");
        return Err(keys.fault("mamba_n_heads", &problem));
    }
    keys.require("mamba_d_head", &["auto".into(), (width / heads).into()])?;
    let shape = MambaShape {
        parent: "mamba",
        groups: "mamba_n_groups",
        state_size: "mamba_d_state",
        taps: "mamba_d_conv",
        convolution_bias: "mamba_conv_bias",
        projection_bias: "mamba_proj_bias",
        epsilon: "rms_norm_eps",
        heads: [heads, width / heads],
        norms_each_group: false,
    };
    Mamba::read(keys, &shape)
}
