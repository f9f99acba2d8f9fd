//! What must not change between a checkpoint and the run that resumes it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result};
use flashover_core::Job;
use flashover_distributed::Group;
use flashover_files::hub::Repository;
use flashover_files::{read_document, refuse};
use flashover_model::{ModelSource, is_weights_file};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

/// A weights file is known by this many evenly spaced samples, which cover all of one under 8 MiB.
const SAMPLES: u64 = 2048;
const SAMPLE_BYTES: u64 = 4096;

/// Descriptions of a run's model, data and data order, each under the words that a refusal uses for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity(BTreeMap<String, String>);

impl Identity {
    /// `model` has its weights fetched.
    pub(crate) fn new(job: &Job, micro_batches: usize, model: &ModelSource, data_fingerprint: String) -> Result<Self> {
        let parts = [
            ("model", model.repositories().map(fingerprint).collect::<Result<_>>()?),
            ("adapter", model.config().adapter.as_ref().map_or("none".to_owned(), |adapter| adapter.fingerprint())),
            ("vocabulary size", model.config().vocabulary.to_string()),
            ("training data", data_fingerprint),
            ("train_sampling_strategy", job.train_sampling_strategy.to_string()),
            ("data seed", job.data_seed.unwrap_or(job.seed).to_string()),
            ("examples in a step", (job.per_device_train_batch_size * micro_batches).to_string()),
            ("trainable_layers", job.trainable_layers.as_ref().map_or("all".to_owned(), ToString::to_string)),
        ];
        Ok(Self(parts.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()))
    }

    /// Refuses to continue the run that wrote `checkpoint` unless this one is the same.
    pub(crate) fn check_against(&self, recorded: &Self, checkpoint: &Path) -> Result<()> {
        let changes = self.differences(recorded, ["then", "now"]);
        if !changes.is_empty() {
            refuse!(
                "cannot resume from {}, as this job differs in its {changes}; undo that, choose another output_dir, or \
                 set resume_from_checkpoint to false to start afresh",
                checkpoint.display()
            );
        }
        Ok(())
    }

    /// Refuses ranks that find different files under the same names.
    pub(crate) fn check_among(&self, world: &Group) -> Result<()> {
        let all = world.gather(self)?;
        let Some((rank, other)) = all.iter().enumerate().find(|(_, other)| **other != all[0]) else { return Ok(()) };
        let changes = other.differences(&all[0], ["on rank 0", &format!("on rank {rank}")]);
        refuse!("the ranks differ in their {changes}; give every node the same files")
    }

    fn differences(&self, other: &Self, [there, here]: [&str; 2]) -> String {
        let change = |(name, own): (&String, &String)| {
            let theirs = other.0.get(name).filter(|theirs| *theirs != own)?;
            Some(format!("{name} ({theirs} {there}, {own} {here})"))
        };
        self.0.iter().filter_map(change).collect::<Vec<_>>().join(" and ")
    }
}

/// Of contents and not of names, so that a model may move between runs.
fn fingerprint(model: &Repository) -> Result<String> {
    let mut hash = Xxh3::new();
    let has = |wanted: &&str| model.files().iter().any(|name| name == wanted);
    let config = ["adapter_config.json"].into_iter().find(has).unwrap_or("config.json");
    hash.update(read_document(&model.folder().join(config))?.to_string().as_bytes());
    let has_safetensors = model.files().iter().any(|name| is_weights_file(name));
    let is_other =
        |name: &str| ["pytorch_model", "adapter_model", "gptq_model"].iter().any(|start| name.starts_with(start));
    let is_read = |name: &&String| if has_safetensors { is_weights_file(name) } else { is_other(name) };
    let weights = model.files().iter().filter(is_read).map(|name| model.folder().join(name));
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
