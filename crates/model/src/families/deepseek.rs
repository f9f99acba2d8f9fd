//! DeepSeek-V2 and V3, with Moonlight and Kimi K2: latent attention, dense layers first, and many small experts beside
//! shared ones.

use anyhow::Result;

use crate::blocks::{LatentAttention, Mixture, MixtureNames, Mlp, RopeKeys, SharedBlock, shared};
use crate::blueprint::{Blueprint, REMOTE_CODE};
use crate::family::Family;
use crate::keys::{Keys, MAX_EXPERTS, MAX_INTERMEDIATE, MAX_LAYERS};
use crate::register_family;

register_family!(Family::new("DeepseekV2ForCausalLM", "deepseek_v2", version_2).with_defaults(
    r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 2, "kv_lora_rank": 512,
        "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 64,
        "n_shared_experts": 2, "topk_method": "greedy"}"#
));
register_family!(
    Family::new("DeepseekV3ForCausalLM", "deepseek_v3", version_3).also_typed(&["kimi_k2"]).with_defaults(
        r#"{"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "eos_token_id": 1, "kv_lora_rank": 512,
        "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5,
        "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3, "norm_topk_prob": true,
        "num_nextn_predict_layers": 1}"#
    )
);

const NAMES: MixtureNames = MixtureNames { count_key: "n_routed_experts", ..MixtureNames::USUAL };
pub(super) const WIDTH: &str = "moe_intermediate_size";

fn version_2(keys: &Keys) -> Result<Blueprint> {
    const METHOD: &str = "topk_method";
    keys.require(METHOD, &["greedy".into(), "group_limited_greedy".into()])?;
    keys.require("scoring_func", &["softmax".into()])?;
    // transformers ignores these, and DeepSeek's own code does not.
    keys.require("norm_topk_prob", &[false.into()])?;
    keys.require("rope_interleave", &[true.into()])?;
    keys.require("mlp_bias", &[false.into()])?;
    let mut mixture = Mixture::read_as(keys, WIDTH, &NAMES)?.renormalizing(false);
    mixture.router.read_scale(keys)?;
    if keys.get::<String>(METHOD)?.is_some_and(|method| method != "greedy") {
        mixture.router.read_groups(keys)?;
    }
    describe(keys, latent_attention(keys)?, mixture, dense_first(keys)?)
}

fn version_3(keys: &Keys) -> Result<Blueprint> {
    describe(keys, latent_attention(keys)?, sigmoid_mixture(keys)?, dense_first(keys)?)
}

pub(super) fn latent_attention(keys: &Keys) -> Result<SharedBlock> {
    Ok(shared(&LatentAttention::read(keys, RopeKeys::WHOLE_HEADS)?))
}

pub(super) fn sigmoid_mixture(keys: &Keys) -> Result<Mixture> {
    keys.require("scoring_func", &["sigmoid".into()])?;
    let mut mixture = Mixture::read_as(keys, WIDTH, &NAMES)?.with_sigmoid_router(
        keys,
        1e-20,
        &["mlp.gate.e_score_correction_bias"],
    )?;
    mixture.router.read_groups(keys).map(|()| mixture)
}

/// Whether each layer has experts.
pub(super) fn dense_first(keys: &Keys) -> Result<Vec<bool>> {
    keys.require("moe_layer_freq", &[1.into()])?;
    let dense = keys.get("first_k_dense_replace")?.unwrap_or(0);
    Ok((0..keys.layer_count()?).map(|layer| layer >= dense).collect())
}

/// It adds the shared experts to `mixture`, and carries the layers past the last, which predict further tokens.
pub(super) fn describe(
    keys: &Keys,
    attention: SharedBlock,
    mut mixture: Mixture,
    is_sparse: Vec<bool>,
) -> Result<Blueprint> {
    const SHARED: &str = "n_shared_experts";
    if keys.get(SHARED)?.is_some_and(|count: usize| count > 0) {
        let expert = Mlp::new(keys.hidden()?, keys.size(SHARED, MAX_EXPERTS)? * keys.size(WIDTH, MAX_INTERMEDIATE)?);
        mixture =
            mixture.with_shared_expert(expert.stored_as("mlp.shared_experts", &["gate_proj", "up_proj"], "down_proj"));
    }
    let blueprint = Blueprint::like_llama(keys, |layer| {
        Ok([
            attention.clone(),
            if is_sparse[layer] { shared(&mixture) } else { shared(&Mlp::read(keys, "intermediate_size")?) },
        ])
    })?;
    let predicting =
        keys.get(keys.first_written(["num_mtp_layers", "num_nextn_predict_layers"]))?.unwrap_or(0).min(MAX_LAYERS);
    let unused_tensors = (is_sparse.len()..).take(predicting).map(|layer| format!("model.layers.{layer}.")).collect();
    Ok(Blueprint { unused_tensors, unsaved_keys: &[REMOTE_CODE], ..blueprint })
}
