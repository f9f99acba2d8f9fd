//! Writes the model, its tokenizer, its card and its job as a Hugging Face folder.

mod card;
mod data;
mod merged;
mod ownership;
mod saved_job;

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use flashover_core::Setup;
use flashover_files::{write_atomically, write_atomically_with};
use flashover_model::{Model, SaveOptions, TensorWriter};
use serde_json::json;

pub(crate) use self::data::DataAccount;
pub use self::merged::OutputFolder;
pub(crate) use self::ownership::{check_replaceable, keep_replaced};
pub(crate) use self::saved_job::SavedModel;
use crate::Session;
use crate::checkpoint::RunRecord;
use crate::listing::file_names;
pub(crate) use crate::model_files::CONFIG_FILES;
use crate::model_files::{ADDED_TOKENS_FILE, is_model_file};
use crate::state::RunState;

/// How a run saves its model.
pub(crate) struct Export<'a> {
    pub(crate) options: SaveOptions,
    session: &'a Session,
}

/// How the weights that are being saved came about.
pub(crate) struct Account<'a> {
    pub(crate) run: &'a RunRecord,
    pub(crate) data: &'a DataAccount,
    pub(crate) state: &'a RunState,
    /// The step that they are of, which is not the last if they are the best.
    pub(crate) step: usize,
    /// If they are the run's final model, the folder that they go to and then `output_dir`.
    pub(crate) folders: Option<[&'a Path; 2]>,
}

impl<'a> Export<'a> {
    pub(crate) fn new(session: &'a Session) -> Self {
        Self { options: session.save_options(), session }
    }

    /// Writes `model` into a folder that holds none.
    pub(crate) fn write(
        &self,
        writer: &mut TensorWriter,
        model: &Model,
        account: &Account,
        folder: &Path,
    ) -> Result<()> {
        model.save_with(writer, folder, &self.options)?;
        model.mesh().world().on_leader(|| self.write_companions(account, folder))
    }

    /// The same with the model of a checkpoint, on one rank.
    pub(crate) fn copy(&self, checkpoint: &Path, account: &Account, folder: &Path) -> Result<()> {
        for name in file_names(checkpoint)?.iter().filter(|name| is_model_file(name) || *name == "tokenizer.model") {
            copy_file(&checkpoint.join(name), &folder.join(name))?;
        }
        self.write_companions(account, folder)
    }

    fn write_companions(&self, account: &Account, folder: &Path) -> Result<()> {
        let (Session { tokenizer, new_tokens, .. }, Setup { config, .. }) = (self.session, self.session.setup());
        tokenizer.iter().try_for_each(|tokenizer| tokenizer.save(folder))?;
        if config.adapter.is_some() {
            let info = json!({"num_new_tokens": new_tokens.len(), "new_embedding_size": config.vocabulary});
            write_atomically(&folder.join(ADDED_TOKENS_FILE), info.to_string())?;
        }
        card::of_run(self.session, account).write(folder)?;
        saved_job::write(self.session, account, folder)
    }
}

fn copy_file(from: &Path, to: &Path) -> Result<()> {
    let mut source = File::open(from).with_context(|| format!("cannot read {}", from.display()))?;
    write_atomically_with(to, |file| Ok(std::io::copy(&mut source, file).map(drop)?))
}
