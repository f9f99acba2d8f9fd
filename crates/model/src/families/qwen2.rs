//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and a window in the upper layers.

use anyhow::Result;

use super::mistral;
use crate::blocks::{Attention, Mlp, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(Family::new("Qwen2ForCausalLM", "qwen2", |keys| describe(keys, Attention::read(keys)?.with_qkv_bias(true))).with_defaults(
    r#"{"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 32, "sliding_window": 4096,
        "max_window_layers": 28}"#
));

pub(super) fn describe(keys: &Keys, attention: Attention) -> Result<Blueprint> {
    let (windows, mlp) = (windows(keys, |layer, limit| layer >= limit)?, Mlp::read(keys, "intermediate_size")?);
    Blueprint::like_llama(keys, |layer| Ok([shared(&attention.clone().with_window(windows[layer])), shared(&mlp)]))
}

/// Each layer's. Without `layer_types`, a layer slides if `slides(its index, max_window_layers)`.
pub(super) fn windows(keys: &Keys, slides: fn(usize, usize) -> bool) -> Result<Vec<Option<usize>>> {
    let (is_on, types) = (keys.flag("use_sliding_window")?, keys.layer_types()?);
    let is_known = |kind: &String| kind == "full_attention" || (is_on && kind == "sliding_attention");
    if let Some(other) = types.iter().flatten().find(|kind| !is_known(kind)) {
        let problem =
            format!("has {other}; Flashover has full_attention, and sliding_attention with use_sliding_window");
        return Err(keys.fault("layer_types", &problem));
    }
    let window = |layer: usize| {
        let has_window = match &types {
            Some(types) => types[layer] == "sliding_attention",
            None => is_on && slides(layer, keys.get("max_window_layers")?.unwrap_or(0)),
        };
        if has_window { mistral::window(keys) } else { Ok(None) }
    };
    (0..keys.layer_count()?).map(window).collect()
}
