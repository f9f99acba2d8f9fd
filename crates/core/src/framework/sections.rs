//! Reads the framework file and the acceleration flags into one section for each plugin path.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use flashover_files::{did_you_mean, from_value, nearest, read_document, refuse};
use serde_json::{Map, Value, json};
use tracing::warn;

use crate::job::upstream::SEE_MIGRATION;
use crate::registry::is_within;
use crate::{Acceleration, Job, Registration};

pub(super) const PADDING_FREE: &str = "training.attention.padding_free";
const SCATTERMOE: &str = "training.moe.scattermoe";
const MULTIPACK: &str = "training.dataloader.multipack";
const FUSED_OPS: &str = "training.fused_ops_and_kernels";
const BITSANDBYTES: &str = "peft.quantization.bitsandbytes";
const FUSED_LORA: &str = "peft.quantization.fused_ops_and_kernels";

/// fms-acceleration's paths for which no plugin is bundled. A linked plugin may still claim one.
pub(crate) const UNSUPPORTED_PATHS: &[(&str, &str)] = &[("training.mamba.cp", "Mamba context parallelism")];

/// What stands at a plugin's path.
pub(super) struct Section {
    /// `None` where the job says `false`, which also keeps a default-on plugin off.
    pub(super) settings: Option<Map<String, Value>>,
    /// The file and path, or the flag, for errors.
    pub(super) origin: String,
}

#[derive(Default)]
pub(super) struct Sections {
    by_path: BTreeMap<String, Section>,
    /// Paths written as `{}` on the way to plugins' paths, which can satisfy an all-of.
    empty_groups: BTreeSet<String>,
}

impl Sections {
    /// The job's framework file, if any, with its flags replacing the sections that they stand for.
    pub(super) fn of(job: &Job, plugins: &[Registration]) -> Result<Self> {
        let mut sections = Self::default();
        if let Some(path) = &job.acceleration_framework_config_file {
            sections.add_file(&read_document(path)?, &path.display().to_string(), plugins)?;
        }
        type Reader = fn(&[Value]) -> Option<Value>;
        let flags: [(_, _, _, Reader, _); 7] = [
            ("bnb_qlora", &job.bnb_qlora, BITSANDBYTES, bnb_qlora, "nf4 or fp4, and a boolean"),
            ("auto_gptq", &job.auto_gptq, "peft.quantization.auto_gptq", auto_gptq, "triton_v2, and a boolean"),
            ("fused_lora", &job.fused_lora, FUSED_LORA, fused_lora, "bitsandbytes or auto_gptq, and true"),
            ("fast_moe", &job.fast_moe, SCATTERMOE, fast_moe, "an ep_degree, true or false"),
            ("padding_free", &job.padding_free, PADDING_FREE, padding_free, "huggingface or false"),
            ("multipack", &job.multipack, MULTIPACK, multipack, "a number of processes, true or false"),
            ("fast_kernels", &job.fast_kernels, FUSED_OPS, fast_kernels, "up to three booleans"),
        ];
        for (key, flag, path, read, expected) in flags {
            let Some(flag) = flag else { continue };
            let Some(value) = read(&flag.0) else { refuse!("{key} takes {expected}, but is {}", json!(flag)) };
            let Some(plugin) = plugins.iter().find(|plugin| plugin.paths().any(|own| own == path)) else {
                refuse!("{key} needs a plugin at `{path}`, and none is linked into this program");
            };
            let is_replaced = |own: &str| own == path || key == "fast_kernels" && job.fused_lora.is_none();
            sections.by_path.retain(|written, _| !plugin.paths().any(|own| own == written && is_replaced(own)));
            sections.insert(path, &value, key.to_owned())?;
        }
        // Of the plugins that `none` turns off, only this one would change the result unnoticed.
        if job.acceleration_mode() == Acceleration::None && sections.has(BITSANDBYTES) {
            refuse!(
                "four-bit weights need a plugin; set `acceleration: listed` in place of `none`, or `bnb_qlora: false`"
            );
        }
        Ok(sections)
    }

    pub(super) fn get(&self, path: &str) -> Option<&Section> {
        self.by_path.get(path)
    }

    /// Whether anything is turned on at or under `path`.
    pub(super) fn has(&self, path: &str) -> bool {
        let on = self.by_path.iter().filter(|(_, section)| section.settings.is_some()).map(|(path, _)| path);
        on.chain(&self.empty_groups).any(|written| is_within(written, path))
    }

    fn add_file(&mut self, document: &Value, file: &str, plugins: &[Registration]) -> Result<()> {
        if let Some(key) = document.as_object().and_then(|root| root.keys().find(|key| *key != "plugins")) {
            refuse!("{file}: unknown key `{key}`{}", did_you_mean(key, ["plugins"]));
        }
        self.add_group("", &document["plugins"], file, plugins)?;
        if self.by_path.is_empty() {
            refuse!("{file}: `plugins` is missing or empty; name a plugin there (`flashover plugins` lists them)");
        }
        Ok(())
    }

    fn add_group(&mut self, parent: &str, group: &Value, file: &str, plugins: &[Registration]) -> Result<()> {
        let children = match group {
            Value::Null => return Ok(()),
            Value::Object(children) => children,
            _ => refuse!("{file}: `{}` must be a mapping", if parent.is_empty() { "plugins" } else { parent }),
        };
        if children.is_empty() {
            self.empty_groups.insert(parent.to_owned());
        }
        let registered = plugins.iter().flat_map(|plugin| plugin.all_of.iter().chain(plugin.any_of)).copied();
        let known: Vec<&str> = registered.chain(UNSUPPORTED_PATHS.iter().map(|(path, _)| *path)).collect();
        for (key, value) in children {
            let path = if parent.is_empty() { key.clone() } else { format!("{parent}.{key}") };
            let unsupported = UNSUPPORTED_PATHS.iter().find(|(lacking, _)| *lacking == path && !value.is_null());
            if plugins.iter().flat_map(Registration::paths).any(|own| own == path) {
                self.insert(&path, value, format!("{file}: {path}"))?;
            } else if let Some((_, feature)) = unsupported {
                refuse!("{file}: `{path}` asks for {feature}, which is not supported ({SEE_MIGRATION})");
            } else if known.iter().any(|known| is_within(known, &path)) {
                self.add_group(&path, value, file, plugins)?;
            } else {
                refuse!("{file}: unknown plugin path `{path}`{}", suggest_path(parent, key, &known));
            }
        }
        Ok(())
    }

    fn insert(&mut self, path: &str, value: &Value, origin: String) -> Result<()> {
        let settings = match value {
            Value::Null if path == BITSANDBYTES => {
                refuse!("{origin} is null; give it a `quant_type` for four-bit weights, or write `false`")
            }
            Value::Null => {
                warn!("{origin} is null, which counts as absent; write `{{}}` to turn the plugin on");
                return Ok(());
            }
            Value::Object(settings) => Some(settings.clone().into_iter().filter(|(_, it)| !it.is_null()).collect()),
            switch => {
                let on =
                    from_value::<bool>(switch, "").with_context(|| format!("{origin} must hold settings or a switch"));
                on?.then(Map::new)
            }
        };
        if let Some(earlier) = self.by_path.insert(path.to_owned(), Section { settings, origin }) {
            refuse!("{} is given twice", earlier.origin);
        }
        Ok(())
    }
}

/// Finds a misspelt key among its siblings, or else a misplaced one anywhere.
fn suggest_path(parent: &str, key: &str, known: &[&str]) -> String {
    let prefixes = known.iter().flat_map(|path| path.match_indices('.').map(|(dot, _)| &path[..dot]).chain([*path]));
    let mut places: Vec<_> = prefixes.map(|path| (path.rsplit_once('.').unwrap_or(("", path)), path)).collect();
    places.sort_by_key(|((group, _), _)| *group != parent);
    let last = key.rsplit('.').next().unwrap_or(key);
    let meant = nearest(last, places.iter().map(|((_, name), _)| *name));
    match places.iter().find(|((_, name), _)| Some(*name) == meant) {
        Some((_, path)) => format!("; did you mean `{path}`?"),
        None => {
            let cure = "a third party's plugin is there only in a program that has `use its_crate as _;`";
            format!("; `flashover plugins` lists the paths, and {cure}")
        }
    }
}

fn fast_moe(values: &[Value]) -> Option<Value> {
    match values {
        [Value::Bool(false)] => Some(false.into()),
        [Value::Bool(true)] => Some(json!({"ep_degree": 1, "disable_distributed": true})),
        [degree @ Value::Number(_)] => Some(json!({"ep_degree": degree})),
        [degree @ Value::Number(_), disable] => Some(json!({"ep_degree": degree, "disable_distributed": disable})),
        _ => None,
    }
}

fn padding_free(values: &[Value]) -> Option<Value> {
    match values {
        [Value::Bool(false)] => Some(false.into()),
        [Value::Bool(true)] => Some(json!({"method": "huggingface"})),
        [method] => Some(json!({"method": method})),
        _ => None,
    }
}

fn multipack(values: &[Value]) -> Option<Value> {
    match values {
        [switch @ Value::Bool(_)] => Some(switch.clone()),
        [count @ Value::Number(_)] => Some(json!({"num_processes": count})),
        _ => None,
    }
}

fn fast_kernels(values: &[Value]) -> Option<Value> {
    let keys = ["fast_loss", "fast_rms_layernorm", "fast_rope_embeddings"];
    let switches: Vec<bool> = from_value(&values.into(), "").ok()?;
    if switches.len() > keys.len() {
        return None;
    }
    let settings = keys.into_iter().zip(switches.iter().copied().chain([false; 3]));
    Some(if switches.contains(&true) { settings.collect() } else { false.into() })
}

fn bnb_qlora(values: &[Value]) -> Option<Value> {
    in_order(values, [("quant_type", "nf4".into()), ("no_peft_model", false.into())])
}

fn auto_gptq(values: &[Value]) -> Option<Value> {
    in_order(values, [("kernel", "triton_v2".into()), ("from_quantized", true.into())])
}

fn fused_lora(values: &[Value]) -> Option<Value> {
    in_order(values, [("base_layer", Value::Null), ("fused_lora", true.into())])
}

/// A lone boolean is a switch. Any other values take the places of the `defaults`.
fn in_order(values: &[Value], defaults: [(&str, Value); 2]) -> Option<Value> {
    let values = match values {
        [Value::Bool(false)] => return Some(false.into()),
        [Value::Bool(true)] => &[],
        _ => values.get(..).filter(|values| values.len() <= defaults.len())?,
    };
    Some(
        defaults
            .into_iter()
            .enumerate()
            .map(|(at, (key, default))| (key, values.get(at).cloned().unwrap_or(default)))
            .collect(),
    )
}
