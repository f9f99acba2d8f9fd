//! GPT-NeoX and Pythia: LayerNorm, biases everywhere, an MLP without a gate that may run beside attention, and a rotary
//! embedding of only the first part of each head.

use anyhow::Result;
use flashover_slots::Gelu;

use crate::blocks::{CentredAttention, Mlp, Norm, RopeKeys, shared};
use crate::blueprint::{Blueprint, Names};
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(Family::new("GPTNeoXForCausalLM", "gpt_neox", describe).with_defaults(
    r#"{"max_position_embeddings": 2048, "layer_norm_eps": 1e-5, "eos_token_id": 2, "hidden_act": "gelu",
        "rotary_pct": 0.25, "use_parallel_residual": true, "attention_bias": true}"#
));

const NAMES: Names = Names {
    embedding: "gpt_neox.embed_in.weight",
    layers: "gpt_neox.layers",
    head: &["embed_out.weight", "lm_head.weight"],
    buffers: &[".rotary_emb.inv_freq", ".attention.bias", ".attention.masked_bias"],
    ..Names::LLAMA
};

fn describe(keys: &Keys) -> Result<Blueprint> {
    keys.require("hidden_act", &["gelu", "gelu_fast", "gelu_new", "gelu_pytorch_tanh"].map(Into::into))?;
    let is_exact = keys.get::<String>("hidden_act")?.is_none_or(|name| name == "gelu");
    let attention = CentredAttention::read(
        keys,
        RopeKeys { theta: "rotary_emb_base", share: Some("rotary_pct"), is_respelled: true },
    )?;
    let mlp = Mlp::read(keys, "intermediate_size")?.stored_as("mlp", &["dense_h_to_4h"], "dense_4h_to_h");
    let mlp = mlp.with_bias(true).with_gelu(if is_exact { Gelu::Exact } else { Gelu::Tanh });
    let norm = Norm::read(keys, "layer_norm_eps")?.centred();
    let modules = ["input_layernorm", "post_attention_layernorm", "gpt_neox.final_layer_norm"];
    let mut blueprint = Blueprint::of_pairs(keys, &norm, modules, |_| Ok([shared(&attention), shared(&mlp)]))?;
    for layer in &mut blueprint.layers {
        layer.0[1].is_parallel = keys.flag("use_parallel_residual")?;
    }
    // Pythia's attention scores are small differences of huge numbers. No part of it can spare the bits: rounding only
    // the weights, only the input of the queries and keys, or only the other activations each leaves some gradient a
    // cosine below 0.99 with the exact one.
    Ok(Blueprint { names: NAMES, freezes_padding: false, needs_float32: true, ..blueprint })
}
