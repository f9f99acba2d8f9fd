//! The model families. Each is one file that says how it departs from a plain Llama, and one line in [`ALL`].

mod gpt_neox;
mod granite;
mod granite_moe;
mod granite_moe_shared;
mod llama;
mod mistral;
mod mixtral;
mod olmoe;
mod openmoe;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_moe;

use anyhow::Result;

use crate::config::{Config, ExpertsConfig, Keys, MAX_EXPERTS, MAX_INTERMEDIATE};

pub(crate) static ALL: [&Family; 13] = [
    &granite::FAMILY,
    &granite_moe::FAMILY,
    &granite_moe_shared::FAMILY,
    &gpt_neox::FAMILY,
    &llama::FAMILY,
    &mistral::FAMILY,
    &mixtral::FAMILY,
    &olmoe::FAMILY,
    &openmoe::FAMILY,
    &qwen2::FAMILY,
    &qwen2_moe::FAMILY,
    &qwen3::FAMILY,
    &qwen3_moe::FAMILY,
];

/// transformers 5 takes either for the number of experts; transformers 4 and vLLM take only the family's own.
pub(crate) const EXPERT_COUNT_KEYS: [&str; 2] = ["num_local_experts", "num_experts"];

#[derive(Debug)]
pub(crate) struct Family {
    pub(crate) architecture: &'static str,
    pub(crate) model_type: &'static str,
    pub(crate) dialect: &'static Dialect,
    /// A JSON object: what transformers assumes for a key that `config.json` lacks, where that is not null or false.
    pub(crate) defaults: &'static str,
    /// Reads the family's own keys into a config that holds the common ones.
    pub(crate) configure: fn(&Keys, &mut Config) -> Result<()>,
    pub(crate) moe: Option<&'static MoeNames>,
}

/// How a family spells what all of them have: first tensors, then keys of the config.
#[derive(Debug)]
pub(crate) struct Dialect {
    pub(crate) embedding: &'static str,
    /// What comes before a layer's index.
    pub(crate) layers: &'static str,
    pub(crate) final_norm: &'static str,
    /// The published name, then any that transformers 5 has in memory.
    pub(crate) head: &'static [&'static str],
    /// The ends of the names of tensors that older checkpoints hold, and that follow from the config.
    pub(crate) buffers: &'static [&'static str],
    pub(crate) norm_epsilon: &'static str,
    pub(crate) rope_theta: &'static str,
    /// The share of a head that is rotated, if it can be less than all.
    pub(crate) rotary_share: Option<&'static str>,
    /// The values of `hidden_act`.
    pub(crate) activations: &'static [&'static str],
}

const LLAMA_DIALECT: Dialect = Dialect {
    embedding: "model.embed_tokens.weight",
    layers: "model.layers",
    final_norm: "model.norm.weight",
    head: &["lm_head.weight"],
    buffers: &[".rotary_emb.inv_freq", ".self_attn.sin", ".self_attn.cos"],
    norm_epsilon: "rms_norm_eps",
    rope_theta: "rope_theta",
    rotary_share: None,
    activations: &["silu", "swish"],
};

/// How a family spells the parts of a sparse layer. Tensor names are relative to the layer.
///
/// Of each pair, the first is the published spelling, which every reader knows and which we write; the second is
/// what transformers 5 holds in memory, and writes when told not to convert.
#[derive(Debug)]
pub(crate) struct MoeNames {
    pub(crate) count_key: &'static str,
    pub(crate) router: [&'static str; 2],
    pub(crate) experts: [MlpNames; 2],
    pub(crate) shared_expert: Option<MlpNames>,
    pub(crate) shared_expert_gate: Option<&'static str>,
}

/// The weights of a gated MLP. In a name, `*` stands for an expert's index; without it the experts are stacked.
#[derive(Debug)]
pub(crate) struct MlpNames {
    /// The gate and the up projection, or one tensor that holds both in that order.
    pub(crate) gate_up: &'static [&'static str],
    pub(crate) down: &'static str,
}

const STACKED_EXPERTS: MlpNames = MlpNames { gate_up: &["mlp.experts.gate_up_proj"], down: "mlp.experts.down_proj" };

/// Finds the family by `architectures` or, without that, by `model_type`.
pub(crate) fn identify(keys: &Keys) -> Result<&'static Family> {
    let architecture = keys.get::<Vec<String>>("architectures")?.unwrap_or_default().into_iter().next();
    let model_type = keys.get::<String>("model_type")?;
    let (key, name, found) = match (&architecture, &model_type) {
        (Some(name), _) => ("architectures", name, ALL.iter().find(|family| family.architecture == name)),
        (None, Some(name)) => ("model_type", name, ALL.iter().find(|family| family.model_type == name)),
        (None, None) => return Err(keys.fault("architectures", "is missing, and so is model_type")),
    };
    let Some(family) = found else {
        let known = Config::architectures().collect::<Vec<_>>().join(", ");
        return Err(keys.fault(key, &format!("is {name}, which Flashover lacks; it has {known}")));
    };
    // transformers goes by the type and vLLM by the architecture, so a model that mixes them has no one meaning.
    match &model_type {
        Some(other) if other != family.model_type => {
            Err(keys.fault("model_type", &format!("is {other}, but that of {name} is {}", family.model_type)))
        }
        _ => Ok(family),
    }
}

/// `attention_bias` puts a bias on all four of attention's projections.
fn read_attention_bias(keys: &Keys, config: &mut Config) -> Result<()> {
    config.attention.qkv_bias = keys.flag("attention_bias")?;
    config.attention.output_bias = config.attention.qkv_bias;
    Ok(())
}

/// Gives `sliding_window` to the layers that `slides` picks by index.
fn read_sliding_window(keys: &Keys, config: &mut Config, slides: impl Fn(usize) -> bool) -> Result<()> {
    for (_, layer) in config.layers.iter_mut().enumerate().filter(|(index, _)| slides(*index)) {
        layer.sliding_window = keys.optional_size("sliding_window", i32::MAX as usize)?;
    }
    Ok(())
}

/// Gives every layer experts of the width under `width_key`, with routing weights that sum to one.
fn read_experts<'a>(keys: &Keys, config: &'a mut Config, width_key: &str) -> Result<&'a mut ExpertsConfig> {
    let own_key = config.family.moe.expect("a family with experts names them").count_key;
    let written = keys.as_written();
    let count_key = [own_key].into_iter().chain(EXPERT_COUNT_KEYS).find(|&key| written.contains_key(key));
    let count = keys.size(count_key.unwrap_or(own_key), MAX_EXPERTS)?;
    config.layers.iter_mut().for_each(|layer| layer.sparse = true);
    Ok(config.experts.insert(ExpertsConfig {
        count,
        top_k: keys.size("num_experts_per_tok", count)?,
        intermediate: keys.size(width_key, MAX_INTERMEDIATE)?,
        shared_intermediate: None,
        balance_coefficient: keys.positive_unless_zero("router_aux_loss_coef")?.unwrap_or(0.0) as f32,
        balanced: keys.flag("output_router_logits")?,
        renormalize: true,
    }))
}
