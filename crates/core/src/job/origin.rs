//! What a job knows of how it was written, and the saved form that keeps that.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_files::{from_value, refuse};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Job;

/// The key of a saved job that holds its [`Record`].
const RECORD_KEY: &str = "saved_job";
/// The key under which a saved model's job describes that model. It is no part of the job.
const MODEL_KEY: &str = "saved_model";
const FORMAT_VERSION: u64 = 1;

/// All of a job that is not the value of a key.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Origin {
    pub(super) file: Option<PathBuf>,
    pub(super) given: BTreeSet<String>,
    /// Other tools' files that it names, by key.
    pub(super) foreign_files: Vec<(&'static str, PathBuf)>,
    pub(super) notices: Vec<String>,
    pub(super) wants_every_gpu: bool,
    /// It says `do_train: false`.
    pub(super) declines_training: bool,
}

/// A saved job has every key, so this says which of them its author wrote, and in which file.
#[derive(Serialize, Deserialize)]
struct Record {
    format_version: u64,
    file: Option<String>,
    written: BTreeSet<String>,
}

impl Job {
    /// Whether the user wrote `key`, in the file or as a flag, even if at its default.
    pub fn is_given(&self, key: &str) -> bool {
        self.origin.given.contains(key)
    }

    /// What reading the job found worth saying, such as keys that are ignored. The caller logs them.
    pub fn notices(&self) -> &[String] {
        &self.origin.notices
    }

    /// The files that make up the job, each with what an error calls it. The data and the model are not among them.
    pub fn input_files(&self) -> Vec<(&'static str, PathBuf)> {
        let template = self.chat_template.as_deref().map(Path::new).filter(|path| path.is_file());
        let own = [
            ("the job", self.origin.file.as_deref()),
            ("data_config_path", self.data_config_path.as_deref()),
            ("acceleration_framework_config_file", self.acceleration_framework_config_file.as_deref()),
            ("chat_template", template),
        ];
        let own = own.into_iter().filter_map(|(name, path)| Some((name, path?.to_owned())));
        own.chain(self.origin.foreign_files.clone()).collect()
    }

    /// Refuses a job that is meant only for `eval` and `generate`.
    pub fn check_trains(&self) -> Result<()> {
        if self.origin.declines_training {
            refuse!("the job says `do_train: false`; remove the key to train, or run `flashover eval` to evaluate");
        }
        Ok(())
    }

    /// Every key but those that hold secrets, as a document that reads as the same job.
    pub fn to_document(&self) -> Value {
        let mut document = json!(self);
        let written = self.origin.given.iter().filter(|key| document.get(key).is_some()).cloned().collect();
        document[RECORD_KEY] = json!(Record { format_version: FORMAT_VERSION, file: self.file_name(), written });
        document
    }

    /// Whether `saved`, from [`Job::to_document`], was read from this job's file. `None` if that is not known.
    pub fn shares_file_with(&self, saved: &Value) -> Option<bool> {
        Some(saved[RECORD_KEY]["file"].as_str()? == self.file_name()?)
    }

    /// Without its folder, so that a project may move.
    fn file_name(&self) -> Option<String> {
        Some(self.origin.file.as_ref()?.file_name()?.to_string_lossy().into_owned())
    }
}

/// A job's keys, less the defaults that saving it filled in.
pub(super) fn as_written(document: &Map<String, Value>, origin: &str) -> Result<Map<String, Value>> {
    let mut keys = document.clone();
    keys.shift_remove(MODEL_KEY);
    let Some(record) = keys.shift_remove(RECORD_KEY) else { return Ok(keys) };
    if let Some(version) = record["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
        refuse!("{origin} has job format {version}, and this release reads format {FORMAT_VERSION}; upgrade Flashover");
    }
    let (record, defaults): (Record, _) =
        (from_value(&record, &format!("{origin}: {RECORD_KEY}"))?, json!(Job::default()));
    keys.retain(|key, value| record.written.contains(key) || defaults.get(key) != Some(value));
    Ok(keys)
}
