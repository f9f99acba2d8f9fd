//! Gemma 3: a norm before and after each block, GELU gates, and a sliding window in most layers, which rotate faster.

use anyhow::Result;
use serde_json::Value;

use super::mistral;
use crate::blocks::{Attention, Mlp, Norm, NormedOutput, RopeKeys, shared};
use crate::blueprint::{Blueprint, Names};
use crate::family::Family;
use crate::keys::{Keys, MAX_LAYERS};
use crate::register_family;

register_family!(
    Family::new("Gemma3ForCausalLM", "gemma3_text", |keys| describe(
        keys,
        Names::LLAMA.under(Names::WITHOUT_ITS_TOWER)
    ))
    .with_defaults(DEFAULTS)
);
register_family!(
    Family::new("Gemma3ForConditionalGeneration", "gemma3", beside_a_tower).with_defaults(DEFAULTS).multimodal()
);

const DEFAULTS: &str = r#"{"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "pad_token_id": 0, "eos_token_id": 1,
    "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
    "rope_theta": 1e6, "rope_local_base_freq": 1e4}"#;

fn beside_a_tower(keys: &Keys) -> Result<Blueprint> {
    // transformers' class for this would leave the cap out.
    keys.require("final_logit_softcapping", &[])?;
    describe(keys, Names::LLAVA)
}

fn describe(keys: &Keys, names: Names) -> Result<Blueprint> {
    keys.require("use_bidirectional_attention", &[false.into()])?;
    keys.require("attn_logit_softcapping", &[])?;
    let norm = Norm::read(keys, "rms_norm_eps")?.offset_by_one();
    let attention = |slides: bool| {
        let mut own = with_rotation_of(keys, slides)?;
        if slides {
            own = own.overridden([
                ("rope_theta", keys.positive("rope_local_base_freq")?.into()),
                ("rope_scaling", Value::Null),
            ]);
        }
        let block = Attention::read_with(&own, Some(RopeKeys::WHOLE_HEADS.as_written()))?
            .with_bias(keys.flag("attention_bias")?)
            .with_offset_qk_norm(keys.positive("rms_norm_eps")?)
            .with_scale(keys.positive("query_pre_attn_scalar")?.powf(-0.5) as f32)
            .with_window(mistral::window(keys)?.filter(|_| slides));
        anyhow::Ok(shared(&NormedOutput { block, norm: after_attention(&norm) }))
    };
    let (full, sliding) = (attention(false)?, attention(true)?);
    let mlp = NormedOutput { block: Mlp::read(keys, "intermediate_size")?.with_geglu(), norm: after_mlp(&norm) };
    let slides = keys.sliding_layers(keys.size("sliding_window_pattern", MAX_LAYERS)?)?;
    let blocks = |layer| Ok([if slides[layer] { sliding.clone() } else { full.clone() }, shared(&mlp)]);
    finish(keys, Blueprint::of_pairs(keys, &norm, NORMS, blocks)?, names)
}

/// Before attention, before the MLP, and before the head.
pub(super) const NORMS: [&str; 3] = ["input_layernorm", "pre_feedforward_layernorm", "model.norm"];

pub(super) fn after_attention(norm: &Norm) -> Norm {
    norm.named("attention_output_norm", "post_attention_layernorm")
}

pub(super) fn after_mlp(norm: &Norm) -> Norm {
    norm.named("mlp_output_norm", "post_feedforward_layernorm")
}

/// `keys` with the `rope_parameters` of one type of layer.
pub(super) fn with_rotation_of(keys: &Keys, slides: bool) -> Result<Keys> {
    const KEY: &str = "rope_parameters";
    let Some(by_type) = keys.nested(KEY)? else { return Ok(keys.clone()) };
    let layer_type = if slides { "sliding_attention" } else { "full_attention" };
    let own = by_type.get(layer_type)?.ok_or_else(|| by_type.fault(layer_type, "is missing"))?;
    Ok(keys.overridden([(KEY, own)]))
}

/// What lies around the layers.
pub(super) fn finish(keys: &Keys, blueprint: Blueprint, names: Names) -> Result<Blueprint> {
    keys.require("hidden_activation", &["gelu_pytorch_tanh".into()])?;
    let soft_cap = keys.optional_positive("final_logit_softcapping")?.map(|cap| cap as f32);
    Ok(Blueprint { names, soft_cap, embedding_scale: (keys.hidden()? as f64).sqrt() as f32, ..blueprint })
}
