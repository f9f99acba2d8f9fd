//! OpenMoE, as ColossalAI defines it: a Llama with unscaled attention and a three-way gate, and in every few layers
//! experts with a capacity, followed by an extra MLP.

use anyhow::Result;

use crate::blocks::{Attention, CapacityMixture, Norm, TripleMlp, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::{Keys, MAX_INTERMEDIATE};
use crate::register_family;

register_family!(Family::new("OpenMoeForCausalLM", "llama", describe).borrowing_its_model_type().with_defaults(
    r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 1, "router_topk": 2,
        "router_capacity_factor_train": 1.25, "router_capacity_factor_eval": 2.0, "router_min_capacity": 4,
        "router_drop_tks": true, "router_aux_loss_factor": 0.01, "router_z_loss_factor": 0.0001,
        "label_smoothing": 0.001, "z_loss_factor": 0.01}"#
));

fn describe(keys: &Keys) -> Result<Blueprint> {
    keys.require("hidden_act", &["swiglu".into()])?;
    keys.require("mlp_gated", &[true.into()])?;
    let (attention, norm) = (Attention::read(keys)?.with_scale(1.0), Norm::read(keys, "rms_norm_eps")?);
    let (hidden, intermediate) = (keys.hidden()?, keys.size("intermediate_size", MAX_INTERMEDIATE)?);
    let mlp = |name| TripleMlp { hidden, intermediate, name };
    let mixture = CapacityMixture::read(keys, mlp("experts"))?;
    let interval = keys.size("moe_layer_interval", keys.layer_count()?)?;
    let modules = ["input_layernorm", "post_attention_layernorm", "model.norm"];
    let mut blueprint = Blueprint::of_pairs(keys, &norm, modules, |layer| {
        let is_sparse = (layer + 1).is_multiple_of(interval);
        Ok([shared(&attention), if is_sparse { shared(&mixture) } else { shared(&mlp("mlp")) }])
    })?;
    for layer in blueprint.layers.iter_mut().filter(|layer| layer.is_sparse()) {
        layer.0.push((norm.named("extra_norm", "pre_extra_mlp_layernorm"), shared(&mlp("extra_mlp"))).into());
    }
    let factor = |key| keys.positive_unless_zero(key).map(|factor| factor.unwrap_or(0.0) as f32);
    if factor("label_smoothing")? >= 1.0 {
        return Err(keys.fault("label_smoothing", "must be below 1"));
    }
    Ok(Blueprint { label_smoothing: factor("label_smoothing")?, z_loss: factor("z_loss_factor")?, ..blueprint })
}
