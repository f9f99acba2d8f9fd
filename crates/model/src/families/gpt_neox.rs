//! GPT-NeoX and Pythia: LayerNorm, biases everywhere, an MLP without a gate that may run beside attention, and a rotary
//! embedding of only the first part of each head.

use flashover_slots::Gelu;

use super::{Dialect, Family, read_attention_bias};
use crate::config::GptNeoX;

pub(super) static FAMILY: Family = Family {
    architecture: "GPTNeoXForCausalLM",
    model_type: "gpt_neox",
    dialect: &Dialect {
        embedding: "gpt_neox.embed_in.weight",
        layers: "gpt_neox.layers",
        final_norm: "gpt_neox.final_layer_norm.weight",
        head: &["embed_out.weight", "lm_head.weight"],
        buffers: &[".rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias"],
        norm_epsilon: "layer_norm_eps",
        rope_theta: "rotary_emb_base",
        rotary_share: Some("rotary_pct"),
        activations: &["gelu", "gelu_fast", "gelu_new", "gelu_pytorch_tanh"],
    },
    defaults: r#"{"max_position_embeddings": 2048, "layer_norm_eps": 1e-5, "eos_token_id": 2, "hidden_act": "gelu",
        "rotary_pct": 0.25, "use_parallel_residual": true, "attention_bias": true}"#,
    configure: |keys, config| {
        let heads = config.attention.query_heads;
        if !config.hidden.is_multiple_of(heads) {
            let problem = format!("is {heads}, which does not divide the hidden size of {}", config.hidden);
            return Err(keys.fault("num_attention_heads", &problem));
        }
        keys.require("num_key_value_heads", &[heads.into()])?;
        keys.require("head_dim", &[(config.hidden / heads).into()])?;
        let exact = keys.get::<String>("hidden_act")?.is_none_or(|name| name == "gelu");
        config.gpt_neox = Some(GptNeoX {
            parallel_residual: keys.flag("use_parallel_residual")?,
            gelu: if exact { Gelu::Exact } else { Gelu::Tanh },
        });
        (config.mlp_bias, config.padding_id) = (true, None);
        read_attention_bias(keys, config)
    },
    moe: None,
};
