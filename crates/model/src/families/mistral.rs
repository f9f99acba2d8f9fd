//! Mistral: Llama with a sliding window.

use anyhow::Result;

use crate::blocks::{Attention, Mlp, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(Family::new("MistralForCausalLM", "mistral", describe).with_defaults(DEFAULTS));

pub(super) const DEFAULTS: &str = r#"{"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "eos_token_id": 2,
    "num_key_value_heads": 8, "sliding_window": 4096}"#;

pub(super) fn describe(keys: &Keys) -> Result<Blueprint> {
    // With this key, transformers loads another class, in which only some layers slide.
    keys.require("layer_types", &[])?;
    let (attention, mlp) = (Attention::read(keys)?.with_window(window(keys)?), Mlp::read(keys, "intermediate_size")?);
    Blueprint::like_llama(keys, |_| Ok([shared(&attention), shared(&mlp)]))
}

pub(super) fn window(keys: &Keys) -> Result<Option<usize>> {
    keys.optional_size("sliding_window", i32::MAX as usize)
}
