//! The keys of TRL's command line that say in other words what ours do, and the defaults that such a job counts on.

use anyhow::Result;
use flashover_files::{from_value, parse_bool, refuse};
use serde_json::{Map, Value};

use super::sources::{is_set, text_of};
use super::{Interval, Job, PeftMethod, Steps};

/// Each with what it becomes.
pub(super) const KEYS: &[(&str, &str)] = &[
    ("dataset_name", "`training_data_path`, and with an `eval_strategy`, `validation_data_path` too"),
    ("dataset_config", "The end of those paths, as in `owner/name/config`"),
    ("use_peft", "`peft_method: lora`, with a rank of 16 by default. If it is false, the keys of LoRA are ignored"),
    ("load_in_4bit", "`bnb_qlora`"),
    ("bnb_4bit_quant_type", "The format for that, `nf4` by default"),
    ("shuffle_dataset", "If it is false in GRPO or distillation, `train_sampling_strategy: sequential`"),
];

/// Those of [`KEYS`] that a job sets.
#[derive(Default)]
pub(super) struct TrlKeys(pub(super) Map<String, Value>);

impl TrlKeys {
    fn text(&self, key: &str) -> Option<String> {
        self.0.get(key).filter(|value| is_set(value)).map(text_of)
    }

    fn switch(&self, key: &str) -> Result<Option<bool>> {
        self.0.get(key).filter(|value| is_set(value)).map(|value| from_value(value, key)).transpose()
    }

    /// Adds our keys for them to `ours`, where that lacks them, and takes away what TRL would not act on.
    pub(super) fn translate(&self, ours: &mut Map<String, Value>) -> Result<()> {
        let given = |ours: &Map<String, Value>, key: &str| ours.get(key).filter(|value| is_set(value)).map(text_of);
        let mut said = Vec::new();
        if let Some(name) = self.text("dataset_name") {
            for event in ["eval", "save"] {
                let strategy = given(ours, &format!("{event}_strategy"));
                if strategy.map_or(event == "eval", |strategy| !strategy.eq_ignore_ascii_case("steps")) {
                    ours.shift_remove(&format!("{event}_steps"));
                }
            }
            // There it counts only for rows that have no other form, which need no key here.
            ours.retain(|key, value| key != "dataset_text_field" || value != "text");
            let path = self.text("dataset_config").map_or(name.clone(), |config| format!("{name}/{config}"));
            let evaluates = given(ours, "eval_strategy").is_some_and(|strategy| parse_bool(&strategy) != Some(false));
            if evaluates && ["validation_data_path", "validation_split"].iter().all(|key| !ours.contains_key(*key)) {
                said.extend([("validation_data_path", path.clone()), ("dataset_test_split", "test".into())]);
            }
            said.push(("training_data_path", path));
        } else if self.text("dataset_config").is_some() {
            refuse!("dataset_config needs a dataset_name");
        }
        match self.switch("use_peft")? {
            Some(true) => said.push(("peft_method", "lora".into())),
            Some(false) if given(ours, "peft_method").is_none() => {
                Job::lora_keys().for_each(|key| _ = ours.shift_remove(key))
            }
            _ => {}
        }
        if self.switch("load_in_4bit")? == Some(true) {
            said.push(("bnb_qlora", self.text("bnb_4bit_quant_type").unwrap_or("nf4".into())));
        }
        let objective = given(ours, "objective").unwrap_or_default().to_lowercase();
        if self.switch("shuffle_dataset")? == Some(false) && ["grpo", "distillation"].contains(&objective.as_str()) {
            said.push(("train_sampling_strategy", "sequential".into()));
        }
        said.into_iter().for_each(|(key, value)| _ = ours.entry(key).or_insert(value.into()));
        Ok(())
    }

    /// Gives the keys that `job` leaves unset TRL's defaults, if it is one of TRL's.
    pub(super) fn set_defaults(&self, job: &mut Job) {
        if self.text("use_peft").is_some() && job.peft_method == PeftMethod::Lora && !job.is_given("r") {
            job.r = 16;
        }
        if self.text("dataset_name").is_none() {
            return;
        } else if !job.is_given("logging_steps") && !job.is_given("logging_strategy") {
            (job.logging_strategy, job.logging_steps) = (Interval::Steps, Steps(10.0));
        }
        if !job.has_objective(Job::SUPERVISED) {
            return;
        } else if !job.is_given("learning_rate") {
            job.learning_rate = 2e-5;
        }
        if job.assistant_only_loss.is_none() {
            job.assistant_only_loss = Some(false);
            let notice =
                "as in TRL, all turns of a chat are learned; `assistant_only_loss: true` learns only the answers";
            job.origin.notices.push(notice.into());
        }
        if job.dataset_text_field.is_some() && job.response_template.is_none() {
            job.completion_only_loss.get_or_insert(false);
        }
    }
}
