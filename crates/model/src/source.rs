//! A model or an adapter by folder or Hub name, opened in two stages so that a job is checked before the base model's
//! weights are downloaded.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use flashover_files::hub::{Hub, Repository, is_tokenizer_file};
use flashover_files::{from_value, read_document, refuse};
use serde_json::{Map, Value};

use crate::adapter::{self, LoraOptions, Stored};
use crate::config::{Adapter, Config};
use crate::weights::{Checkpoint, Record, TensorFiles, eos_ids_of, fingerprint, read_generation_config};

/// A model whose config has been read and whose weights have not been touched.
pub struct ModelSource {
    base: Repository,
    base_name: String,
    /// As the base model's files have it.
    stored: Config,
    /// If that is what was named.
    adapter: Option<SavedAdapter>,
    config: Config,
}

struct SavedAdapter {
    repository: Repository,
    files: Arc<TensorFiles>,
    /// What its tensors fit.
    config: Config,
    record: Record,
    eos_token_ids: Vec<u32>,
}

impl ModelSource {
    /// Opens a folder or a name on the Hub. An adapter is opened with the base model that it names.
    pub fn open(hub: &Hub, name_or_path: &str) -> Result<Self> {
        Self::open_at(hub, name_or_path, None, None)
    }

    /// The same at a `revision` on the Hub, and with another `base` for an adapter.
    pub fn open_at(hub: &Hub, name_or_path: &str, revision: Option<&str>, base: Option<&str>) -> Result<Self> {
        let repository = hub.model_at(name_or_path, revision)?;
        if !repository.files().iter().any(|file| file == adapter::CONFIG_FILE) {
            return match base {
                Some(_) => refuse!("a base model is named, but {name_or_path} is not an adapter"),
                None => Self::new(repository, name_or_path),
            };
        }
        let (mut stored, mut record) = (Stored::open(&repository)?, Record::read(&repository)?);
        // A base that the user names is taken as it is.
        record.base_fingerprint.take_if(|_| base.is_some());
        let (base, revision) = base.map_or_else(|| stored.base(), |base| Ok((base.to_owned(), None)))?;
        let source = hub.model_at(&base, revision.as_deref()).and_then(|repository| Self::new(repository, &base));
        let mut source = source.with_context(|| {
            format!("cannot open the base of the adapter {name_or_path}; base_model_name_or_path names another")
        })?;
        stored.attach(&mut source.config, &base, source.base.revision())?;
        let eos_token_ids = read_generation_config(&repository)?.as_ref().map(eos_ids_of).unwrap_or_default();
        source.config.eos_token_ids.extend(&eos_token_ids);
        let (files, config) = (Arc::new(stored.files), source.config.clone());
        source.adapter = Some(SavedAdapter { repository, files, config, record, eos_token_ids });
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
            refuse!("{name} has no config.json or adapter_config.json, so it is not a Hugging Face model{hint}");
        }
        let mut config = Config::read(repository.folder())?;
        // transformers reads the settings in the config, and GPTQ libraries those in this file, which may have more.
        if let Some(path) = repository.fetch(|file| file == "quantize_config.json")?.pop() {
            let mut settings: Map<String, Value> = from_value(&read_document(&path)?, &path.display().to_string())?;
            settings.extend(config.quantization.as_ref().and_then(Value::as_object).cloned().unwrap_or_default());
            config.quantization = Some(settings.into());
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

    /// The base model's commit, if it is from the Hub.
    pub fn base_revision(&self) -> Option<&str> {
        self.base.revision()
    }

    /// The commit of the model or adapter that was named, if it is from the Hub.
    pub fn revision(&self) -> Option<&str> {
        self.repositories().next_back()?.revision()
    }

    /// The form, such as `nf4`, that the base model's weights had while the adapter was trained.
    pub fn trained_packing(&self) -> Option<&str> {
        self.adapter.as_ref()?.record.packing.as_deref()
    }

    /// The ids that the adapter was trained to end with.
    pub fn adapter_eos_ids(&self) -> &[u32] {
        self.adapter.as_ref().map_or(&[], |adapter| &adapter.eos_token_ids)
    }

    /// The base model's files, and then any adapter's.
    pub fn repositories(&self) -> impl DoubleEndedIterator<Item = &Repository> {
        [&self.base].into_iter().chain(self.adapter.as_ref().map(|adapter| &adapter.repository))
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
        self.config.adapter =
            Some(Arc::new(Adapter::fresh(&self.config, &self.base_name, self.base.revision(), &options)?));
        Ok(())
    }

    /// For training the adapter that the model has: refuses a key that `is_given`, and in which `options` differ from it.
    pub fn continue_adapter(&mut self, options: &LoraOptions, is_given: impl Fn(&str) -> bool) -> Result<()> {
        let adapter = self.config.adapter.as_ref().context("the model has no adapter")?;
        adapter.check_against(&self.config, options, &is_given)?;
        // One with factors on experts is saved without the dropout of its other factors.
        if is_given("lora_dropout") {
            self.config.adapter.iter_mut().for_each(|it| Arc::make_mut(it).dropout = options.lora_dropout as f32);
        }
        Ok(())
    }

    /// Trains only the tensors that match one of the `trainable` patterns (if there are any) and none of the `frozen`,
    /// within `layers` (if they are given). The model has no adapter.
    pub fn select(&mut self, trainable: &[String], frozen: &[String], layers: Option<&BTreeSet<usize>>) -> Result<()> {
        assert!(self.config.adapter.is_none(), "the model has an adapter");
        self.config.select([trainable, frozen], layers)
    }

    /// Weighs the routers' balance loss by `coefficient`, whatever the model's config says.
    pub fn set_balance_coefficient(&mut self, coefficient: f64) -> Result<()> {
        self.config.set_balance_coefficient(coefficient)
    }

    /// Whether the embedding or the head is left for [`ModelSource::train_tokens`], since no adapter trains it.
    pub fn has_fixed_tokens(&self) -> bool {
        !self.config.fixed_token_matrices().is_empty()
    }

    /// Trains the rows of `ids` in an embedding and a head that are otherwise frozen.
    pub fn train_tokens(&mut self, ids: &[u32]) -> Result<()> {
        let vocabulary = self.config.vocabulary;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            refuse!("the token id {id} is outside the model's vocabulary of {vocabulary}; is the tokenizer its own?");
        }
        self.config.train_tokens(ids);
        Ok(())
    }

    /// The ids that [`ModelSource::train_tokens`] had in the run that saved its weights in `folder`.
    pub fn tokens_trained_in(folder: &Path) -> Result<Vec<u32>> {
        Ok(Record::read(&Repository::local(folder)?)?.trained_tokens)
    }

    /// The weights that a run on this model saved in `folder`.
    pub fn resumed(&self, folder: &Path) -> Result<Checkpoint> {
        let origin = self.checkpoint()?;
        let saved = if self.config.adapter.is_some() {
            origin.clone().with_adapter(&Arc::new(Stored::in_folder(folder)?.files), &self.config, folder)?
        } else {
            let saved = Self::local(folder)?;
            Checkpoint::open(&saved.base, &saved.stored, self.config.clone())?
        };
        Ok(saved.after(origin))
    }

    /// Fetches and maps the weights, and checks every tensor's name, shape and format. It loads nothing.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let mut base = Checkpoint::open(&self.base, &self.stored, self.config.clone())?;
        base.base_fingerprint = self.config.adapter.as_ref().map(|_| fingerprint(&self.base)).transpose()?;
        let Some(SavedAdapter { repository, files, config, record, .. }) = &self.adapter else { return Ok(base) };
        if record.base_fingerprint.is_some() && record.base_fingerprint != base.base_fingerprint {
            refuse!(
                "the base model {} has changed since the adapter in {} was trained on it; set base_model_name_or_path \
                 to a copy of it as it was, or to this one if you mean to use it",
                self.base_name,
                repository.folder().display()
            );
        }
        base.with_adapter(files, config, repository.folder())
    }
}
