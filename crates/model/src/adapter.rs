//! LoRA adapters, in PEFT's layout.
//!
//! `sites` names the matrices as PEFT does. An [`Adapter`] comes from a job's settings (`fresh`) or from the tensors and
//! config of a saved one (`stored`), and adds parameters to its model's. What it adds to the embedding and the head is in
//! `crate::tokens`.

mod continuing;
mod fresh;
mod older_forms;
mod projection;
mod serving;
mod settings;
mod sites;
mod stored;

use std::collections::BTreeMap;
use std::ops::Range;

pub use fresh::LoraOptions;
pub(crate) use projection::{Dropout, Factors, with_factors};
use serde_json::{Map, Value, json};
pub use serving::Serving;
pub(crate) use sites::module_of;
pub(crate) use stored::Stored;

use crate::Config;
use crate::spec::{ParameterSpec, Spelling};
use crate::tokens::Form;

pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// Starts the name of every saved tensor.
pub(crate) const PREFIX: &str = "base_model.model.";
const ALL_LINEAR: &str = "all-linear";
const MAX_RANK: usize = 4096;

/// Which of a model's weights have low-rank factors, and which are trained whole. All others are frozen.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// By the name of the parameter that they add to.
    targets: BTreeMap<String, Vec<Target>>,
    /// The parameters of `modules_to_save`, each as it is saved.
    whole: BTreeMap<String, Spelling>,
    /// An embedding or a head that it brings, and that stays frozen.
    carried: BTreeMap<String, Spelling>,
    pub(crate) dropout: f32,
    /// Of a target that no pattern sets apart.
    pub(crate) usual_scale: f32,
    pub(crate) start: fresh::Start,
    /// `adapter_config.json`.
    json: Map<String, Value>,
}

/// One pair of factors.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// What comes before `.lora_A.weight` in a file that PEFT writes.
    key: String,
    /// And in one that we write. PEFT reads either.
    saved_key: String,
    /// Of its parameter, which may join several of PEFT's matrices.
    pub(crate) rows: Range<usize>,
    rank: usize,
    pub(crate) scale: f32,
    /// PEFT has none for `target_parameters`.
    pub(crate) takes_dropout: bool,
}

/// A parameter's part in an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Frozen,
    Whole,
    /// Frozen, but saved with the adapter.
    Carried,
    /// `[tokens, hidden]`: what is added to some rows of the embedding or the head.
    Rows,
    /// `[rank, inputs]`, or a stack of those.
    A,
    /// `[rank, outputs]`, or a stack: the reverse of PEFT's axes, so that one kernel serves both factors.
    B,
}

impl Adapter {
    /// The parameter `base` as it is under this adapter, and its factors.
    pub(crate) fn apply(&self, mut base: ParameterSpec) -> (ParameterSpec, Vec<(&Target, [ParameterSpec; 2])>) {
        base.part = Some(Part::Frozen);
        if let Some(saved) = self.whole.get(&base.name) {
            (base.part, base.is_packable, base.spellings) = (Some(Part::Whole), false, vec![saved.clone()]);
        }
        if let Some(saved) = self.carried.get(&base.name) {
            (base.part, base.spellings) = (Some(Part::Carried), vec![saved.clone()]);
        }
        let targets = self.targets.get(&base.name).into_iter().flatten().enumerate();
        let factors = targets.map(|(number, target)| (target, target.factors(&base, number))).collect();
        (base, factors)
    }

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

    /// All that tells it from another adapter of the same model, before any training.
    pub fn fingerprint(&self) -> String {
        let describe = |Target { key, rank, scale, .. }: &Target| format!("{key} {rank} {scale};");
        let text: String = self.targets.values().flatten().map(describe).chain(self.whole.keys().cloned()).collect();
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
    }
}

impl Target {
    fn factors(&self, base: &ParameterSpec, number: usize) -> [ParameterSpec; 2] {
        let (stack, inputs) = (&base.shape[..base.shape.len() - 2], base.shape[base.shape.len() - 1]);
        let (matrices, rank, outputs) = (stack.iter().product::<usize>(), self.rank, self.rows.len());
        let factor = |part: Part, width: usize, saved: Vec<usize>| {
            let spell = |key: &String| {
                let spelling = Spelling::of([(format!("{key}.lora_{part:?}.weight"), saved.clone())]);
                spelling.reversing((part == Part::B).then_some([matrices, rank, width]))
            };
            ParameterSpec {
                name: format!("{}.{number}.lora_{part:?}", base.name),
                shape: [stack, &[rank, width]].concat(),
                part: Some(part),
                is_packable: false,
                spellings: [&self.saved_key, &self.key].map(spell).into(),
                ..base.clone()
            }
        };
        [
            factor(Part::A, inputs, vec![matrices * rank, inputs]),
            factor(Part::B, outputs, vec![outputs, rank * matrices]),
        ]
    }
}

fn scale_of(alpha: f64, rank: usize, is_rank_stabilized: bool) -> f32 {
    (alpha / if is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }) as f32
}
