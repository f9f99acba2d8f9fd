//! A model or an adapter by folder or Hub name, opened in two stages so that a job is checked before the base model's
//! weights are downloaded.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use flashover_files::hub::{Hub, Repository, is_tokenizer_file};
use flashover_files::{read_document, refuse};

use crate::adapter::{self, Adapter, LoraOptions, Stored};
use crate::config::Config;
use crate::weights::Checkpoint;

/// A model whose config has been read and whose weights have not been touched.
pub struct ModelSource {
    base: Repository,
    base_name: String,
    /// As the base model's files have it.
    stored: Config,
    /// If that is what was named. With it, the config that its tensors fit.
    adapter: Option<(Repository, Stored, Config)>,
    config: Config,
}

impl ModelSource {
    /// Opens a folder or a name on the Hub. An adapter is opened with the base model that it names.
    pub fn open(hub: &Hub, name_or_path: &str) -> Result<Self> {
        Self::open_on(hub, name_or_path, None)
    }

    /// The same, with another `base` for an adapter.
    pub fn open_on(hub: &Hub, name_or_path: &str, base: Option<&str>) -> Result<Self> {
        let repository = hub.model(name_or_path)?;
        if !repository.files().iter().any(|file| file == adapter::CONFIG_FILE) {
            return match base {
                Some(_) => refuse!("a base model is named, but {name_or_path} is not an adapter"),
                None => Self::new(repository, name_or_path),
            };
        }
        let stored = Stored::open(&repository)?;
        let base = base.map_or_else(|| stored.base_name(), |base| Ok(base.to_owned()))?;
        let source = hub.model(&base).and_then(|repository| Self::new(repository, &base));
        let mut source = source.with_context(|| {
            format!("cannot open the base of the adapter {name_or_path}; base_model_name_or_path names another")
        })?;
        stored.attach(&mut source.config, &base)?;
        source.adapter = Some((repository, stored, source.config.clone()));
        Ok(source)
    }

    /// Opens a model's folder.
    pub fn local(folder: &Path) -> Result<Self> {
        Self::new(Repository::local(folder)?, &folder.display().to_string())
    }

    fn new(repository: Repository, name: &str) -> Result<Self> {
        if repository.fetch(|file| file == "config.json")?.is_empty() {
            if repository.files().iter().any(|file| file == "cbtm.json") {
                refuse!("{name} is a c-BTM ensemble, which only evaluates and generates; name one of its cbtm_experts");
            }
            let is_config = |file: &&String| file.ends_with("/config.json") || file.ends_with("/adapter_config.json");
            let inner = repository.files().iter().rfind(is_config).and_then(|file| Some(file.rsplit_once('/')?.0));
            let hint = inner.map(|inner| format!("; did you mean its folder {inner}?")).unwrap_or_default();
            refuse!("{name} has no config.json, so it is not a Hugging Face model{hint}");
        }
        let mut config = Config::read(repository.folder())?;
        if let Some(path) =
            repository.fetch(|file| file == "quantize_config.json" && config.quantization.is_none())?.pop()
        {
            config.quantization = Some(read_document(&path)?);
        }
        Ok(Self { base: repository, base_name: name.to_owned(), stored: config.clone(), adapter: None, config })
    }

    /// The model as it will be loaded.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The base model's files.
    pub fn repository(&self) -> &Repository {
        &self.base
    }

    /// What the base model is called.
    pub fn base_name(&self) -> &str {
        &self.base_name
    }

    /// The base model's files, and then any adapter's.
    pub fn repositories(&self) -> impl DoubleEndedIterator<Item = &Repository> {
        [&self.base].into_iter().chain(self.adapter.as_ref().map(|(repository, ..)| repository))
    }

    /// Fetches the adapter's tokenizer or else the base model's, and returns its folder.
    pub fn fetch_tokenizer(&self) -> Result<&Path> {
        let has_one = |repository: &&Repository| repository.files().iter().any(|name| is_tokenizer_file(name));
        self.repositories().rfind(has_one).unwrap_or(&self.base).fetch_tokenizer()
    }

    /// Makes the embedding and the head long enough for `tokens` ids, rounded up to a multiple of `multiple_of`.
    /// It never shrinks them. New rows start as the mean of the old.
    pub fn grow_vocabulary(&mut self, tokens: usize, multiple_of: usize) -> Result<()> {
        let before = self.config.vocabulary;
        self.config.grow_vocabulary(tokens, multiple_of)?;
        if self.config.adapter.is_some() && self.config.vocabulary != before {
            refuse!("an adapter that exists cannot take more tokens; merge it first, with `flashover merge --adapter`");
        }
        Ok(())
    }

    /// Puts a new adapter on a model that has none, once its vocabulary is settled.
    pub fn adapt(&mut self, options: &LoraOptions) -> Result<()> {
        assert!(self.config.adapter.is_none(), "the model has an adapter");
        let mut options = options.clone();
        options.trains_tokens |= self.config.vocabulary != self.stored.vocabulary;
        self.config.adapter = Some(Arc::new(Adapter::fresh(&self.config, &self.base_name, &options)?));
        Ok(())
    }

    /// The weights that a run on this model saved in `folder`.
    pub fn resumed(&self, folder: &Path) -> Result<Checkpoint> {
        match self.config.adapter {
            Some(_) => self.checkpoint()?.with_adapter(&Stored::in_folder(folder)?, &self.config, folder),
            None => Self::local(folder)?.checkpoint(),
        }
    }

    /// Fetches and maps the weights, and checks every tensor's name, shape and format. It loads nothing.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let base = Checkpoint::open(&self.base, &self.stored, self.config.clone())?;
        match &self.adapter {
            Some((repository, stored, config)) => base.with_adapter(stored, config, repository.folder()),
            None => Ok(base),
        }
    }
}
