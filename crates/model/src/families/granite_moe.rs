//! GraniteMoe: Granite with experts in every layer, stacked in two tensors. GraniteMoeShared adds a shared expert.

use anyhow::Result;

use super::granite;
use crate::blocks::{Attention, Mixture, MixtureNames, Mlp, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(
    Family::new("GraniteMoeForCausalLM", "granitemoe", |keys| describe(keys, false)).with_defaults(DEFAULTS)
);
register_family!(
    Family::new("GraniteMoeSharedForCausalLM", "granitemoeshared", |keys| describe(keys, true)).with_defaults(DEFAULTS)
);

const DEFAULTS: &str = r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 2,
    "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001}"#;
const SHARED_WIDTH: &str = "shared_intermediate_size";

pub(super) const NAMES: MixtureNames = MixtureNames {
    count_key: "num_local_experts",
    router: ["block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
    gate_up: &[&["block_sparse_moe.input_linear.weight"], &["block_sparse_moe.experts.gate_up_proj"]],
    down: &["block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"],
    ..MixtureNames::USUAL
};

fn describe(keys: &Keys, may_share: bool) -> Result<Blueprint> {
    let attention = granite::scaled_attention(keys, Attention::read(keys)?)?;
    let mut mixture = Mixture::read_as(keys, "intermediate_size", &NAMES)?;
    if may_share && keys.get(SHARED_WIDTH)?.unwrap_or(0usize) > 0 {
        mixture = mixture.with_shared_expert(shared_mlp(keys)?);
    }
    granite::with_multipliers(keys, Blueprint::like_llama(keys, |_| Ok([shared(&attention), shared(&mixture)]))?)
}

pub(super) fn shared_mlp(keys: &Keys) -> Result<Mlp> {
    Ok(Mlp::read(keys, SHARED_WIDTH)?.stored_as("shared_mlp", &["input_linear"], "output_linear"))
}
