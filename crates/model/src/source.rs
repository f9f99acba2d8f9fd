//! A model by folder or Hub name, opened in two stages so that a job is checked before any weight is downloaded.

use std::path::Path;

use anyhow::Result;
use flashover_files::hub::{Hub, Repository};
use flashover_files::refuse;

use crate::config::Config;
use crate::weights::Checkpoint;

/// A model whose config has been read and whose weights have not been touched.
pub struct ModelSource {
    repository: Repository,
    stored: Config,
    config: Config,
}

impl ModelSource {
    /// Opens a folder, or a model on the Hub, of which it fetches only `config.json`.
    pub fn open(hub: &Hub, name_or_path: &str) -> Result<Self> {
        Self::new(hub.model(name_or_path)?, name_or_path)
    }

    /// Opens a folder.
    pub fn local(folder: &Path) -> Result<Self> {
        Self::new(Repository::local(folder)?, &folder.display().to_string())
    }

    fn new(repository: Repository, name: &str) -> Result<Self> {
        if repository.fetch(|file| file == "config.json")?.is_empty() {
            if repository.files().iter().any(|file| file == "cbtm.json") {
                refuse!("{name} is a c-BTM ensemble, which only evaluates and generates; name one of its cbtm_experts");
            }
            let inner = repository.files().iter().rev().find_map(|file| file.strip_suffix("/config.json"));
            let hint = inner.map(|inner| format!("; did you mean its folder {inner}?")).unwrap_or_default();
            refuse!("{name} has no config.json, so it is not a Hugging Face model{hint}");
        }
        let config = Config::read(repository.folder())?;
        Ok(Self { repository, stored: config.clone(), config })
    }

    /// The model as it will be loaded.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Its files, the tokenizer among them.
    pub fn repository(&self) -> &Repository {
        &self.repository
    }

    /// Makes the embedding and the head long enough for `tokens` ids, rounded up to a multiple of `multiple_of`.
    /// It never shrinks them. New rows start as the mean of the old.
    pub fn grow_vocabulary(&mut self, tokens: usize, multiple_of: usize) -> Result<()> {
        self.config.grow_vocabulary(tokens, multiple_of)
    }

    /// The weights that a run on this model saved in `folder`.
    pub fn resumed(&self, folder: &Path) -> Result<Checkpoint> {
        Self::local(folder)?.checkpoint()
    }

    /// Fetches and maps the weights, and checks every tensor's name, shape and format. It loads nothing.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Checkpoint::open(&self.repository, &self.stored, self.config.clone())
    }
}
