//! Nemotron-H and Nemotron 3: a layer is one block, of Mamba-2, attention without positions, experts or an MLP.

use anyhow::Result;
use flashover_slots::ExpertActivation;

use crate::blocks::{Attention, AttentionNames, Mamba, MambaShape, Mixture, MixtureNames, Mlp, Norm, shared};
use crate::blueprint::{Blueprint, Layer, REMOTE_CODE};
use crate::family::Family;
use crate::keys::{Keys, MAX_HEAD_SIZE, MAX_HEADS, MAX_HIDDEN, MAX_LAYERS};
use crate::register_family;

register_family!(Family::new("NemotronHForCausalLM", "nemotron_h", describe).with_defaults(
    r#"{"max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "eos_token_id": 2, "num_key_value_heads": 8,
        "head_dim": 128, "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8,
        "conv_kernel": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": true,
        "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688}"#
));

const PATTERN: &str = "hybrid_override_pattern";
const KINDS: [&[&str]; 4] =
    [&["M", "linear_attention", "mamba"], &["*", "full_attention", "attention"], &["E", "moe"], &["-", "mlp"]];
const NAMES: MixtureNames = MixtureNames {
    count_key: "n_routed_experts",
    router: ["mixer.gate.weight"; 2],
    gate_up: &[&["mixer.experts.*.up_proj.weight"], &["mixer.experts.up_proj"]],
    down: &["mixer.experts.*.down_proj.weight", "mixer.experts.down_proj"],
    ..MixtureNames::USUAL
};

fn describe(keys: &Keys) -> Result<Blueprint> {
    keys.require("mlp_hidden_act", &["relu2".into()])?;
    let norm = Norm::read(keys, "layer_norm_epsilon")?;
    let layer = |kind| {
        let block = match kind {
            0 => shared(&mamba(keys)?),
            1 => shared(&attention(keys)?),
            2 => shared(&mixture(keys)?),
            _ => shared(&mlp(keys, "intermediate_size", "mixer")?),
        };
        Ok(Layer(vec![(norm.named("norm", "norm"), block).into()]))
    };
    let layers = kinds_of_layers(keys)?.into_iter().map(layer).collect::<Result<_>>()?;
    let mut blueprint = Blueprint::new(layers, &norm, "model.norm_f");
    blueprint.names = blueprint.names.under(&["backbone.", "model."]);
    (blueprint.names.embedding, blueprint.names.carried) = ("model.embeddings.weight", &["mtp."]);
    (blueprint.freezes_padding, blueprint.unsaved_keys) = (false, &[REMOTE_CODE]);
    Ok(blueprint)
}

/// Each layer's place in [`KINDS`].
fn kinds_of_layers(keys: &Keys) -> Result<Vec<usize>> {
    let list_key = keys.first_written(["layer_types", "layers_block_type"]);
    let (key, types) = match (keys.get::<Vec<String>>(list_key)?, keys.get::<String>(PATTERN)?) {
        (Some(types), _) => (list_key, types),
        (None, pattern) => (PATTERN, pattern.unwrap_or_default().chars().map(String::from).collect()),
    };
    if !(1..=MAX_LAYERS).contains(&types.len()) {
        return Err(keys.fault(key, &format!("has {} layers; it must have from 1 to {MAX_LAYERS}", types.len())));
    }
    keys.kinds_of_layers(key, &types, &KINDS)
}

fn attention(keys: &Keys) -> Result<Attention> {
    keys.require("attention_bias", &[false.into()])?;
    keys.require("sliding_window", &[])?;
    Ok(Attention::read_with(keys, None)?.stored_as(AttentionNames { parent: "mixer", ..AttentionNames::USUAL }))
}

fn mlp(keys: &Keys, width_key: &str, parent: &'static str) -> Result<Mlp> {
    let mlp = Mlp::read(keys, width_key)?.with_squared_relu().with_bias(keys.flag("mlp_bias")?);
    Ok(mlp.stored_as(parent, &["up_proj"], "down_proj"))
}

fn mixture(keys: &Keys) -> Result<Mixture> {
    keys.require("n_group", &[1.into()])?;
    let mixture = Mixture::read_as(keys, "moe_intermediate_size", &NAMES)?
        .with_activation(ExpertActivation::SquaredRelu)
        .with_sigmoid_router(keys, 1e-20, &["mixer.gate.e_score_correction_bias"])?
        .with_shared_expert(mlp(keys, "moe_shared_expert_intermediate_size", "mixer.shared_experts")?);
    Ok(match keys.optional_size("moe_latent_size", MAX_HIDDEN)? {
        Some(width) => {
            mixture.with_latent(width, "mixer", ["fc1_latent_proj", "fc2_latent_proj"], keys.flag("mlp_bias")?)
        }
        None => mixture,
    })
}

/// `time_step_min` only served to initialize the published models, so the step has no floor.
fn mamba(keys: &Keys) -> Result<Mamba> {
    keys.require_silu("mamba_hidden_act")?;
    let shape = MambaShape {
        parent: "mixer",
        groups: keys.first_written(["mamba_n_groups", "n_groups"]),
        state_size: "ssm_state_size",
        taps: keys.first_written(["mamba_d_conv", "conv_kernel"]),
        convolution_bias: keys.first_written(["mamba_conv_bias", "use_conv_bias"]),
        projection_bias: "use_bias",
        epsilon: "layer_norm_epsilon",
        heads: [keys.size("mamba_num_heads", MAX_HEADS)?, keys.size("mamba_head_dim", MAX_HEAD_SIZE)?],
        norms_each_group: true,
    };
    Ok(Mamba::read(keys, &shape)?.with_unadaptable_output())
}
