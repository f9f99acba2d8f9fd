//! MiniMax-M2: Mixtral with a sigmoid router, norms across all queries and all keys, and half of each head rotated.

use anyhow::Result;

use super::mixtral;
use crate::blocks::{Attention, Mixture, QkNorm, Rope, RopeKeys, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::{Keys, MAX_HEAD_SIZE};
use crate::register_family;

register_family!(Family::new("MiniMaxM2ForCausalLM", "minimax_m2", describe).with_defaults(
    r#"{"max_position_embeddings": 196608, "rms_norm_eps": 1e-6, "eos_token_id": 200020, "rope_theta": 5e6,
        "num_key_value_heads": 8, "head_dim": 128, "num_local_experts": 256, "num_experts_per_tok": 8}"#
));

const BIAS: &[&str] = &["block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"];
const SHARE: &str = "partial_rotary_factor";

fn describe(keys: &Keys) -> Result<Blueprint> {
    keys.require("scoring_func", &["sigmoid".into()])?;
    let attention = Attention::read_with(&with_rotary_share(keys)?, Some(RopeKeys::PARTIAL))?;
    let attention = attention.with_qk_norm(QkNorm::AllHeads, keys.positive("rms_norm_eps")?);
    let mixture = Mixture::read_as(keys, "intermediate_size", &mixtral::NAMES)?
        .with_sigmoid_router(keys, 0.0, BIAS)?
        .renormalizing(true);
    Blueprint::like_llama(keys, |_| Ok([shared(&attention), shared(&mixture)]))
}

/// MiniMax's own code rotates `rotary_dim` values. transformers reads only the share, which a saved config has too.
fn with_rotary_share(keys: &Keys) -> Result<Keys> {
    let Some(rotated) = keys.optional_size("rotary_dim", MAX_HEAD_SIZE)? else { return Ok(keys.clone()) };
    let share = rotated as f64 / keys.size("head_dim", MAX_HEAD_SIZE)? as f64;
    for written in Rope::parameters(keys)?.iter().chain([keys]) {
        if let Some(other) = written.optional_positive(SHARE)?.filter(|&other| other != share) {
            return Err(written.fault(SHARE, &format!("is {other}, but rotary_dim comes to {share}; make them equal")));
        }
    }
    Ok(keys.overridden([(SHARE, share.into())]))
}
