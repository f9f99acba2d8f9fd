//! Ministral 3 and Mistral Small 4, whose queries grow with their position. They are published beside a vision tower, as
//! Mistral Small 3 is. Small 4 is DeepSeek-V3 with a softmax router.

use anyhow::Result;

use super::{deepseek, mistral};
use crate::blocks::{Attention, LatentAttention, Mixture, MixtureNames, Mlp, QueryGrowth, RopeKeys, shared};
use crate::blueprint::{Blueprint, Names};
use crate::family::Family;
use crate::keys::Keys;
use crate::register_family;

register_family!(Family::new("Ministral3ForCausalLM", "ministral3", ministral).with_defaults(MINISTRAL));
register_family!(Family::new("Mistral4ForCausalLM", "mistral4", small_4).with_defaults(SMALL_4));
register_family!(Family::new("Mistral3ForConditionalGeneration", "mistral3", beside_a_tower).multimodal());

const MINISTRAL: &str = r#"{"max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "eos_token_id": 2,
    "pad_token_id": 11, "num_key_value_heads": 8, "head_dim": 128, "rope_parameters": {"rope_type": "yarn",
    "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384, "mscale": 1.0, "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1}}"#;
const SMALL_4: &str = r#"{"max_position_embeddings": 1048576, "rms_norm_eps": 1e-6, "eos_token_id": 2,
    "pad_token_id": 11, "kv_lora_rank": 256, "q_lora_rank": 1024, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 4, "norm_topk_prob": true,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0,
    "original_max_position_embeddings": 8192, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}}"#;
const EXPERTS: MixtureNames = MixtureNames { count_key: "n_routed_experts", ..MixtureNames::STACKED };

fn beside_a_tower(keys: &Keys) -> Result<Blueprint> {
    keys.require("model_type", &["mistral", "ministral3", "mistral4"].map(Into::into))?;
    let (describe, defaults): (fn(&Keys) -> Result<Blueprint>, _) = match keys.get::<String>("model_type")?.as_deref() {
        Some("ministral3") => (ministral, MINISTRAL),
        Some("mistral4") => (small_4, SMALL_4),
        _ => (mistral::describe, mistral::DEFAULTS),
    };
    let decoder = describe(&keys.clone().with_defaults(defaults))?;
    // transformers writes `true` at the top of the file, also of a model that is not tied.
    Ok(Blueprint { names: Names::LLAVA, tied: keys.get("tie_word_embeddings")?, defaults: Some(defaults), ..decoder })
}

fn ministral(keys: &Keys) -> Result<Blueprint> {
    let attention = Attention::read_with(keys, Some(RopeKeys::WHOLE_HEADS.as_written()))?;
    let attention = attention.with_window(mistral::window(keys)?).with_query_growth(QueryGrowth::read(keys)?);
    let mlp = Mlp::read(keys, "intermediate_size")?;
    Blueprint::like_llama(keys, |_| Ok([shared(&attention), shared(&mlp)]))
}

fn small_4(keys: &Keys) -> Result<Blueprint> {
    keys.require("n_group", &[1.into()])?;
    let attention =
        LatentAttention::read(keys, RopeKeys::PARTIAL.as_written())?.with_query_growth(QueryGrowth::read(keys)?);
    let mut mixture = Mixture::read_as(keys, deepseek::WIDTH, &EXPERTS)?.renormalizing(keys.flag("norm_topk_prob")?);
    mixture.router.read_scale(keys)?;
    deepseek::describe(keys, shared(&attention), mixture, deepseek::dense_first(keys)?)
}
