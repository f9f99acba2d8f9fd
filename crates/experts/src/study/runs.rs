//! One training run of a study, in a folder of its own: `job.json`, `data_config.json`, `run/` and `model/`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_core::Job;
use flashover_data::{Example, PreparedData, Purpose};
use flashover_files::{create_folder_of, read_document, refuse, write_atomically, write_atomically_with};
use flashover_trainer::Session;
use serde_json::{Value, json};

use super::plan::Keys;
use crate::corpus::data_session;

const SETTINGS_FILE: &str = "settings.json";
const FORMAT_VERSION: u64 = 1;

pub(super) struct Run {
    pub(super) folder: PathBuf,
    job: Keys,
    data_config: Value,
    /// All that shapes its model.
    pub(super) settings: Keys,
}

impl Run {
    /// `data` identifies the examples. A finished run with other settings is refused, since it would be lost.
    pub(super) fn new(folder: PathBuf, job: Keys, data_config: Value, data: Value) -> Result<Self> {
        let typed = json!(Job::from_document(&job.clone().into(), &folder.display().to_string())?);
        let shaping = Job::KEYS.iter().filter(|key| matches!(key.group, "Model" | "Data" | "Training" | "LoRA"));
        let stated = shaping.filter(|key| job.contains_key(key.name) && !["device", "cache_dir"].contains(&key.name));
        let mut settings: Keys = stated.map(|key| (key.name.to_owned(), typed[key.name].clone())).collect();
        settings.extend([("data".to_owned(), data), ("format_version".to_owned(), FORMAT_VERSION.into())]);
        let run = Self { folder, job, data_config, settings };
        if let Some(key) = run.changed_setting().filter(|_| run.is_finished()) {
            let folder = run.folder.display();
            refuse!("{folder} was trained with another `{key}`; rename the variation, or delete that folder");
        }
        Ok(run)
    }

    pub(super) fn model(&self) -> PathBuf {
        self.folder.join("model")
    }

    pub(super) fn is_finished(&self) -> bool {
        self.folder.join("run/.complete").exists() && self.model().join("config.json").exists()
    }

    fn changed_setting(&self) -> Option<String> {
        let recorded = read_document(&self.folder.join(SETTINGS_FILE)).ok()?;
        let mut keys = self.settings.keys().chain(recorded.as_object()?.keys());
        keys.find(|&key| self.settings.get(key) != recorded.get(key)).cloned()
    }

    /// Writes its files, and returns that of the job. It resumes, unless its settings have changed since it began.
    pub(super) fn prepare(&self) -> Result<PathBuf> {
        let (path, mut job) = (self.folder.join("job.json"), self.job.clone());
        let (data_config, output) = (self.folder.join("data_config.json"), self.folder.join("run"));
        if self.changed_setting().is_some() && output.exists() {
            let mut names = (1..).map(|number: u32| output.with_extension(format!("abandoned-{number}")));
            fs::rename(&output, names.find(|name| !name.exists()).expect("the numbers do not run out"))?;
        }
        let places = [("data_config_path", &data_config), ("output_dir", &output), ("save_model_dir", &self.model())];
        job.extend(places.map(|(key, place)| (key.to_owned(), json!(place))));
        write_json(&data_config, &self.data_config)?;
        write_json(&self.folder.join(SETTINGS_FILE), &self.settings.clone().into())?;
        write_json(&path, &job.into())?;
        Ok(path)
    }
}

/// The data of `job` under a `data_config`, which is written to `path` first.
pub(super) fn read_data(
    job: &Keys,
    data_config: &Value,
    path: &Path,
    purpose: Purpose,
) -> Result<(Session, PreparedData)> {
    write_json(path, data_config)?;
    let mut job = job.clone();
    job.insert("data_config_path".into(), json!(path));
    let mut session = data_session(&Job::from_document(&job.into(), "job")?)?;
    let data = session.data(purpose)?;
    Ok((session, data))
}

/// As pretokenized rows.
pub(super) fn write_examples(path: &Path, examples: impl Iterator<Item = Result<Example>>) -> Result<()> {
    create_folder_of(path)?;
    write_atomically_with(path, |file| {
        for example in examples {
            let example = example?;
            let lengths: Vec<_> = example.sequences().map(|sequence| sequence.ids.len()).collect();
            writeln!(
                file,
                "{}",
                json!({"input_ids": example.ids(), "labels": example.labels(), "seq_lengths": lengths})
            )?;
        }
        Ok(())
    })
}

pub(super) fn write_json(path: &Path, json: &Value) -> Result<()> {
    create_folder_of(path)?;
    write_atomically(path, format!("{json:#}\n"))
}
