//! `training_logs.jsonl`, byte for byte in fms-hf-tuning's layout.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_core::Metrics;

use crate::folder::prepare_file;

pub(super) struct FileLogger(PathBuf);

impl FileLogger {
    /// The file itself appears with its first line.
    pub(super) fn new(path: &Path) -> Result<Self> {
        prepare_file("training_logs_filename", path)?;
        Ok(Self(path.to_owned()))
    }

    pub(super) fn record(&self, entry: &Metrics) -> Result<()> {
        let Some(line) = line(entry, chrono::Local::now().naive_local()) else { return Ok(()) };
        let file = File::options().create(true).append(true).open(&self.0);
        let written = file.and_then(|mut file| file.write_all(line.as_bytes()));
        written.with_context(|| format!("cannot write {}", self.0.display()))
    }
}

fn line(entry: &Metrics, time: chrono::NaiveDateTime) -> Option<String> {
    let losses = [("training_loss", "loss"), ("validation_loss", "eval_loss")];
    let (name, value) = losses.into_iter().find_map(|(name, key)| Some((name, entry.get(key)?)))?;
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
