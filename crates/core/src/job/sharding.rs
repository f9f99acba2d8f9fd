//! The stage of ZeRO that FSDP's, DeepSpeed's and accelerate's settings mean.

use flashover_files::parse_bool;
use serde_json::{Map, Value};

use super::sources::text_of;

/// FSDP's strategies, in the order of PyTorch's numbers for them from 1. The hybrid ones divide only within a node, and
/// here among all ranks.
const STRATEGIES: [(&str, u8); 5] =
    [("full_shard", 3), ("shard_grad_op", 2), ("no_shard", 0), ("hybrid_shard", 3), ("hybrid_shard_zero2", 2)];

/// Of transformers' `fsdp`: a switch, or a list or text of options. `config` is its `fsdp_config`.
pub(super) fn of_fsdp(options: &Value, config: &Map<String, Value>) -> Option<u8> {
    let text =
        options.as_array().map_or_else(|| text_of(options), |all| Vec::from_iter(all.iter().map(text_of)).join(" "));
    if text.trim().is_empty() || parse_bool(&text) == Some(false) {
        return None;
    }
    Some(text.split([' ', ',']).find_map(named).unwrap_or_else(|| of_fsdp_settings(config)))
}

/// Of DeepSpeed's file, in which no stage means 0.
pub(super) fn of_deepspeed(settings: &Map<String, Value>) -> Option<u8> {
    settings.get("zero_optimization").and_then(|zero| zero.get("stage")).map_or(Some(0), number)
}

/// Of accelerate's flags, with its file's. A file of DeepSpeed's own is read apart.
pub(super) fn of_accelerate(settings: &Map<String, Value>) -> Option<u8> {
    let text = |name: &str| settings.get(name).map(text_of).unwrap_or_default();
    let uses = |kind: &str| {
        text("distributed_type").eq_ignore_ascii_case(kind) || parse_bool(&text(&format!("use_{kind}"))) == Some(true)
    };
    if uses("fsdp") {
        let mut all = settings.get("fsdp_config").and_then(Value::as_object).cloned().unwrap_or_default();
        all.extend(settings.clone());
        return Some(of_fsdp_settings(&all));
    }
    settings.get("zero_stage").and_then(number).filter(|_| uses("deepspeed"))
}

fn of_fsdp_settings(settings: &Map<String, Value>) -> u8 {
    let get = |name: &str| settings.get(name).or(settings.get(&format!("fsdp_{name}"))).map(text_of);
    let numbered = |text: &str| Some(STRATEGIES.get(text.parse::<usize>().ok()?.checked_sub(1)?)?.1);
    let stage =
        |text: String| named(&text).or(numbered(&text)).or(parse_bool(&text).map(|reshards| 2 + u8::from(reshards)));
    get("sharding_strategy").and_then(stage).or(get("reshard_after_forward").and_then(stage)).unwrap_or(3)
}

fn named(strategy: &str) -> Option<u8> {
    STRATEGIES.iter().find(|(name, _)| name.eq_ignore_ascii_case(strategy)).map(|(_, stage)| *stage)
}

/// `auto` is none.
fn number(stage: &Value) -> Option<u8> {
    text_of(stage).parse().ok().filter(|&stage| stage <= 3)
}
