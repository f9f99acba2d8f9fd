//! Whether two configs describe the same computation, so that their weights can be merged.

use serde_json::{Value, json};

use super::Config;
use crate::blueprint::{Blueprint, Sublayer};

impl Config {
    /// The first thing in which `other` has another shape or arithmetic, in words. Special ids, the longest context
    /// and settings of training do not count.
    pub fn difference_from(&self, other: &Self) -> Option<String> {
        first_difference("", &self.computation(), &other.computation())
    }

    fn computation(&self) -> Value {
        let Blueprint { layers, final_norm, embedding_scale, branch_scale, logit_scale, soft_cap, entry, .. } =
            &self.blueprint;
        let of_sublayer =
            |it: &Sublayer| json!({"norm": it.norm, "block": it.block.settings(), "parallel": it.is_parallel});
        let blocks: Vec<Vec<_>> = layers.iter().map(|layer| layer.0.iter().map(of_sublayer).collect()).collect();
        json!({
            "architecture": self.architecture(), "number_of_layers": layers.len(), "vocabulary": self.vocabulary,
            "hidden": self.hidden, "tied": self.tied, "quantization": self.quantization, "blocks": blocks,
            "adapter": self.adapter.as_ref().map(|adapter| adapter.fingerprint()), "final_norm": final_norm,
            "embedding_scale": embedding_scale, "branch_scale": branch_scale, "logit_scale": logit_scale,
            "soft_cap": soft_cap, "entry": entry.as_ref().map(|block| block.settings()),
        })
    }
}

/// `name` is that of the innermost key so far.
fn first_difference(name: &str, own: &Value, theirs: &Value) -> Option<String> {
    let name_in_words = || name.replace('_', " ");
    match (own, theirs) {
        _ if own == theirs => None,
        (Value::Object(own), Value::Object(theirs)) if own.keys().eq(theirs.keys()) => {
            own.iter().find_map(|(key, own)| first_difference(key, own, &theirs[key]))
        }
        (Value::Array(own), Value::Array(theirs)) if own.len() == theirs.len() => {
            own.iter().zip(theirs).find_map(|(own, theirs)| first_difference(name, own, theirs))
        }
        (Value::Object(_) | Value::Array(_), _) | (_, Value::Object(_) | Value::Array(_)) => Some(name_in_words()),
        _ => Some(format!("{} ({} against {})", name_in_words(), shown(own), shown(theirs))),
    }
}

/// Blocks hold float32, whose digits as a double would be noise.
fn shown(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => format!("{:?}", number.as_f64().unwrap_or_default() as f32),
        _ => value.to_string(),
    }
}
