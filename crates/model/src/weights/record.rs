//! What saved weights were trained on, where no file of transformers' or PEFT's has a place for it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result};
use flashover_files::hub::Repository;
use flashover_files::{from_value, read_document, refuse, write_atomically};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::is_weights_file;

/// Beside an adapter, it says what base model that was trained on. Beside any weights, it lists the tokens whose rows
/// trained in a frozen embedding.
pub const RECORD_FILE: &str = "flashover_weights.json";
const VERSION: u32 = 1;

/// A weights file is known by this many evenly spaced samples, which cover all of one under 8 MiB.
const SAMPLES: u64 = 2048;
const SAMPLE_BYTES: u64 = 4096;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    version: u32,
    pub(crate) base_fingerprint: Option<String>,
    /// The form that the base model's frozen weights had, such as `nf4`.
    pub(crate) packing: Option<String>,
    pub(crate) trained_tokens: Vec<u32>,
}

impl Record {
    pub(crate) fn new(base_fingerprint: Option<String>, packing: Option<String>, trained_tokens: Vec<u32>) -> Self {
        Self { version: VERSION, base_fingerprint, packing, trained_tokens }
    }

    /// An empty one, if there is none.
    pub(crate) fn read(repository: &Repository) -> Result<Self> {
        let Some(path) = repository.fetch(|name| name == RECORD_FILE)?.pop() else { return Ok(Self::default()) };
        let json = read_document(&path)?;
        if let Some(version) = json["version"].as_u64().filter(|&version| version > VERSION.into()) {
            refuse!("{} is of version {version}, and this program reads {VERSION}; upgrade Flashover", path.display());
        }
        from_value(&json, &path.display().to_string())
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        write_atomically(&folder.join(RECORD_FILE), serde_json::to_string_pretty(self)? + "\n")
    }
}

/// Of a model's or an adapter's config and fetched weights. It is of contents and not of names, so that a model may move.
pub fn fingerprint(model: &Repository) -> Result<String> {
    let mut hash = Xxh3::new();
    let has = |wanted: &&str| model.files().iter().any(|name| name == wanted);
    let config = ["adapter_config.json"].into_iter().find(has).unwrap_or("config.json");
    hash.update(read_document(&model.folder().join(config))?.to_string().as_bytes());
    let has_safetensors = model.files().iter().any(|name| is_weights_file(name));
    let is_other =
        |name: &str| ["pytorch_model", "adapter_model", "gptq_model"].iter().any(|start| name.starts_with(start));
    let is_read = |name: &&String| if has_safetensors { is_weights_file(name) } else { is_other(name) };
    let weights = model.files().iter().filter(is_read).map(|name| model.folder().join(name));
    weights.filter(|path| path.exists()).try_for_each(|path| hash_samples(&path, &mut hash))?;
    Ok(format!("{:016x}", hash.digest()))
}

/// Adds to `hash` the length of a weights file, and enough of its bytes to tell it from any other.
pub fn hash_samples(path: &Path, hash: &mut Xxh3) -> Result<()> {
    sample(path, hash).with_context(|| format!("cannot read {}", path.display()))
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
