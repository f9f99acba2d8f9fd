//! MiniMax-M2: Mixtral with a sigmoid router, norms across all queries and all keys, and half of each head rotated.

use anyhow::Result;

use super::mixtral;
use crate::blocks::{Attention, Mixture, QkNorm, Rope, RopeKeys, shared};
use crate::blueprint::{Blueprint, REMOTE_CODE};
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
    let unread_rotary_share = unread_rotary_share(keys)?;
    let with_share = keys.overridden(unread_rotary_share.map(|share| (SHARE, share.into())));
    let attention = Attention::read_with(&with_share, Some(RopeKeys::PARTIAL))?;
    let attention = attention.with_qk_norm(QkNorm::AllHeads, keys.positive("rms_norm_eps")?);
    let mixture = Mixture::read_as(keys, "intermediate_size", &mixtral::NAMES)?
        .with_sigmoid_router(keys, 0.0, BIAS)?
        .renormalizing(true);
    let blueprint = Blueprint::like_llama(keys, |_| Ok([shared(&attention), shared(&mixture)]))?;
    Ok(Blueprint { unread_rotary_share, unsaved_keys: &[REMOTE_CODE], ..blueprint })
}

/// MiniMax's own code rotates `rotary_dim` values. transformers reads only the share, which a saved config has too.
fn unread_rotary_share(keys: &Keys) -> Result<Option<f64>> {
    let Some(rotated) = keys.optional_size("rotary_dim", MAX_HEAD_SIZE)? else { return Ok(None) };
    let (share, mut is_written) = (rotated as f64 / keys.size("head_dim", MAX_HEAD_SIZE)? as f64, false);
    for written in Rope::parameters(keys)?.iter().chain([keys]) {
        match written.optional_positive(SHARE)? {
            Some(other) if other != share => {
                return Err(
                    written.fault(SHARE, &format!("is {other}, but rotary_dim comes to {share}; make them equal"))
                );
            }
            same => is_written |= same.is_some(),
        }
    }
    Ok((!is_written).then_some(share))
}
