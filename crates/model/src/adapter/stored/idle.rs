//! What a saved adapter has for parts that take no factors here, such as a vision tower under PEFT's `all-linear`.

use anyhow::Result;
use flashover_files::refuse;
use serde_json::{Map, Value, json};

use super::Stored;
use crate::adapter::PREFIX;
use crate::config::Config;
use crate::spec::{Kind, module_of};

const MERGE: &str = "merge the adapter in PEFT, with merge_and_unload, and name the result";

impl Stored {
    /// Drops the factors there whose `B` is still zero, as text leaves a tower's, and returns their modules. Anything
    /// else there is refused. `config` has the adapter's root.
    pub(super) fn drop_idle_factors(&mut self, config: &Config) -> Result<Vec<String>> {
        let is_carried = |name: &str| config.blueprint.carries(name.trim_start_matches(PREFIX));
        let mut idle = Vec::new();
        for name in self.files.names() {
            let Some(key) = name.strip_suffix(".lora_B.weight").filter(|_| is_carried(&name)) else { continue };
            if self.files.raw(&name).and_then(|b| b.floats()).is_some_and(|b| b.iter().all(|&value| value == 0.0)) {
                ["A", "B"].iter().for_each(|factor| self.files.remove(&format!("{key}.lora_{factor}.weight")));
                idle.push(key.trim_start_matches(PREFIX).to_owned());
            }
        }
        if let Some(name) = self.files.names().iter().find(|name| is_carried(name)) {
            refuse!(
                "the adapter has {name}, which changes a part of the model that Flashover only carries along; {MERGE}"
            );
        }
        let outside_layers = config.base_parameters().filter(|it| it.kind == Kind::Projection && it.layer.is_none());
        for piece in outside_layers.flat_map(|spec| Vec::from_iter(spec.pieces())) {
            let module = module_of(&piece.name);
            if self.files.shape(&format!("{PREFIX}{module}.lora_B.weight")).is_some() {
                refuse!(
                    "the adapter has factors on {module}, and Flashover adapts projections only within layers; {MERGE}"
                );
            }
        }
        Ok(idle)
    }
}

/// Adds to a config's `exclude_modules`, so that PEFT misses no factors when the adapter is saved again.
pub(super) fn exclude(json: &mut Map<String, Value>, modules: &[String]) {
    for module in modules {
        match json.entry("exclude_modules").or_insert(Value::Null) {
            Value::String(regex) => regex.push_str(&format!("|{module}")),
            Value::Array(names) => names.push(json!(module)),
            unset => *unset = json!([module]),
        }
    }
}
