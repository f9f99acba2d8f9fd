//! Mixtral: Mistral with experts in every layer.

use super::{Family, MlpNames, MoeNames, STACKED_EXPERTS, read_experts, read_sliding_window};

pub(super) static FAMILY: Family = Family {
    architecture: "MixtralForCausalLM",
    model_type: "mixtral",
    dialect: &super::LLAMA_DIALECT,
    defaults: r#"{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "eos_token_id": 2, "rope_theta": 1e6,
        "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001}"#,
    configure: |keys, config| {
        read_experts(keys, config, "intermediate_size")?;
        read_sliding_window(keys, config, |_| true)
    },
    moe: Some(&MoeNames {
        count_key: "num_local_experts",
        router: ["block_sparse_moe.gate.weight", "mlp.gate.weight"],
        experts: [
            MlpNames {
                gate_up: &["block_sparse_moe.experts.*.w1.weight", "block_sparse_moe.experts.*.w3.weight"],
                down: "block_sparse_moe.experts.*.w2.weight",
            },
            STACKED_EXPERTS,
        ],
        shared_expert: None,
        shared_expert_gate: None,
    }),
};
