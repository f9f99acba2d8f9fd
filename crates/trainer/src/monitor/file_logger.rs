//! `training_logs.jsonl`, byte for byte in fms-hf-tuning's layout.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_core::Metrics;
use flashover_files::create_folder_of;
use serde_json::Value;

use crate::folder::prepare_file;
use crate::state::TrainerState;

/// What a line calls each loss, and its key in the log.
const LOSSES: [(&str, &str); 2] = [("training_loss", "loss"), ("validation_loss", "eval_loss")];

/// Its file's name within `output_dir`.
pub(super) struct FileLogger(PathBuf);

impl FileLogger {
    /// The file itself appears with its first line.
    pub(super) fn new(output: &Path, name: &str) -> Result<Self> {
        prepare_file("training_logs_filename", &output.join(name))?;
        Ok(Self(name.into()))
    }

    pub(super) fn record(&self, output: &Path, entry: &Metrics) -> Result<()> {
        let Some(line) = line(entry, chrono::Local::now().naive_local()) else { return Ok(()) };
        let path = output.join(&self.0);
        create_folder_of(&path)?;
        let file = File::options().create(true).append(true).open(&path);
        let written = file.and_then(|mut file| file.write_all(line.as_bytes()));
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Cuts off the last run's lines that `state` does not have.
    pub(super) fn rewind(&self, output: &Path, state: &TrainerState) -> Result<()> {
        let path = output.join(&self.0);
        let Some(text) = path.is_file().then(|| fs::read(&path).ok()).flatten() else { return Ok(()) };
        let cut =
            File::options().write(true).open(&path).and_then(|file| file.set_len(kept_bytes(&text, state) as u64));
        cut.with_context(|| format!("cannot write {}", path.display()))
    }
}

fn kept_bytes(text: &[u8], state: &TrainerState) -> usize {
    let last_steps = LOSSES.map(|(name, key)| (name, state.series(key).next_back().map(|(step, _)| step as u64)));
    let (mut kept, mut later) = (text.len(), u64::MAX);
    for line in text.split_inclusive(|&byte| byte == b'\n').rev() {
        let is_torn = !line.ends_with(b"\n") && line.starts_with(b"{");
        let fields: Value = serde_json::from_slice(line).unwrap_or_default();
        let is_lost = |step: &u64| last_steps.iter().any(|&(name, last)| fields["name"] == name && Some(*step) > last);
        // A step that is higher than the one after it is an earlier run's.
        match fields["data"]["step"].as_u64().filter(|step| *step <= later && is_lost(step)) {
            Some(step) => later = step,
            None if is_torn => {}
            None => break,
        }
        kept -= line.len();
    }
    kept
}

fn line(entry: &Metrics, time: chrono::NaiveDateTime) -> Option<String> {
    let (name, value) = LOSSES.into_iter().find_map(|(name, key)| Some((name, entry.get(key)?)))?;
    let (epoch, step) = ((entry.get("epoch")?.as_f64()? * 100.0).round() / 100.0, entry.get("step")?);
    let time = time.format("%Y-%m-%dT%H:%M:%S%.6f");
    let data = format!(r#"{{"epoch": {epoch:?}, "step": {step}, "timestamp": "{time}", "value": {value}}}"#);
    Some(format!("{{\"data\": {data}, \"name\": \"{name}\"}}\n"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn lines_are_upstreams() {
        let time = "2026-01-31T12:00:00.123456".parse().unwrap();
        let line = |entry: serde_json::Value| super::line(entry.as_object().unwrap(), time);
        assert_eq!(
            line(json!({"loss": 0.83, "epoch": 0.999, "step": 5})).unwrap(),
            "{\"data\": {\"epoch\": 1.0, \"step\": 5, \"timestamp\": \"2026-01-31T12:00:00.123456\", \"value\": 0.83}, \
             \"name\": \"training_loss\"}\n"
        );
        assert!(line(json!({"eval_loss": 1.5, "epoch": 0.333, "step": 1})).unwrap().contains("0.33, \"step\""));
        assert_eq!(line(json!({"train_loss": 1.5, "epoch": 1.0, "step": 1})), None);
    }
}
