//! Writes the model and its tokenizer as a Hugging Face folder, and puts one in place of another.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use flashover_core::{Job, TorchDtype};
use flashover_data::Tokenizer;
use flashover_files::write_atomically_with;
use flashover_model::{Model, Precision, SaveOptions, is_weights_file};

use crate::folder::{self, Draft, HeldFolder, file_names, rename};
use crate::state::RunState;

/// A model's and an adapter's. A folder loads only if it has one of them.
const CONFIG_FILES: [&str; 2] = ["config.json", "adapter_config.json"];

/// How a run saves its model.
pub(crate) struct Export<'a> {
    pub(crate) options: SaveOptions,
    tokenizer: Option<&'a Tokenizer>,
}

impl<'a> Export<'a> {
    pub(crate) fn new(job: &Job, tokenizer: Option<&'a Tokenizer>) -> Self {
        let mut options = SaveOptions::default();
        options.precision = job.torch_dtype.and_then(|dtype| match dtype {
            TorchDtype::Auto => None,
            TorchDtype::Bfloat16 => Some(Precision::BF16),
            TorchDtype::Float16 => Some(Precision::F16),
            TorchDtype::Float32 => Some(Precision::F32),
        });
        options.eos_token_id = tokenizer.and_then(|tokenizer| tokenizer.eos_ids().first().copied());
        Self { options, tokenizer }
    }

    /// Writes `model` into a folder that holds none.
    pub(crate) fn write(&self, model: &Model, _state: &RunState, folder: &Path) -> Result<()> {
        model.save(folder, &self.options)?;
        model.mesh().world().on_leader(|| self.write_tokenizer(folder))
    }

    /// The same with the model of a checkpoint, on one rank.
    pub(crate) fn copy(&self, checkpoint: &Path, _state: &RunState, folder: &Path) -> Result<()> {
        for name in file_names(checkpoint)?.iter().filter(|name| is_model_file(name)) {
            let source = checkpoint.join(name);
            let mut source = File::open(&source).with_context(|| format!("cannot read {}", source.display()))?;
            write_atomically_with(&folder.join(name), |file| Ok(std::io::copy(&mut source, file).map(drop)?))?;
        }
        self.write_tokenizer(folder)
    }

    fn write_tokenizer(&self, folder: &Path) -> Result<()> {
        self.tokenizer.map_or(Ok(()), |tokenizer| tokenizer.save(folder))
    }

    /// Replaces the model in `target`, if there is one, with what `write` writes. No other file is touched.
    ///
    /// The old model stays until the new one is on disk. Its config leaves first and the new config arrives last, so the
    /// folder never loads as a mixture of the two.
    pub(crate) fn replace(&self, target: &HeldFolder, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let (mut draft, world) = (target.draft()?, target.world());
        let (new, old) = (draft.path().join("new"), draft.path().join("old"));
        world
            .on_leader(|| fs::create_dir(&new).and_then(|()| fs::create_dir(&old)).context("cannot create a folder"))?;
        write(&new)?;
        world.on_leader(|| self.swap(target.path(), &mut draft, [&new, &old]))
    }

    fn swap(&self, target: &Path, draft: &mut Draft, [new, old]: [&Path; 2]) -> Result<()> {
        let is_replaced = |name: &String| {
            is_model_file(name) || (self.tokenizer.is_some() && Tokenizer::FILES.contains(&name.as_str()))
        };
        let (mut leaving, others): (Vec<_>, Vec<_>) = file_names(target)?.into_iter().partition(is_replaced);
        let mut arriving = file_names(new)?;
        leaving.sort_by_key(|name| !CONFIG_FILES.contains(&name.as_str()));
        arriving.sort_by_key(|name| CONFIG_FILES.contains(&name.as_str()));
        // For now the draft holds the only copies of both models.
        draft.keep(true);
        leaving.iter().try_for_each(|name| rename(&target.join(name), &old.join(name)))?;
        arriving.iter().try_for_each(|name| rename(&new.join(name), &target.join(name)))?;
        folder::sync(target)?;
        draft.keep(false);

        for name in others.iter().filter(|name| name.ends_with(".safetensors") || name.starts_with("pytorch_model")) {
            tracing::warn!("{} also holds {name}, which a server may take for the model's weights", target.display());
        }
        Ok(())
    }
}

fn is_model_file(name: &str) -> bool {
    is_weights_file(name)
        || CONFIG_FILES.contains(&name)
        || ["generation_config.json", "added_tokens_info.json"].contains(&name)
}
