//! Sends a saved model to the Hub, as a command of its own or at the end of a run.

use std::path::Path;

use anyhow::{Context, Result};
use flashover_core::{Interval, Job};
use flashover_files::hub::{Destination, Hub, Repository, is_tokenizer_file};
use flashover_files::{card, refuse};

use crate::export::{CONFIG_FILES, OutputFolder};

/// A folder's model, tokenizer, card and licence. Checkpoints, logs and optimizer state are no part of it.
pub struct Upload<'a> {
    folder: &'a Path,
    names: Vec<String>,
}

impl<'a> Upload<'a> {
    /// Refuses a folder that holds no model.
    pub fn of(folder: &'a Path) -> Result<Self> {
        let all = Repository::local(folder)?;
        if !all.files().iter().any(|name| CONFIG_FILES.contains(&name.as_str())) {
            refuse!(
                "{} has none of {}; name save_model_dir or a checkpoint",
                folder.display(),
                CONFIG_FILES.join(", ")
            );
        }
        let is_sent = |name: &&String| is_replaceable(name) || *name == card::FILE || name.starts_with("LICENSE");
        Ok(Self { folder, names: all.files().iter().filter(is_sent).cloned().collect() })
    }

    /// One commit, which also removes what is left there of an earlier model.
    pub fn to(&self, destination: &Destination) -> Result<()> {
        let address = destination.upload(self.folder, &self.names, is_replaceable).with_context(|| {
            format!("nothing was uploaded; `flashover upload {} REPOSITORY` tries again", self.folder.display())
        })?;
        tracing::info!("uploaded {} files to {address}", self.names.len());
        Ok(())
    }
}

fn is_replaceable(path: &str) -> bool {
    let top = path.split('/').next().unwrap_or_default();
    OutputFolder::is_model_file(top) || is_tokenizer_file(path) || top.starts_with("pytorch_model")
}

/// Where `push_to_hub` leads. It is checked before training, so that a bad token costs nothing.
pub(crate) fn destination_of(job: &Job) -> Result<Option<Destination>> {
    if !job.push_to_hub {
        return Ok(None);
    }
    if job.save_model_dir.is_none() && job.save_strategy == Interval::No {
        refuse!("push_to_hub has nothing to upload; set save_model_dir");
    }
    let folder_name = || std::path::absolute(&job.output_dir).ok()?.file_name()?.to_str().map(str::to_owned);
    let id = job.hub_model_id.clone().or_else(folder_name).unwrap_or_default();
    let destination = Hub::from_env(None)?.destination(&id, job.hub_token.as_deref(), job.hub_private_repo);
    destination.context("push_to_hub").map(Some)
}
