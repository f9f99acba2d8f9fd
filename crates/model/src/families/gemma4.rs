//! Gemma 4: Gemma 3 with wider heads in its global layers and a scale on each layer. The E models add an embedding for
//! each layer and share keys and values, and the mixture has experts beside each MLP.

use std::collections::BTreeMap;

use anyhow::Result;
use flashover_slots::ExpertActivation;
use serde_json::{Map, Value};

use super::{gemma3, mistral};
use crate::blocks::{
    Attention, BranchedMixture, KeyValueSource, LayerEmbeddings, LayerInput, Mixture, MixtureNames, Mlp, Norm,
    NormedOutput, QkNorm, RopeKeys, shared,
};
use crate::blueprint::{Blueprint, Layer, Names, Sublayer};
use crate::family::Family;
use crate::keys::{Keys, MAX_HEAD_SIZE, MAX_INTERMEDIATE};
use crate::register_family;

register_family!(Family::new("Gemma4ForCausalLM", "gemma4_text", |keys| describe(keys, ALONE)).with_defaults(DEFAULTS));
register_family!(
    Family::new("Gemma4ForConditionalGeneration", "gemma4", |keys| describe(keys, BESIDE_TOWERS))
        .with_defaults(DEFAULTS)
        .multimodal()
);
register_family!(
    Family::new("Gemma4UnifiedForCausalLM", "gemma4_unified_text", |keys| unified(keys, ALONE)).with_defaults(DEFAULTS)
);
register_family!(
    Family::new("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", |keys| unified(keys, BESIDE_TOWERS))
        .with_defaults(DEFAULTS)
        .multimodal()
);

const DEFAULTS: &str = r#"{"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "global_head_dim": 512, "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "pad_token_id": 0,
    "eos_token_id": 1, "tie_word_embeddings": true, "sliding_window": 512, "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256, "rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#;
const ALONE: Names = Names::LLAMA.under(Names::WITHOUT_ITS_TOWER);
const BESIDE_TOWERS: Names = Names {
    carried: &[
        "model.vision_tower.",
        "model.audio_tower.",
        "model.embed_vision.",
        "model.embed_audio.",
        "model.vision_embedder.",
    ],
    ..Names::LLAMA.under(Names::BESIDE_A_TOWER)
};
const EXPERTS: MixtureNames = MixtureNames {
    top_k_key: "top_k_experts",
    router: ["router.proj.weight"; 2],
    gate_up: &[&["experts.gate_up_proj"], &["experts.gate_up_proj"]],
    down: &["experts.down_proj"; 2],
    ..MixtureNames::USUAL
};
const LAYER_INPUT: &str = "hidden_size_per_layer_input";
const SHARING: &str = "num_kv_shared_layers";

/// These classes have neither per-layer embeddings nor experts, and other defaults.
fn unified(keys: &Keys, names: Names) -> Result<Blueprint> {
    keys.require("enable_moe_block", &[false.into()])?;
    let window = keys.as_written().get("sliding_window").cloned().unwrap_or(1024.into());
    describe(&keys.overridden([(LAYER_INPUT, 0.into()), ("sliding_window", window)]), names)
}

fn describe(keys: &Keys, names: Names) -> Result<Blueprint> {
    // Among images it changes nothing for text.
    keys.require("use_bidirectional_attention", &["vision".into()])?;
    let (norm, mut slides) = (Norm::read(keys, "rms_norm_eps")?, keys.sliding_layers(6)?);
    // As in transformers.
    *slides.last_mut().expect("there is a layer") = false;
    let (lenders, attentions) = (lenders(keys, &slides)?, attentions(keys, &slides)?);
    let input_width = keys
        .get(LAYER_INPUT)?
        .filter(|&width: &usize| width > 0)
        .map(|_| keys.size(LAYER_INPUT, MAX_HEAD_SIZE))
        .transpose()?;
    let (mut layers, mut unused_tensors) = (Vec::new(), Vec::new());
    for (index, lender) in lenders.iter().enumerate() {
        let mut block = attentions[index].clone().lending(lenders.contains(&Some(index)));
        if let &Some(lender) = lender {
            if !block.has_heads_of(&attentions[lender]) {
                return Err(keys.fault(
                    "per_layer_config",
                    &format!("gives layer {index} other heads than layer {lender}, whose keys it shares"),
                ));
            }
            block = block.with_source(KeyValueSource::Layer(lender));
            unused_tensors.extend(["k", "v"].map(|part| format!("model.layers.{index}.self_attn.{part}_")));
        }
        let attention = shared(&NormedOutput { block, norm: gemma3::after_attention(&norm) });
        let mut sublayers = vec![
            (norm.named("attention_norm", gemma3::NORMS[0]), attention).into(),
            feed_forward(keys, &norm, lender.is_some())?,
        ];
        if let Some(width) = input_width {
            let norm = norm.named("layer_input_norm", "post_per_layer_input_norm");
            sublayers.push(
                (Norm::none(), shared(&NormedOutput { block: LayerInput::new(keys.hidden()?, width), norm })).into(),
            );
        }
        sublayers.last_mut().expect("there are two").stream_scale = Some("layer_scalar");
        layers.push(Layer(sublayers));
    }
    let entry = input_width.map(|width| LayerEmbeddings::read(keys, width)).transpose()?.map(|entry| shared(&entry));
    let blueprint = Blueprint::new(layers, &norm, gemma3::NORMS[2]);
    gemma3::finish(keys, Blueprint { entry, unused_tensors, reads_layer_configs: true, ..blueprint }, names)
}

/// For each layer, the one whose keys and values it borrows: the last of its type that has its own.
fn lenders(keys: &Keys, slides: &[bool]) -> Result<Vec<Option<usize>>> {
    let first = slides.len().saturating_sub(keys.get(SHARING)?.unwrap_or(0));
    let lender = |layer: usize| {
        let found = slides[..first].iter().rposition(|&other| other == slides[layer]);
        found.ok_or_else(|| {
            keys.fault(SHARING, &format!("leaves layer {layer} no earlier layer of its type to share with"))
        })
    };
    (0..slides.len()).map(|layer| (layer >= first).then(|| lender(layer)).transpose()).collect()
}

/// Each layer's, with keys and values of its own. Equal ones share their table of rotations.
fn attentions(keys: &Keys, slides: &[bool]) -> Result<Vec<Attention>> {
    let mut made: Vec<(_, Attention)> = Vec::new();
    for (heads, &slides) in head_keys(keys, slides)?.into_iter().zip(slides) {
        let own = gemma3::with_rotation_of(keys, slides)?
            .overridden(heads.iter().map(|(key, value)| (key.as_str(), value.clone())));
        let attention = match made.iter().find(|(kind, _): &&((_, _), _)| kind.0 == heads && kind.1 == slides) {
            Some((_, equal)) => equal.clone(),
            None => attention(&own, slides)?,
        };
        made.push(((heads, slides), attention));
    }
    Ok(made.into_iter().map(|(_, attention)| attention).collect())
}

/// The keys in which each layer's heads differ from the config's, from transformers' spelling or from the published one.
fn head_keys(keys: &Keys, slides: &[bool]) -> Result<Vec<Map<String, Value>>> {
    const KEY: &str = "per_layer_config";
    let Some(listed) = keys.get::<BTreeMap<String, Map<String, Value>>>(KEY)? else {
        let mut global = Map::from_iter([("head_dim".to_owned(), keys.size("global_head_dim", MAX_HEAD_SIZE)?.into())]);
        let has_own_count = keys.flag("attention_k_eq_v")?;
        global.extend(
            keys.get("num_global_key_value_heads")?
                .filter(|_| has_own_count)
                .map(|it| ("num_key_value_heads".into(), it)),
        );
        return Ok(slides.iter().map(|&slides| if slides { Map::new() } else { global.clone() }).collect());
    };
    let mut layers = vec![Map::new(); slides.len()];
    for (index, own) in listed {
        let is_of_heads = own.keys().all(|key| key == "head_dim" || key == "num_key_value_heads");
        match index.parse().ok().and_then(|index: usize| layers.get_mut(index)).filter(|_| is_of_heads) {
            Some(layer) => *layer = own,
            None => {
                return Err(keys.fault(
                    KEY,
                    &format!("has `{index:.50}`; it may give only a layer's head_dim and num_key_value_heads"),
                ));
            }
        }
    }
    Ok(layers)
}

fn attention(keys: &Keys, slides: bool) -> Result<Attention> {
    let rope = if slides { RopeKeys::WHOLE_HEADS } else { RopeKeys::PARTIAL };
    let is_joint = !slides && keys.flag("attention_k_eq_v")?;
    Ok(Attention::read_with(keys, Some(rope.as_written()))?
        .with_bias(keys.flag("attention_bias")?)
        .with_qk_norm(QkNorm::EachHead, keys.positive("rms_norm_eps")?)
        .with_value_norm()
        .with_scale(1.0)
        .with_window(mistral::window(keys)?.filter(|_| slides))
        .with_source(if is_joint { KeyValueSource::KeyProjection } else { KeyValueSource::Projections }))
}

fn feed_forward(keys: &Keys, norm: &Norm, borrows: bool) -> Result<Sublayer> {
    let times = if borrows && keys.flag("use_double_wide_mlp")? { 2 } else { 1 };
    let mlp = Mlp::new(keys.hidden()?, times * keys.size("intermediate_size", MAX_INTERMEDIATE)?).with_geglu();
    let (before, after) = (norm.named("mlp_norm", gemma3::NORMS[1]), gemma3::after_mlp(norm));
    if !keys.flag("enable_moe_block")? {
        return Ok((before, shared(&NormedOutput { block: mlp, norm: after })).into());
    }
    let mut mixture =
        Mixture::read_as(keys, "moe_intermediate_size", &EXPERTS)?.with_activation(ExpertActivation::GeGlu);
    let router = &mut mixture.router;
    (router.logit_scale, router.share_scales, router.is_module) =
        ((keys.hidden()? as f32).sqrt().recip(), Some("router.per_expert_scale"), true);
    let branched = BranchedMixture {
        mlp,
        mixture,
        mlp_norms: [before, norm.named("dense_output_norm", "post_feedforward_layernorm_1")],
        expert_norms: [
            norm.named("experts_norm", "pre_feedforward_layernorm_2"),
            norm.named("experts_output_norm", "post_feedforward_layernorm_2"),
        ],
        router_norm: norm.stored_in("router_norm", "router.scale"),
        sum_norm: after,
    };
    Ok((Norm::none(), shared(&branched)).into())
}
