//! LoRA adapters, in PEFT's layout.
//!
//! `sites` names the matrices as PEFT does. An [`Adapter`] comes from a job's settings (`fresh`) or from the tensors and
//! config of a saved one (`stored`).

mod continuing;
mod fresh;
mod older_forms;
mod serving;
mod settings;
mod sites;
mod stored;

pub use fresh::LoraOptions;
use serde_json::{Map, Value, json};
pub use serving::Serving;
pub(crate) use stored::Stored;

use crate::config::{Adapter, Config, Form, PREFIX, Start, Target};

pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const ALL_LINEAR: &str = "all-linear";
const MAX_RANK: usize = 4096;

impl Adapter {
    /// `adapter_config.json`, which also targets any rows of tokens that have come to train in `config`.
    pub(crate) fn config_json(&self, config: &Config) -> Map<String, Value> {
        let mut json = self.json.clone();
        let is_stabilized = json.get("use_rslora") == Some(&true.into());
        let mut changes = config.listed_token_changes();
        changes.retain(|(_, change)| matches!(change.form, Form::Rows(_)));
        for (_, change) in changes {
            let (module, rank) = (&change.module, change.rank());
            match json.entry("target_modules").or_insert(Value::Null) {
                Value::String(regex) if regex.ends_with(module) || regex.contains(&format!("|{module}|")) => {}
                Value::String(regex) => regex.push_str(&format!("|{module}")),
                Value::Array(names) if names.contains(&json!(module)) => {}
                Value::Array(names) => names.push(json!(module)),
                unset => *unset = settings::USUAL_MODULES.into_iter().chain([module.as_str()]).collect(),
            }
            let alpha = f64::from(change.scale) * if is_stabilized { (rank as f64).sqrt() } else { rank as f64 };
            for (key, value) in [("rank_pattern", json!(rank)), ("alpha_pattern", json!(alpha))] {
                // First, since the first entry that matches counts.
                let others = json.get(key).and_then(Value::as_object).into_iter().flatten();
                let others = others.filter(|(name, _)| *name != module).map(|(name, it)| (name.clone(), it.clone()));
                let pattern = [(module.clone(), value)].into_iter().chain(others).collect();
                json.insert(key.into(), pattern);
            }
            json.insert("ensure_weight_tying".into(), config.tied.into());
        }
        json
    }
}

fn scale_of(alpha: f64, rank: usize, is_rank_stabilized: bool) -> f32 {
    (alpha / if is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }) as f32
}
