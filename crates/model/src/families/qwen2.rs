//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and a window in the upper layers.

use anyhow::Result;

use super::{Family, read_sliding_window};
use crate::config::{Config, Keys};

pub(super) static FAMILY: Family = Family {
    architecture: "Qwen2ForCausalLM",
    model_type: "qwen2",
    dialect: &super::LLAMA_DIALECT,
    defaults: r#"{"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 32,
        "sliding_window": 4096, "max_window_layers": 28}"#,
    configure: |keys, config| {
        config.attention.qkv_bias = true;
        read_layer_types(keys, config, |layer, window_layers| layer >= window_layers)
    },
    moe: None,
};

/// Without `layer_types`, a layer slides if `slides(its index, max_window_layers)`.
pub(super) fn read_layer_types(keys: &Keys, config: &mut Config, slides: fn(usize, usize) -> bool) -> Result<()> {
    let enabled = keys.flag("use_sliding_window")?;
    let Some(types) = keys.get::<Vec<String>>("layer_types")? else {
        let window_layers = keys.get("max_window_layers")?.unwrap_or(0);
        return read_sliding_window(keys, config, |layer| enabled && slides(layer, window_layers));
    };
    if types.len() != config.layers.len() {
        return Err(keys.fault("layer_types", &format!("lists {} layers of {}", types.len(), config.layers.len())));
    }
    if let Some(other) =
        types.iter().find(|&kind| kind != "full_attention" && !(enabled && kind == "sliding_attention"))
    {
        let problem =
            format!("has {other}; Flashover has full_attention, and sliding_attention with use_sliding_window");
        return Err(keys.fault("layer_types", &problem));
    }
    read_sliding_window(keys, config, |layer| types[layer] == "sliding_attention")
}
