//! Mixtral: Mistral with experts in every layer.

use anyhow::Result;

use super::mistral;
use crate::blocks::{Attention, Mixture, MixtureNames, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(Family::new("MixtralForCausalLM", "mixtral", describe).with_defaults(
    r#"{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "eos_token_id": 2, "rope_theta": 1e6,
        "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001}"#
));

pub(super) const NAMES: MixtureNames = MixtureNames {
    count_key: "num_local_experts",
    router: ["block_sparse_moe.gate.weight", "mlp.gate.weight"],
    gate_up: &[
        &["block_sparse_moe.experts.*.w1.weight", "block_sparse_moe.experts.*.w3.weight"],
        &["mlp.experts.gate_up_proj"],
    ],
    down: &["block_sparse_moe.experts.*.w2.weight", "mlp.experts.down_proj"],
    ..MixtureNames::USUAL
};

fn describe(keys: &Keys) -> Result<Blueprint> {
    let attention = Attention::read(keys)?.with_window(mistral::window(keys)?);
    let mixture = Mixture::read_as(keys, "intermediate_size", &NAMES)?;
    Blueprint::like_llama(keys, |_| Ok([shared(&attention), shared(&mixture)]))
}
