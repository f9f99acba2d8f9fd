//! What must not change between a checkpoint and the run that resumes it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result};
use flashover_core::Job;
use flashover_files::hub::Repository;
use flashover_files::{read_document, refuse};
use flashover_model::is_weights_file;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

/// A weights file is known by this many evenly spaced samples, which cover all of one under 8 MiB.
const SAMPLES: u64 = 2048;
const SAMPLE_BYTES: u64 = 4096;

/// Descriptions of a run's model, data and data order, each under the words that a refusal uses for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity(BTreeMap<String, String>);

impl Identity {
    /// `model` has its weights fetched, and `vocabulary` includes any growth.
    pub(crate) fn new(job: &Job, model: &Repository, vocabulary: usize, data_fingerprint: String) -> Result<Self> {
        let parts = [
            ("model", fingerprint(model)?),
            ("vocabulary size", vocabulary.to_string()),
            ("training data", data_fingerprint),
            ("train_sampling_strategy", job.train_sampling_strategy.to_string()),
            ("data seed", job.data_seed.unwrap_or(job.seed).to_string()),
            ("examples in a step", (job.per_device_train_batch_size * job.gradient_accumulation_steps).to_string()),
            ("trainable_layers", job.trainable_layers.as_ref().map_or("all".to_owned(), ToString::to_string)),
        ];
        Ok(Self(parts.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()))
    }

    /// Refuses to continue the run that wrote `checkpoint` unless this one is the same.
    pub(crate) fn check_against(&self, recorded: &Self, checkpoint: &Path) -> Result<()> {
        let change = |(name, now): (&String, &String)| {
            let then = recorded.0.get(name).filter(|then| *then != now)?;
            Some(format!("{name} ({then} then, {now} now)"))
        };
        let changes: Vec<_> = self.0.iter().filter_map(change).collect();
        if !changes.is_empty() {
            refuse!(
                "cannot resume from {}, as this job differs in its {}; undo that, choose another output_dir, or set \
                 resume_from_checkpoint to false to start afresh",
                checkpoint.display(),
                changes.join(" and ")
            );
        }
        Ok(())
    }
}

/// Of contents and not of names, so that a model may move between runs.
fn fingerprint(model: &Repository) -> Result<String> {
    let mut hash = Xxh3::new();
    hash.update(read_document(&model.folder().join("config.json"))?.to_string().as_bytes());
    let weights = model.files().iter().filter(|name| is_weights_file(name)).map(|name| model.folder().join(name));
    for path in weights.filter(|path| path.exists()) {
        sample(&path, &mut hash).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(format!("{:016x}", hash.digest()))
}

fn sample(path: &Path, hash: &mut Xxh3) -> io::Result<()> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    hash.update(&length.to_le_bytes());
    for start in (0..length).step_by((length / SAMPLES).max(SAMPLE_BYTES) as usize) {
        file.seek(SeekFrom::Start(start))?;
        io::copy(&mut (&file).take(SAMPLE_BYTES), hash)?;
    }
    Ok(())
}
