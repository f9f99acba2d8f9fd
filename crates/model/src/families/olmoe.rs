//! OLMoE: experts in every layer, and one norm over all the queries and one over all the keys.

use anyhow::Result;

use crate::blocks::{Attention, Mixture, QkNorm, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(Family::new("OlmoeForCausalLM", "olmoe", describe).with_defaults(
    r#"{"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "pad_token_id": 1, "eos_token_id": 50279,
        "num_experts": 64, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.01}"#
));

fn describe(keys: &Keys) -> Result<Blueprint> {
    keys.require("clip_qkv", &[])?;
    let attention = Attention::read(keys)?.with_bias(keys.flag("attention_bias")?);
    let attention = attention.with_qk_norm(QkNorm::AllHeads, keys.positive("rms_norm_eps")?);
    let mixture = Mixture::read(keys, "intermediate_size")?.renormalizing(keys.flag("norm_topk_prob")?);
    Blueprint::like_llama(keys, |_| Ok([shared(&attention), shared(&mixture)]))
}
