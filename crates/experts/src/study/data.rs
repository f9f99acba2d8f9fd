//! Reads a study's data, and writes the examples that it derives.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use flashover_core::Job;
use flashover_data::{Example, PreparedData, Purpose};
use flashover_files::{create_folder_of, write_atomically, write_atomically_with};
use flashover_trainer::Session;
use serde_json::{Value, json};

use super::plan::Keys;
use crate::corpus::data_session;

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
