//! OpenMoE, as ColossalAI defines it: a Llama with unscaled attention and a three-way gate, and in every few layers
//! experts with a capacity, followed by an extra MLP.

use super::{Dialect, Family, LLAMA_DIALECT};
use crate::config::{ExpertsConfig, MAX_EXPERTS};
use crate::openmoe::OpenMoe;

pub(super) static FAMILY: Family = Family {
    architecture: "OpenMoeForCausalLM",
    model_type: "llama",
    dialect: &Dialect { activations: &["swiglu"], ..LLAMA_DIALECT },
    defaults: r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "eos_token_id": 1, "router_topk": 2,
        "router_capacity_factor_train": 1.25, "router_capacity_factor_eval": 2.0, "router_min_capacity": 4,
        "router_drop_tks": true, "router_aux_loss_factor": 0.01, "router_z_loss_factor": 0.0001,
        "label_smoothing": 0.001, "z_loss_factor": 0.01}"#,
    configure: |keys, config| {
        keys.require("mlp_gated", &[true.into()])?;
        keys.require("router_noisy_policy", &[])?;
        let (count, interval) =
            (keys.size("num_experts", MAX_EXPERTS)?, keys.size("moe_layer_interval", config.layers.len())?);
        config.layers.iter_mut().skip(interval - 1).step_by(interval).for_each(|layer| layer.sparse = true);
        config.attention.scale = 1.0;
        config.experts = Some(ExpertsConfig {
            count,
            top_k: keys.size("router_topk", count.min(2))?,
            intermediate: config.intermediate,
            shared_intermediate: None,
            balance_coefficient: 0.0,
            balanced: false,
            renormalize: false,
        });
        let factor = |key| keys.positive_unless_zero(key).map(|factor| factor.unwrap_or(0.0));
        if factor("label_smoothing")? >= 1.0 {
            return Err(keys.fault("label_smoothing", "must be below 1"));
        }
        config.openmoe = Some(OpenMoe {
            training_capacity: keys.positive("router_capacity_factor_train")?,
            evaluation_capacity: keys.flag("router_drop_tks")?.then_some(keys.positive("router_capacity_factor_eval")?),
            least_capacity: keys.size("router_min_capacity", usize::MAX)?,
            balance_factor: factor("router_aux_loss_factor")?,
            router_z_factor: factor("router_z_loss_factor")?,
            label_smoothing: factor("label_smoothing")? as f32,
            output_z_factor: factor("z_loss_factor")? as f32,
        });
        Ok(())
    },
    moe: None,
};
