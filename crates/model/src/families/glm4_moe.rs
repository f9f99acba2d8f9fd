//! GLM-4.5 to 4.7: DeepSeek-V3's experts with ordinary attention. GLM-4.7-Flash has its latent attention too.

use anyhow::Result;

use super::deepseek;
use crate::blocks::{Attention, QkNorm, RopeKeys, shared};
use crate::blueprint::Blueprint;
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(Family::new("Glm4MoeForCausalLM", "glm4_moe", describe).with_defaults(
    r#"{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "partial_rotary_factor": 0.5,
        "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8, "first_k_dense_replace": 1,
        "norm_topk_prob": true, "num_nextn_predict_layers": 1}"#
));
register_family!(Family::new("Glm4MoeLiteForCausalLM", "glm4_moe_lite", flash).with_defaults(
    r#"{"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "eos_token_id": 1, "kv_lora_rank": 512,
        "q_lora_rank": 768, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "n_routed_experts": 64,
        "n_shared_experts": 1, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8, "first_k_dense_replace": 1,
        "norm_topk_prob": true, "num_nextn_predict_layers": 1}"#
));

fn describe(keys: &Keys) -> Result<Blueprint> {
    let mut attention =
        Attention::read_with(keys, Some(RopeKeys::PARTIAL))?.with_qkv_bias(keys.flag("attention_bias")?);
    if keys.flag("use_qk_norm")? {
        attention = attention.with_qk_norm(QkNorm::EachHead, keys.positive("rms_norm_eps")?);
    }
    deepseek::describe(keys, shared(&attention), deepseek::sigmoid_mixture(keys)?, deepseek::dense_first(keys)?)
}

fn flash(keys: &Keys) -> Result<Blueprint> {
    const KEY: &str = "mlp_layer_types";
    let is_sparse = match (keys.get::<Vec<String>>(KEY)?, keys.layer_count()?) {
        (Some(types), count) if types.len() != count => {
            return Err(keys.fault(KEY, &format!("lists {} layers of {count}", types.len())));
        }
        (Some(types), _) => {
            keys.kinds_of_layers(KEY, &types, &[&["dense"], &["sparse"]])?.iter().map(|&kind| kind == 1).collect()
        }
        // Without the list, transformers has one dense layer whatever this says.
        (None, _) => keys.require("first_k_dense_replace", &[1.into()]).and_then(|()| deepseek::dense_first(keys))?,
    };
    deepseek::describe(keys, deepseek::latent_attention(keys)?, deepseek::sigmoid_mixture(keys)?, is_sparse)
}
