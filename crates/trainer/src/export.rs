//! Writes the model, its tokenizer and its card as a Hugging Face folder, and puts one in place of another.

mod card;

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use flashover_core::{Setup, TorchDtype};
use flashover_data::Tokenizer;
use flashover_distributed::Group;
use flashover_files::card::{FILE as CARD_FILE, is_users};
use flashover_files::hub::is_tokenizer_file;
use flashover_files::{write_atomically, write_atomically_with};
use flashover_model::{Model, Precision, SaveOptions, is_weights_file};
use serde_json::json;

use crate::Session;
use crate::folder::{self, Draft, HeldFolder, file_names, rename};
use crate::state::RunState;

/// A model's, an adapter's and an ensemble's. A folder loads only if it has one of them.
pub(crate) const CONFIG_FILES: [&str; 3] = ["config.json", "adapter_config.json", "cbtm.json"];
const ADDED_TOKENS_FILE: &str = "added_tokens_info.json";
const OTHER_MODEL_FILES: [&str; 7] = [
    "generation_config.json",
    ADDED_TOKENS_FILE,
    "adapter_model.safetensors",
    "new_embeddings.safetensors",
    "token_matrices.safetensors",
    "cbtm_router.json",
    "cbtm_experts",
];

/// How a run saves its model.
pub(crate) struct Export<'a> {
    pub(crate) options: SaveOptions,
    session: &'a Session,
}

impl<'a> Export<'a> {
    pub(crate) fn new(session: &'a Session) -> Self {
        let (job, tokenizer, mut options) = (&session.setup().job, session.tokenizer.as_ref(), SaveOptions::default());
        options.precision = job.torch_dtype.and_then(|dtype| match dtype {
            TorchDtype::Bfloat16 => Some(Precision::BF16),
            TorchDtype::Float16 => Some(Precision::F16),
            TorchDtype::Float32 => Some(Precision::F32),
            _ => None,
        });
        options.eos_token_ids = tokenizer.map(Tokenizer::eos_ids).unwrap_or_default();
        options.new_tokens_for_vllm = job.lora_post_process_for_vllm.then(|| session.new_tokens.clone());
        Self { options, session }
    }

    /// Writes `model` into a folder that holds none.
    pub(crate) fn write(&self, model: &Model, state: &RunState, folder: &Path) -> Result<()> {
        model.save(folder, &self.options)?;
        model.mesh().world().on_leader(|| self.write_companions(state, state.trainer.global_step, folder))
    }

    /// The same with the model of the best checkpoint, on one rank.
    pub(crate) fn copy(&self, checkpoint: &Path, state: &RunState, folder: &Path) -> Result<()> {
        for name in file_names(checkpoint)?.iter().filter(|name| OutputFolder::is_model_file(name)) {
            let source = checkpoint.join(name);
            let mut source = File::open(&source).with_context(|| format!("cannot read {}", source.display()))?;
            write_atomically_with(&folder.join(name), |file| Ok(std::io::copy(&mut source, file).map(drop)?))?;
        }
        self.write_companions(state, state.trainer.best_global_step.unwrap_or(state.trainer.global_step), folder)
    }

    fn write_companions(&self, state: &RunState, step: usize, folder: &Path) -> Result<()> {
        let (Session { tokenizer, new_tokens, source, .. }, Setup { job, config, .. }) =
            (self.session, self.session.setup());
        tokenizer.iter().try_for_each(|tokenizer| tokenizer.save(folder))?;
        if config.adapter.is_some() {
            let info = json!({"num_new_tokens": new_tokens.len(), "new_embedding_size": config.vocabulary});
            write_atomically(&folder.join(ADDED_TOKENS_FILE), info.to_string())?;
        }
        card::write(job, source.base_name(), state, step, folder)
    }

    /// For a model that an adapter was merged into, and that will be in `home`.
    pub(crate) fn write_merged_companions(&self, home: &Path, folder: &Path) -> Result<()> {
        let Session { tokenizer, source, .. } = self.session;
        tokenizer.iter().try_for_each(|tokenizer| tokenizer.save(folder))?;
        card::of_merged(home, &self.session.setup().job.model_name_or_path, source.base_name()).write(folder)
    }

    /// As [`OutputFolder::replace_model`], on all ranks.
    pub(crate) fn replace(&self, target: &HeldFolder, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        replace(target, write)
    }
}

/// A folder that this process has to itself until it is dropped.
pub struct OutputFolder(HeldFolder);

impl OutputFolder {
    /// Creates and locks the folder. Errors call it by its `key`.
    pub fn take(key: &str, path: &Path) -> Result<Self> {
        HeldFolder::take(key, path, &Group::default()).map(Self)
    }

    /// Whether a file or folder of this name is part of a model, its tokenizer and card aside.
    pub fn is_model_file(name: &str) -> bool {
        is_weights_file(name) || CONFIG_FILES.contains(&name) || OTHER_MODEL_FILES.contains(&name)
    }

    /// Replaces its model, if it has one, with what `write` puts in an empty folder. No other file is touched, nor is a
    /// `README.md` that is the user's.
    ///
    /// The old model stays until the new one is on disk. Its config leaves first and the new config arrives last, so the
    /// folder never loads as a mixture of the two.
    pub fn replace_model(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        replace(&self.0, write)
    }
}

fn replace(target: &HeldFolder, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let (mut draft, world) = (target.draft()?, target.world());
    let (new, old) = (draft.path().join("new"), draft.path().join("old"));
    world.on_leader(|| fs::create_dir(&new).and_then(|()| fs::create_dir(&old)).context("cannot create a folder"))?;
    write(&new)?;
    world.on_leader(|| swap(target.path(), &mut draft, [&new, &old]))
}

fn swap(target: &Path, draft: &mut Draft, [new, old]: [&Path; 2]) -> Result<()> {
    let (mut arriving, keeps_card) = (file_names(new)?, is_users(target));
    if keeps_card {
        tracing::info!("keeping your own {CARD_FILE} in {}", target.display());
        arriving.retain(|name| name != CARD_FILE);
    }
    let has_tokenizer = arriving.iter().any(|name| is_tokenizer_file(name));
    let is_replaced = |name: &String| {
        let is_old_tokenizer = has_tokenizer && Tokenizer::FILES.contains(&name.as_str());
        OutputFolder::is_model_file(name)
            || is_old_tokenizer
            || arriving.contains(name)
            || (name == CARD_FILE && !keeps_card)
    };
    let (mut leaving, others): (Vec<_>, Vec<_>) = file_names(target)?.into_iter().partition(is_replaced);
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
