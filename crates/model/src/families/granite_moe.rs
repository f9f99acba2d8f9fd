//! GraniteMoe: Granite with experts in every layer, stacked in two tensors.

use super::{Family, MlpNames, MoeNames, granite, read_attention_bias, read_experts};

pub(super) static FAMILY: Family = Family {
    architecture: "GraniteMoeForCausalLM",
    model_type: "granitemoe",
    dialect: &super::LLAMA_DIALECT,
    defaults: r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 2,
        "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001}"#,
    configure: |keys, config| {
        read_experts(keys, config, "intermediate_size")?;
        read_attention_bias(keys, config)?;
        granite::read_multipliers(keys, config)
    },
    moe: Some(&NAMES),
};

pub(super) const NAMES: MoeNames = MoeNames {
    count_key: "num_local_experts",
    router: ["block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
    experts: [
        MlpNames { gate_up: &["block_sparse_moe.input_linear.weight"], down: "block_sparse_moe.output_linear.weight" },
        MlpNames { gate_up: &["block_sparse_moe.experts.gate_up_proj"], down: "block_sparse_moe.experts.down_proj" },
    ],
    shared_expert: None,
    shared_expert_gate: None,
};
