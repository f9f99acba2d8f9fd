//! Qwen2-MoE (and Qwen1.5-MoE): Qwen2 with experts in some layers, beside a shared expert behind a sigmoid gate.

use anyhow::Result;

use super::{Family, MlpNames, MoeNames, STACKED_EXPERTS, qwen2, read_experts};
use crate::config::{Config, Keys, MAX_INTERMEDIATE};

pub(super) static FAMILY: Family = Family {
    architecture: "Qwen2MoeForCausalLM",
    model_type: "qwen2_moe",
    dialect: &super::LLAMA_DIALECT,
    defaults: r#"{"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 16, "qkv_bias": true,
        "sliding_window": 4096, "max_window_layers": 28, "num_experts": 60, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "router_aux_loss_coef": 0.001}"#,
    configure: |keys, config| {
        config.attention.qkv_bias = keys.flag("qkv_bias")?;
        let experts = read_experts(keys, config, "moe_intermediate_size")?;
        experts.renormalize = keys.flag("norm_topk_prob")?;
        experts.shared_intermediate = Some(keys.size("shared_expert_intermediate_size", MAX_INTERMEDIATE)?);
        read_dense_layers(keys, config)?;
        qwen2::read_layer_types(keys, config, |layer, window_layers| layer.is_multiple_of(2) && layer < window_layers)
    },
    moe: Some(&MoeNames {
        shared_expert: Some(MlpNames {
            gate_up: &["mlp.shared_expert.gate_proj.weight", "mlp.shared_expert.up_proj.weight"],
            down: "mlp.shared_expert.down_proj.weight",
        }),
        shared_expert_gate: Some("mlp.shared_expert_gate.weight"),
        ..ROUTED_NAMES
    }),
};

pub(super) const ROUTED_NAMES: MoeNames = MoeNames {
    count_key: "num_experts",
    router: ["mlp.gate.weight"; 2],
    experts: [
        MlpNames {
            gate_up: &["mlp.experts.*.gate_proj.weight", "mlp.experts.*.up_proj.weight"],
            down: "mlp.experts.*.down_proj.weight",
        },
        STACKED_EXPERTS,
    ],
    shared_expert: None,
    shared_expert_gate: None,
};

/// Every `decoder_sparse_step`-th layer has experts, unless `mlp_only_layers` lists it.
pub(super) fn read_dense_layers(keys: &Keys, config: &mut Config) -> Result<()> {
    let step = keys.optional_size("decoder_sparse_step", i32::MAX as usize)?.unwrap_or(1);
    let dense: Vec<usize> = keys.get("mlp_only_layers")?.unwrap_or_default();
    for (index, layer) in config.layers.iter_mut().enumerate() {
        layer.sparse = (index + 1).is_multiple_of(step) && !dense.contains(&index);
    }
    if config.sparse_layer_count() == 0 {
        config.experts = None;
    }
    Ok(())
}
