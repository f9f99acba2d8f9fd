//! Qwen3: Qwen2 with a norm on each query and key head in place of the biases.

use anyhow::Result;

use super::qwen2;
use crate::blocks::{Attention, QkNorm};
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(
    Family::new("Qwen3ForCausalLM", "qwen3", |keys| qwen2::describe(keys, attention(keys)?)).with_defaults(
        r#"{"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 32, "head_dim": 128,
        "sliding_window": 4096, "max_window_layers": 28}"#
    )
);

pub(super) fn attention(keys: &Keys) -> Result<Attention> {
    let attention = Attention::read(keys)?.with_bias(keys.flag("attention_bias")?);
    Ok(attention.with_qk_norm(QkNorm::EachHead, keys.positive("rms_norm_eps")?))
}
