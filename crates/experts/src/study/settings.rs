//! All that shapes one run's model, which its `settings.json` keeps so that a rerun can tell whether it still stands.

use std::path::Path;

use anyhow::Result;
use flashover_core::{Job, Key, PeftMethod};
use flashover_files::{read_document, refuse};
use serde_json::{Value, json};

use super::plan::Keys;

/// Format 1 has no `base`, and has only the keys that the job wrote under their own names, of [`FIRST_GROUPS`].
const FORMAT_VERSION: u64 = 2;
const FIRST_GROUPS: [&str; 4] = ["Model", "Data", "Training", "LoRA"];
/// They say where the base is, which matters only if its fingerprint is not known.
const BASE_NAMES: [&str; 3] = ["model_name_or_path", "model_revision", "base_model_name_or_path"];
/// Beyond those of training and LoRA. The other data keys act only through the examples.
const OTHER_SHAPING_KEYS: [&str; 11] = [
    "torch_dtype",
    "add_special_tokens",
    "embedding_size_multiple_of",
    "train_sampling_strategy",
    "data_seed",
    "bnb_qlora",
    "early_stopping_patience",
    "early_stopping_threshold",
    "load_best_model_at_end",
    "metric_for_best_model",
    "greater_is_better",
];

#[derive(Clone)]
pub(super) struct Settings {
    written: Keys,
    job: Job,
    /// The fingerprint of the base model's config and weights.
    base: String,
    examples: Examples,
}

/// What identifies the examples that a run trains on.
#[derive(Clone)]
pub(super) enum Examples {
    Fingerprint(String),
    /// A baseline's are those of these experts.
    OfExperts(Vec<Settings>),
}

/// How a run's settings differ from those that it was started with.
pub(super) enum Change {
    Base,
    Examples,
    Key { name: &'static str, then: Value },
}

impl Settings {
    pub(super) fn new(written: Keys, origin: &str, base: &str, examples: Examples) -> Result<Self> {
        let job = Job::from_document(&written.clone().into(), origin)?;
        Ok(Self { written, job, base: base.to_owned(), examples })
    }

    /// The job's keys, as the plan has them.
    pub(super) fn written(&self) -> &Keys {
        &self.written
    }

    pub(super) fn job(&self) -> &Job {
        &self.job
    }

    pub(super) fn to_record(&self) -> Value {
        let values = json!(self.job);
        let mut record: Keys = self.shaping_keys().map(|key| (key.name.to_owned(), values[key.name].clone())).collect();
        let data = match &self.examples {
            Examples::Fingerprint(fingerprint) => json!(fingerprint),
            Examples::OfExperts(experts) => experts.iter().map(Self::to_record).collect(),
        };
        let own = [("base", json!(self.base)), ("data", data), ("format_version", json!(FORMAT_VERSION))];
        record.extend(own.map(|(name, value)| (name.to_owned(), value)));
        record.into()
    }

    pub(super) fn change_from(&self, record: &Value) -> Option<Change> {
        if knows_base(record) && record["base"] != self.base {
            return Some(Change::Base);
        }
        let (now, defaults) = (json!(self.job), json!(Job::default()));
        let is_known = |key: &&Key| match knows_base(record) {
            true => !BASE_NAMES.contains(&key.name),
            false => {
                record.get(key.name).is_some()
                    || (FIRST_GROUPS.contains(&key.group) && self.written.contains_key(key.name))
            }
        };
        for &Key { name, .. } in self.shaping_keys().filter(is_known) {
            let then = record.get(name).unwrap_or(&defaults[name]);
            if *then != now[name] {
                return Some(Change::Key { name, then: then.clone() });
            }
        }
        let has_same_examples = match (&self.examples, &record["data"]) {
            (Examples::Fingerprint(own), Value::String(theirs)) => own == theirs,
            (Examples::OfExperts(own), Value::Array(theirs)) => {
                own.len() == theirs.len()
                    && own.iter().zip(theirs).all(|(own, theirs)| own.change_from(theirs).is_none())
            }
            _ => false,
        };
        (!has_same_examples).then_some(Change::Examples)
    }

    fn shaping_keys(&self) -> impl Iterator<Item = &'static Key> {
        Job::keys().iter().filter(|key| match (key.group, key.name) {
            (_, "bf16" | "fp16") => false,
            (_, "num_train_epochs") => self.job.step_limit().is_none(),
            (_, "warmup_ratio") => !self.job.is_changed("warmup_steps"),
            ("LoRA", name) => name == "peft_method" || self.job.peft_method != PeftMethod::None,
            (group, name) => group == "Training" || BASE_NAMES.contains(&name) || OTHER_SHAPING_KEYS.contains(&name),
        })
    }
}

/// Whether a record has the base model's fingerprint.
pub(super) fn knows_base(record: &Value) -> bool {
    record["base"].is_string()
}

/// `None` if there is no such file.
pub(super) fn read_record(path: &Path) -> Result<Option<Value>> {
    let record = path.exists().then(|| read_document(path)).transpose()?;
    match record.as_ref().and_then(|record| record["format_version"].as_u64()) {
        Some(version) if version > FORMAT_VERSION => {
            refuse!(
                "{} has format {version}, and this release reads {FORMAT_VERSION}; upgrade Flashover",
                path.display()
            )
        }
        _ => Ok(record),
    }
}
