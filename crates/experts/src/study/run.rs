//! One training run of a study, in a folder of its own: `job.json`, `data_config.json`, `settings.json`, `run/` and
//! `model/`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_files::{read_document, refuse};
use serde_json::{Value, json};

use super::data::write_json;
use super::plan::Keys;
use super::settings::{Change, Settings, knows_base, read_record};

pub(super) const FILES: [&str; 3] = [JOB_FILE, DATA_CONFIG_FILE, SETTINGS_FILE];
const JOB_FILE: &str = "job.json";
const DATA_CONFIG_FILE: &str = "data_config.json";
const SETTINGS_FILE: &str = "settings.json";
/// Keys that are never written to a file.
const SECRETS: [&str; 3] = ["mlflow_tracking_uri", "hub_token", "push_to_hub_token"];
/// A job that has none of them saves no checkpoints unless it is interrupted.
const CHECKPOINT_KEYS: [&str; 4] = ["save_strategy", "save_steps", "load_best_model_at_end", "early_stopping_patience"];

/// One of a study's jobs, ready for `flashover train`.
#[non_exhaustive]
pub struct Training {
    /// Its file.
    pub job: PathBuf,
    /// The environment variables that carry its password and its token, which the file lacks.
    pub secrets: Vec<(&'static str, String)>,
}

pub(super) struct Run {
    pub(super) folder: PathBuf,
    pub(super) settings: Settings,
    data_config: Value,
    /// What its folder said of it when the study began.
    record: Option<Value>,
    /// Whether it had finished by then, under a record that does not say from which weights.
    pub(super) has_unknown_base: bool,
}

impl Run {
    /// A finished run with other settings is refused, since it would be lost or misstated.
    pub(super) fn open(folder: PathBuf, settings: Settings, data_config: Value) -> Result<Self> {
        let record = read_record(&folder.join(SETTINGS_FILE))?;
        let mut run = Self { folder, settings, data_config, record, has_unknown_base: false };
        if !run.is_finished() {
            return Ok(run);
        }
        run.has_unknown_base = !run.record.as_ref().is_some_and(knows_base);
        let cause = match run.record.as_ref().map(|record| run.settings.change_from(record)) {
            Some(None) => return run.remove_stored_secrets().map(|()| run),
            None => format!("holds a model, but no {SETTINGS_FILE} that says how it was trained"),
            Some(Some(Change::Base)) => return Err(super::base::changed_since(&run.folder)),
            Some(Some(Change::Key { name, then })) => format!("was trained with another `{name}`, {then}"),
            Some(Some(Change::Examples)) => {
                "was trained with another `data`: its rows, their split or the way they are tokenized has changed"
                    .into()
            }
        };
        refuse!("{} {cause}; to train it anew, rename the variation or move that folder away", run.folder.display())
    }

    pub(super) fn model(&self) -> PathBuf {
        self.folder.join("model")
    }

    fn output(&self) -> PathBuf {
        self.folder.join("run")
    }

    pub(super) fn is_adapter(&self) -> bool {
        self.model().join("adapter_config.json").exists()
    }

    /// It stays so if its logs and checkpoints are cleared away.
    pub(super) fn is_finished(&self) -> bool {
        let has_model = self.is_adapter() || self.model().join("config.json").exists();
        has_model && (self.output().join(".complete").exists() || !self.output().exists())
    }

    pub(super) fn write_settings(&self) -> Result<()> {
        write_json(&self.folder.join(SETTINGS_FILE), &self.settings.to_record())
    }

    /// Writes its files. It resumes, unless its settings have changed since it began.
    pub(super) fn prepare(&self) -> Result<Training> {
        if self.record.as_ref().is_none_or(|record| self.settings.change_from(record).is_some()) {
            [self.model(), self.output()].iter().try_for_each(|folder| set_aside(folder))?;
        }
        let (path, typed) = (self.folder.join(JOB_FILE), self.settings.job());
        write_json(&self.folder.join(DATA_CONFIG_FILE), &self.data_config)?;
        self.write_settings()?;
        write_json(&path, &self.job().into())?;
        let secrets = [("MLFLOW_TRACKING_URI", &typed.mlflow_tracking_uri), ("HF_TOKEN", &typed.hub_token)];
        let secrets = secrets.into_iter().filter_map(|(variable, value)| Some((variable, value.clone()?))).collect();
        Ok(Training { job: path, secrets })
    }

    fn job(&self) -> Keys {
        let (mut job, typed) = (self.settings.written().clone(), self.settings.job());
        job.retain(|key, _| !SECRETS.contains(&key.as_str()));
        if CHECKPOINT_KEYS.iter().all(|&key| job.get(key).is_none_or(|value| value.is_null() || *value == false)) {
            job.insert("save_strategy".into(), "no".into());
        }
        // In one folder, the runs' curves would be drawn as one.
        let own: PathBuf = self.folder.iter().skip(self.folder.iter().count().saturating_sub(2)).collect();
        let places = [
            ("data_config_path", Some(self.folder.join(DATA_CONFIG_FILE))),
            ("output_dir", Some(self.output())),
            ("save_model_dir", Some(self.model())),
            ("logging_dir", typed.logging_dir.as_ref().map(|folder| folder.join(&own))),
        ];
        job.extend(places.into_iter().filter_map(|(key, place)| Some((key.to_owned(), json!(place?)))));
        job
    }

    /// A `job.json` beside settings of format 1 may have them.
    fn remove_stored_secrets(&self) -> Result<()> {
        let path = self.folder.join(JOB_FILE);
        match read_document(&path) {
            Ok(Value::Object(mut job)) if SECRETS.iter().any(|&key| job.contains_key(key)) => {
                job.retain(|key, _| !SECRETS.contains(&key.as_str()));
                write_json(&path, &job.into())
            }
            _ => Ok(()),
        }
    }
}

fn set_aside(folder: &Path) -> Result<()> {
    if !folder.exists() {
        return Ok(());
    }
    let mut names = (1..).map(|number: u32| folder.with_extension(format!("abandoned-{number}")));
    let name = names.find(|name| !name.exists()).expect("the numbers do not run out");
    tracing::info!("{} was begun with other settings, and is now {}", folder.display(), name.display());
    fs::rename(folder, name).with_context(|| format!("cannot move {}", folder.display()))
}
