//! LFM2 and LFM2-MoE: gated short convolutions in most layers, and attention with query-key norms in the rest.

use anyhow::Result;

use crate::blocks::{
    Attention, AttentionNames, Mixture, MixtureNames, Mlp, Norm, QkNorm, SharedBlock, ShortConvolution, shared,
};
use crate::blueprint::{Blueprint, REMOTE_CODE};
use crate::family::Family;
use crate::keys::{Keys, MAX_INTERMEDIATE};
use crate::register_family;

register_family!(Family::new("Lfm2ForCausalLM", "lfm2", dense).with_defaults(DEFAULTS));
register_family!(Family::new("Lfm2MoeForCausalLM", "lfm2_moe", sparse).with_defaults(DEFAULTS));

const DEFAULTS: &str = r#"{"max_position_embeddings": 128000, "norm_eps": 1e-5, "eos_token_id": 2, "pad_token_id": 0,
    "tie_word_embeddings": true, "rope_theta": 1e6, "num_key_value_heads": 8, "conv_L_cache": 3,
    "block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": true, "num_dense_layers": 2,
    "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792, "use_expert_bias": true,
    "norm_topk_prob": true}"#;
const ATTENTION: AttentionNames =
    AttentionNames { parent: "self_attn", output: "out_proj", qk_norms: ["q_layernorm", "k_layernorm"] };
const NAMES: MixtureNames = MixtureNames {
    count_key: "num_experts",
    router: ["feed_forward.gate.weight"; 2],
    gate_up: &[
        &["feed_forward.experts.*.w1.weight", "feed_forward.experts.*.w3.weight"],
        &["feed_forward.experts.gate_up_proj"],
    ],
    down: &["feed_forward.experts.*.w2.weight", "feed_forward.experts.down_proj"],
    ..MixtureNames::USUAL
};

fn dense(keys: &Keys) -> Result<Blueprint> {
    let key = keys.first_written(["block_ff_dim", "intermediate_size"]);
    let mut width = keys.size(key, MAX_INTERMEDIATE)?;
    if keys.flag("block_auto_adjust_ff_dim")? {
        width = 2 * width / 3;
        if let Some(multiplier) = keys.optional_positive("block_ffn_dim_multiplier")? {
            let scaled = ((multiplier * width as f64) as usize).min(2 * MAX_INTERMEDIATE);
            width = scaled.next_multiple_of(keys.size("block_multiple_of", MAX_INTERMEDIATE)?);
        }
    }
    if !(1..=MAX_INTERMEDIATE).contains(&width) {
        return Err(keys.fault(key, &format!("comes to {width}; it must be from 1 to {MAX_INTERMEDIATE}")));
    }
    let mlp = mlp(Mlp::new(keys.hidden()?, width));
    describe(keys, |_| Ok(mlp.clone()))
}

fn sparse(keys: &Keys) -> Result<Blueprint> {
    let bias: &[_] = if keys.flag("use_expert_bias")? { &["feed_forward.expert_bias"] } else { &[] };
    let mixture = Mixture::read_as(keys, "moe_intermediate_size", &NAMES)?.with_sigmoid_router(keys, 1e-6, bias)?;
    let dense_layers = keys.get("num_dense_layers")?.unwrap_or(0);
    describe(keys, |layer| {
        Ok(if layer < dense_layers { mlp(Mlp::read(keys, "intermediate_size")?) } else { shared(&mixture) })
    })
}

fn mlp(mlp: Mlp) -> SharedBlock {
    shared(&mlp.stored_as("feed_forward", &["w1", "w3"], "w2"))
}

fn describe(keys: &Keys, feed_forward: impl Fn(usize) -> Result<SharedBlock>) -> Result<Blueprint> {
    let attention = Attention::read(keys)?.with_qk_norm(QkNorm::EachHead, keys.positive("norm_eps")?);
    let (attention, convolution) = (attention.stored_as(ATTENTION), ShortConvolution::read(keys)?);
    let listed = keys.get::<Vec<usize>>("full_attn_idxs")?;
    let attends = keys.attention_layers(&["conv"], |layer| listed.as_ref().is_none_or(|all| all.contains(&layer)))?;
    let modules = ["operator_norm", "ffn_norm", "model.embedding_norm"];
    let blueprint = Blueprint::of_pairs(keys, &Norm::read(keys, "norm_eps")?, modules, |layer| {
        Ok([if attends[layer] { shared(&attention) } else { shared(&convolution) }, feed_forward(layer)?])
    })?;
    Ok(Blueprint { tied: keys.get("tie_embedding")?, unsaved_keys: &["tie_embedding", REMOTE_CODE], ..blueprint })
}
