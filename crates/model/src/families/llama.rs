//! Llama, and the many models that borrow its class, such as SmolLM2.

use anyhow::Result;

use crate::blocks::{Attention, Mlp, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(
    Family::new("LlamaForCausalLM", "llama", describe)
        .with_defaults(r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 2}"#)
);

fn describe(keys: &Keys) -> Result<Blueprint> {
    let attention = Attention::read(keys)?.with_bias(keys.flag("attention_bias")?);
    let mlp = Mlp::read(keys, "intermediate_size")?.with_bias(keys.flag("mlp_bias")?);
    Blueprint::like_llama(keys, |_| Ok([shared(&attention), shared(&mlp)]))
}
