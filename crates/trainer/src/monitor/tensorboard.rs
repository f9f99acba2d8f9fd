//! TensorBoard's event files: `Event` messages in TFRecord framing.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use chrono::Local;
use flashover_core::{Job, Metrics};
use flashover_files::Blame;
use prost::Message;

/// The fields that we use of TensorBoard's `event.proto` and `summary.proto`.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that a zero is written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

pub(super) struct TensorBoard {
    file: File,
    path: PathBuf,
    /// A write has failed. TensorBoard reads nothing after a torn record, so no more are written.
    is_broken: bool,
}

impl TensorBoard {
    pub(super) fn create(job: &Job, output: &Path) -> Result<Self> {
        let now = Local::now();
        let by_date = || output.join("runs").join(now.format("%b%d_%H-%M-%S").to_string());
        let folder = job.logging_dir.clone().unwrap_or_else(by_date);
        let path = folder.join(format!("events.out.tfevents.{}.flashover.{}", now.timestamp(), std::process::id()));
        let file = fs::create_dir_all(&folder).and_then(|()| File::options().create(true).append(true).open(&path));
        let file = file.with_context(|| format!("cannot write in logging_dir {}", folder.display())).users_mistake()?;
        let mut board = Self { file, path, is_broken: false };
        board.write(Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() })?;
        Ok(board)
    }

    /// A failure costs the rest of the event file, and never the training.
    pub(super) fn record(&mut self, entry: &Metrics) {
        if self.is_broken {
            return;
        }
        // The tags are transformers'.
        let scalar = |(name, value): (&str, f64)| Scalar {
            tag: name.strip_prefix("eval_").map_or_else(|| format!("train/{name}"), |name| format!("eval/{name}")),
            simple_value: Some(value as f32),
        };
        let (step, numbers) = super::numbers(entry);
        let summary = Some(Summary { value: numbers.map(scalar).collect() });
        if let Err(error) = self.write(Event { step: step as i64, summary, ..Event::default() }) {
            tracing::warn!("TensorBoard gets no more metrics, and trainer_state.json has them all: {error:#}");
            self.is_broken = true;
        }
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let message = Event { wall_time: Local::now().timestamp_micros() as f64 / 1e6, ..event }.encode_to_vec();
        let length = (message.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &message, &checksum(&message)].concat();
        self.file.write_all(&record).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_file_that_cannot_be_written_ends_only_the_tracker() {
        let folder = tempfile::tempdir().unwrap();
        let mut board = TensorBoard::create(&Job::default(), folder.path()).unwrap();
        let (entry, header) = (json!({"step": 1, "loss": 2.0}), fs::read(&board.path).unwrap());
        let writable = std::mem::replace(&mut board.file, File::open(&board.path).unwrap());
        board.record(entry.as_object().unwrap());
        board.file = writable;
        board.record(entry.as_object().unwrap());
        assert!(board.is_broken && fs::read(&board.path).unwrap() == header);
    }
}
