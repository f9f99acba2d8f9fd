//! A study's file, and the jobs and `data_config`s that follow from it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_core::Job;
use flashover_files::{expand_home, from_value, from_value_closed, read_document, refuse};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::Routing;

pub(super) type Keys = Map<String, Value>;

pub(super) const GENERAL: &str = "general";
/// The folders and columns that are not a domain's or a variation's.
const RESERVED: [&str; 7] = ["average", "cbtm", "all_layers", "same_layers", "data", "base", GENERAL];
const SET_BY_THE_STUDY: [&str; 13] = [
    "dataset_name",
    "dataset_config",
    "output_dir",
    "save_model_dir",
    "save_final_model",
    "resume_from_checkpoint",
    "training_data_path",
    "validation_data_path",
    "validation_split",
    "data_config_path",
    "dry_run",
    "do_dataprocessing_only",
    "push_to_hub",
];
const OF_THE_BASE: [&str; 9] = [
    "model_name_or_path",
    "model_revision",
    "base_model_name_or_path",
    "tokenizer_name_or_path",
    "add_special_tokens",
    "embedding_size_multiple_of",
    "eos_token",
    "pad_token",
    "chat_template_path",
];
/// They make tokens of rows, and so do not apply to rows that are tokens already.
const FORM_KEYS: [&str; 7] = [
    "chat",
    "system_prompt",
    "dataset_text_field",
    "dataset_conversation_field",
    "data_formatter_template",
    "response_template",
    "instruction_template",
];
/// Each pair decides one thing, so a variation's key takes the place of the job's other one.
const RIVALS: [[&str; 2]; 2] = [["max_steps", "num_train_epochs"], ["warmup_steps", "warmup_ratio"]];
const AMOUNTS: [&str; 3] = ["max_examples", "max_tokens", "passes"];

#[derive(Deserialize)]
pub(super) struct Plan {
    pub(super) output_dir: PathBuf,
    /// Its keys, or the path of its file.
    job: Value,
    #[serde(skip)]
    pub(super) job_file: Option<PathBuf>,
    #[serde(default)]
    dataprocessor: Keys,
    /// Data sets as a `data_config` has them, with `validation_paths` besides.
    #[serde(default)]
    pub(super) domains: Vec<Keys>,
    /// In place of `domains`: a data set, and how many domains to find in it.
    pub(super) corpus: Option<Keys>,
    pub(super) clusters: Option<usize>,
    general: Option<Keys>,
    #[serde(default)]
    variations: Vec<Keys>,
    #[serde(default)]
    pub(super) baselines: bool,
    #[serde(default = "both_merges")]
    pub(super) merges: Vec<Merge>,
    #[serde(default)]
    pub(super) cbtm: Routing,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Merge {
    Average,
    Cbtm,
}

fn both_merges() -> Vec<Merge> {
    vec![Merge::Average, Merge::Cbtm]
}

/// One way to train an expert on each domain.
#[derive(Default)]
pub(super) struct Variation {
    pub(super) name: String,
    /// The base job's, with its own over them.
    pub(super) job: Keys,
    /// The domain's share of the mixture.
    mix: Option<f64>,
    mix_by: Option<Value>,
    amounts: Keys,
}

impl Plan {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let origin = path.display().to_string();
        let mut plan: Self = from_value_closed(&read_document(path)?, &origin)?;
        plan.output_dir = expand_home(&plan.output_dir.to_string_lossy()).into();
        plan.job_file = plan.job.as_str().map(|file| expand_home(file).into());
        if let Some(file) = &plan.job_file {
            plan.job = read_document(file)?;
        }
        plan.check().context(origin)?;
        Ok(plan)
    }

    fn check(&mut self) -> Result<()> {
        let Some(job) = self.job.as_object() else { refuse!("`job` must be a mapping of keys, or the path of a job") };
        refuse_any(job, &SET_BY_THE_STUDY, "`job`", "a study sets that itself")?;
        Job::from_document(&self.job, "job")?;
        self.cbtm.check()?;
        match (self.domains.is_empty(), &self.corpus, self.clusters) {
            (false, None, None) | (true, Some(_), Some(1..)) => {}
            _ => refuse!("give either `domains`, or a `corpus` and the number of `clusters` to find in it"),
        }
        refuse_any(&self.dataprocessor, &["type", "odm", "streaming"], "`dataprocessor`", "a study stores its data")?;
        for (list, entries) in [("domains", &mut self.domains), ("variations", &mut self.variations)] {
            let mut seen = BTreeSet::new();
            for entry in entries {
                let name: String = from_value(entry.get("name").unwrap_or(&Value::Null), &format!("{list}: name"))?;
                let is_word = name.chars().all(|letter| letter.is_alphanumeric() || "-_".contains(letter));
                if !is_word || !(1..=64).contains(&name.len()) || RESERVED.contains(&name.to_lowercase().as_str()) {
                    refuse!(
                        "{list}: `{name}` cannot name a folder; use up to 64 letters, digits, - and _, and none of {}",
                        RESERVED.join(", ")
                    );
                }
                if !seen.insert(name.to_lowercase()) {
                    refuse!("two {list} are named `{name}`; rename one");
                }
                entry.insert("name".into(), name.into());
            }
        }
        self.data_sets()
            .try_for_each(|entry| refuse_any(entry, &["sampling"], "a data set", "use a variation's `mix`"))?;
        self.variations().map(drop)
    }

    pub(super) fn data_sets(&self) -> impl Iterator<Item = &Keys> {
        self.domains.iter().chain(&self.corpus).chain(&self.general)
    }

    /// The job that every variation starts from.
    pub(super) fn base(&self) -> Variation {
        let job = self.job.as_object().cloned().unwrap_or_default();
        Variation { name: "experts".to_owned(), job, ..Variation::default() }
    }

    pub(super) fn variations(&self) -> Result<Vec<Variation>> {
        let read = |entry: &Keys| {
            let (mut own, mut variation) = (entry.clone(), self.base());
            variation.name = name_of(entry).to_owned();
            let origin = format!("the variation `{}`", variation.name);
            own.remove("name");
            variation.mix = from_value(&own.remove("mix").unwrap_or_default(), &format!("{origin}: mix"))?;
            variation.mix_by = own.remove("mix_by");
            variation.amounts = AMOUNTS.iter().filter_map(|&key| own.remove_entry(key)).collect();
            match variation.mix {
                Some(mix) if !(mix > 0.0 && mix <= 1.0) => refuse!("{origin}: mix must be above 0 and at most 1"),
                Some(mix) if mix < 1.0 && self.general.is_none() => refuse!("{origin}: mix needs `general` data"),
                _ => {}
            }
            refuse_any(&own, &SET_BY_THE_STUDY, &origin, "a study sets that itself")?;
            refuse_any(&own, &OF_THE_BASE, &origin, "a study has one base model, in `job`")?;
            variation.job.retain(|key, _| !is_displaced(key, &own));
            variation.job.extend(own);
            Job::from_document(&variation.job.clone().into(), &origin)?;
            Ok(variation)
        };
        if self.variations.is_empty() { Ok(vec![self.base()]) } else { self.variations.iter().map(read).collect() }
    }

    /// Takes domains whose rows are tokens, in place of the corpus.
    pub(super) fn set_discovered(&mut self, domains: Vec<Keys>) {
        self.domains = domains;
        self.job.as_object_mut().into_iter().chain(&mut self.variations).for_each(without_forms);
    }

    /// The `data_config` of all that is held out.
    pub(super) fn held_out(&self) -> Value {
        let general = self.general_entry().filter(|it| it.contains_key("split") || it.contains_key("validation_paths"));
        self.data_config(self.domains.iter().chain(&general).flat_map(split).collect(), [])
    }

    /// The `data_config` of one expert.
    pub(super) fn data_of(&self, domain: &Keys, variation: &Variation) -> Value {
        let mut datasets = split(domain);
        datasets.truncate(if holds_nothing_back(domain) { 1 } else { 2 });
        datasets[0].extend(variation.amounts.clone());
        let mixed = variation.mix.filter(|&mix| mix < 1.0).zip(self.general_entry());
        let Some((mix, general)) = mixed else { return self.data_config(datasets, []) };
        let is_split = general.contains_key("validation_paths");
        let mut general = if is_split { split(&general) } else { vec![general] };
        datasets[0].insert("sampling".into(), mix.into());
        general[0].insert("sampling".into(), (1.0 - mix).into());
        let until = ("mix_until".to_owned(), datasets[0]["name"].clone());
        let unit = variation.mix_by.clone().map(|unit| ("mix_by".to_owned(), unit));
        self.data_config([datasets, general].concat(), unit.into_iter().chain([until]))
    }

    fn general_entry(&self) -> Option<Keys> {
        self.general.as_ref().map(|entry| named(entry, GENERAL))
    }

    fn data_config(&self, datasets: Vec<Keys>, mixing: impl IntoIterator<Item = (String, Value)>) -> Value {
        let mut processor = self.dataprocessor.clone();
        processor.extend(mixing);
        json!({"dataprocessor": processor, "datasets": datasets})
    }
}

pub(super) fn name_of(entry: &Keys) -> &str {
    entry["name"].as_str().expect("names were checked")
}

/// Whether it names the very files that it trains on as its `validation_paths`, which is no accident.
pub(super) fn holds_nothing_back(domain: &Keys) -> bool {
    domain.get("validation_paths").is_some_and(|paths| Some(paths) == domain.get("data_paths"))
}

pub(super) fn named(entry: &Keys, name: &str) -> Keys {
    let mut entry = entry.clone();
    entry.insert("name".into(), name.into());
    entry
}

pub(super) fn without_forms(job: &mut Keys) {
    job.retain(|key, _| !FORM_KEYS.contains(&key.as_str()));
}

/// Whether a `key` of the base job would defeat a variation's `own` keys, or has no meaning beside them.
fn is_displaced(key: &str, own: &Keys) -> bool {
    let has_rival = RIVALS.iter().any(|pair| pair.contains(&key) && pair.iter().any(|&key| own.contains_key(key)));
    let tunes_fully = own.get("peft_method").is_some_and(|method| method.is_null() || *method == "none");
    has_rival || (tunes_fully && Job::keys().iter().any(|known| known.name == key && known.group == "LoRA"))
}

/// The data set that trains, and then the one that is held out if that has files of its own.
fn split(domain: &Keys) -> Vec<Keys> {
    let mut training = domain.clone();
    let Some(paths) = training.remove("validation_paths") else {
        training.entry("split").or_insert(json!({"train": 0.9, "validation": 0.1}));
        return vec![training];
    };
    let mut validation = training.clone();
    validation.retain(|key, _| !AMOUNTS.contains(&key.as_str()));
    validation.extend([("data_paths".to_owned(), paths), ("split".to_owned(), json!({"validation": 1}))]);
    training.remove("max_validation_examples");
    training.entry("split").or_insert(json!({"train": 1}));
    vec![named(&training, &format!("{} (training)", name_of(domain))), validation]
}

fn refuse_any(keys: &Keys, refused: &[&str], origin: &str, reason: &str) -> Result<()> {
    match refused.iter().find(|&&key| keys.get(key).is_some_and(|value| !value.is_null())) {
        Some(key) => refuse!("{origin} has `{key}`; remove it: {reason}"),
        None => Ok(()),
    }
}
