//! The card of a trained model or adapter: its base, data, settings and results.

use std::path::Path;

use anyhow::Result;
use flashover_core::Job;
use flashover_files::card::{Measurement, ModelCard, escape, public_name};
use flashover_files::read_document;
use serde_json::{Value, json};

use crate::state::{RunState, mean};

/// Listed even at their defaults. Other keys are listed if the job changes them.
const MAIN_KEYS: [&str; 8] = [
    "max_seq_length",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "optim",
    "learning_rate",
    "lr_scheduler_type",
    "weight_decay",
    "seed",
];
/// These do not shape the model, and may hold addresses or credentials.
const UNLISTED_GROUPS: [&str; 6] = ["Memory", "Evaluation", "Saving", "Publishing", "Logging", "Inspection"];
const MAX_VALUE_CHARACTERS: usize = 300;
/// The training loss is the mean of at most this many last steps.
const LAST_STEPS: usize = 10;

/// Writes the card of the weights in `folder`, which are those of `step`.
pub(super) fn write(job: &Job, base_name: &str, state: &RunState, step: usize, folder: &Path) -> Result<()> {
    let is_adapter = folder.join("adapter_config.json").exists();
    let (base, name) = (public_name(base_name), model_name(job));
    let mut card = ModelCard::new(&name, if is_adapter { "peft" } else { "transformers" });
    card.base_models(if is_adapter { "adapter" } else { "finetune" }, [base_name]);
    card.tag(if is_adapter { "lora" } else { "sft" });
    card.paragraph(&format!(
        "{} {}, trained with Flashover {}. The licences of that model and of the data apply to it.",
        if is_adapter { "A LoRA adapter for" } else { "A fine-tuned version of" },
        escape(&base),
        env!("CARGO_PKG_VERSION")
    ));

    card.heading("Data");
    let data = data_sets(job);
    data.iter().filter(|set| set.trains).flat_map(|set| &set.sources).for_each(|source| card.dataset(source));
    card.table(["Name", "Source", "Use"], data.iter().map(DataSet::row));
    card.heading("Settings");
    card.table(["Key", "Value"], settings(job, is_adapter));
    card.heading("Training");
    card.table(["Measure", "Value"], progress(state, step));
    card.results(&name, &measurements(state, step, &data));
    card.write(folder)
}

pub(super) fn of_merged(home: &Path, adapter: &str, base: &str) -> ModelCard {
    let mut card = ModelCard::new(&home.file_name().unwrap_or_default().to_string_lossy(), "transformers");
    card.base_models("finetune", [base]);
    let [adapter, base] = [adapter, base].map(|name| escape(&public_name(name)));
    let version = env!("CARGO_PKG_VERSION");
    card.paragraph(&format!("{base} with the adapter {adapter} merged into it by Flashover {version}."));
    card.paragraph("The adapter's card has its data, settings and results.");
    card
}

fn model_name(job: &Job) -> String {
    let last = |name: &str| name.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_owned();
    match (&job.hub_model_id, &job.run_name) {
        (Some(id), _) => last(id),
        (None, Some(name)) => name.clone(),
        (None, None) => format!("{}-tuned", last(&job.model_name_or_path)),
    }
}

struct DataSet {
    name: String,
    sources: Vec<String>,
    trains: bool,
    validates: bool,
    /// Its keys that say how much of it is used.
    amounts: Vec<String>,
}

impl DataSet {
    fn of_path(name: &str, path: &str, trains: bool) -> Self {
        Self { name: name.into(), sources: vec![path.into()], trains, validates: !trains, amounts: Vec::new() }
    }

    fn of_entry(number: usize, entry: &Value) -> Self {
        let paths = entry["data_paths"].as_array().map_or(std::slice::from_ref(&entry["data_paths"]), Vec::as_slice);
        let has_part = |part: &str| text(&entry["split"][part]).parse().is_ok_and(|share: f64| share > 0.0);
        let amounts = ["where", "where_not", "sampling", "max_examples", "max_tokens", "passes"].into_iter();
        let amounts = amounts.filter(|key| !entry[key].is_null()).map(|key| format!("{key} {}", text(&entry[key])));
        Self {
            name: if entry["name"].is_null() { format!("dataset_{number}") } else { text(&entry["name"]) },
            sources: paths.iter().map(text).collect(),
            trains: entry["split"].is_null() || has_part("train"),
            validates: has_part("validation"),
            amounts: amounts.collect(),
        }
    }

    fn row(&self) -> [String; 3] {
        let uses = [(self.trains, "training"), (self.validates, "validation")];
        let uses = uses.into_iter().filter(|(applies, _)| *applies).map(|(_, name)| name.to_owned());
        let sources: Vec<_> = self.sources.iter().map(|source| public_name(source)).collect();
        [self.name.clone(), sources.join(", "), uses.chain(self.amounts.clone()).collect::<Vec<_>>().join(", ")]
    }
}

fn data_sets(job: &Job) -> Vec<DataSet> {
    let Some(path) = &job.data_config_path else {
        let training = job.training_data_path.iter().map(|path| DataSet::of_path("training", path, true));
        let validation = job.validation_data_path.iter().map(|path| DataSet::of_path("validation", path, false));
        return training.chain(validation).collect();
    };
    // A file that has gone since the run began must not cost it a checkpoint.
    match read_document(path).ok().and_then(|config| config["datasets"].as_array().cloned()) {
        Some(entries) => (1..).zip(&entries).map(|(number, entry)| DataSet::of_entry(number, entry)).collect(),
        None => vec![DataSet::of_path("data_config", &path.to_string_lossy(), true)],
    }
}

fn settings(job: &Job, is_adapter: bool) -> Vec<[String; 2]> {
    let (values, defaults) = (json!(job), json!(Job::default()));
    let is_listed = |name: &str| {
        let is_main = MAIN_KEYS.contains(&name) || (is_adapter && ["r", "lora_alpha"].contains(&name));
        let names_a_place = ["_path", "_dir", "_file"].iter().any(|end| name.ends_with(end));
        is_main || (values[name] != defaults[name] && !names_a_place)
    };
    let keys = Job::KEYS.iter().filter(|key| !UNLISTED_GROUPS.contains(&key.group) && is_listed(key.name));
    keys.map(|key| [key.name.to_owned(), text(&values[key.name])]).collect()
}

fn text(value: &Value) -> String {
    let whole = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    match whole.char_indices().nth(MAX_VALUE_CHARACTERS) {
        Some((end, _)) => format!("{}…", &whole[..end]),
        None => whole,
    }
}

fn progress(state: &RunState, step: usize) -> Vec<[String; 2]> {
    let (trainer, losses) = (&state.trainer, &state.losses[..step.min(state.losses.len())]);
    let mut rows = vec![["Steps".to_owned(), format!("{step} of {}", trainer.max_steps)]];
    if step == trainer.global_step {
        rows.push(["Epochs".to_owned(), format!("{:.2}", trainer.epoch)]);
        rows.push(["Tokens".to_owned(), trainer.num_input_tokens_seen.to_string()]);
    }
    if let Some(first) = losses.first() {
        let last = &losses[losses.len().saturating_sub(LAST_STEPS)..];
        rows.push(["Training loss of step 1".to_owned(), format!("{first:.4}")]);
        rows.push([
            format!("Mean training loss of steps {} to {step}", step + 1 - last.len()),
            format!("{:.4}", mean(last)),
        ]);
    }
    rows
}

/// Only an evaluation of these very weights counts.
fn measurements(state: &RunState, step: usize, data: &[DataSet]) -> Vec<Measurement> {
    let mut entries = state.trainer.log_history.iter().filter(|entry| entry.get("step") == Some(&step.into()));
    let Some(entry) = entries.rfind(|entry| entry.contains_key("eval_loss")) else { return Vec::new() };
    let measurement = |dataset: &str, loss: &Value| Some(Measurement::new(dataset, loss.as_f64()?));
    let by_name =
        entry.iter().filter_map(|(key, loss)| measurement(key.strip_prefix("eval_")?.strip_suffix("_loss")?, loss));
    let by_name: Vec<_> = by_name.collect();
    if !by_name.is_empty() {
        return by_name;
    }
    let only = data.iter().find(|set| set.validates).map_or("validation", |set| &set.name);
    measurement(only, &entry["eval_loss"]).into_iter().collect()
}
