//! gpt-oss: attention with sinks, in a short window every other layer, and experts with biases and a clamped activation.

use anyhow::Result;
use flashover_slots::ExpertActivation;

use super::mistral;
use crate::blocks::{Attention, Mixture, MixtureNames, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(Family::new("GptOssForCausalLM", "gpt_oss", describe).with_defaults(
    r#"{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "head_dim": 64, "num_key_value_heads": 8,
        "attention_bias": true, "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4,
        "router_aux_loss_coef": 0.001, "rope_theta": 150000.0, "rope_parameters": {"rope_type": "yarn", "factor": 32.0,
        "beta_fast": 32.0, "beta_slow": 1.0, "truncate": false, "original_max_position_embeddings": 4096}}"#
));

const NAMES: MixtureNames = MixtureNames {
    count_key: "num_local_experts",
    router: ["mlp.router.weight"; 2],
    is_transposed: true,
    ..MixtureNames::STACKED
};

fn describe(keys: &Keys) -> Result<Blueprint> {
    keys.require("swiglu_limit", &[7.into(), 7.0.into()])?;
    let attention = Attention::read(keys)?.with_bias(keys.flag("attention_bias")?).with_sinks();
    let mut mixture = Mixture::read_as(keys, "intermediate_size", &NAMES)?
        .with_activation(ExpertActivation::ClampedSwiGlu)
        .with_biases();
    mixture.router.has_bias = true;
    let (slides, window) = (keys.sliding_layers(2)?, mistral::window(keys)?);
    Blueprint::like_llama(keys, |layer| {
        Ok([shared(&attention.clone().with_window(window.filter(|_| slides[layer]))), shared(&mixture)])
    })
}
