//! Sends a saved model to the Hub, as a command of its own or at the end of a run.

mod contents;

use std::path::Path;

use anyhow::{Context, Result};
use flashover_core::{Job, PeftMethod};
use flashover_files::hub::{Destination, Hub, Repository};
use flashover_files::{read_document, refuse};

use self::contents::{ADAPTER_CONFIG, is_adapter_weights, is_model_weights, is_superseded, model_files, public_text};
use crate::export::CONFIG_FILES;

const ELSEWHERE: &str = "choose another repository, or a new branch with hub_revision";

/// A folder's model, tokenizer, card and licence. Its job, checkpoints, logs and stray files are no part of it.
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
                "{} has none of {}; name the folder of the final model, or a checkpoint",
                folder.display(),
                CONFIG_FILES.join(", ")
            );
        }
        let names = model_files(folder, all.files())?;
        if !names.iter().any(|name| is_model_weights(name) || is_adapter_weights(name)) {
            refuse!("{} has no weights; name the folder of the final model, or a checkpoint", folder.display());
        }
        Ok(Self { folder, names })
    }

    /// One commit, which also removes what is left there of an earlier upload.
    pub fn to(&self, destination: &Destination) -> Result<()> {
        self.commit(destination).with_context(|| {
            let again = format!("flashover upload {} REPOSITORY{}", self.folder.display(), destination.flags());
            format!("nothing was uploaded; `{again}` tries again")
        })?;
        tracing::info!("uploaded {} files to {}", self.names.len(), destination.address());
        Ok(())
    }

    fn commit(&self, destination: &Destination) -> Result<()> {
        let is_adapter = self.names.iter().any(|name| name == ADAPTER_CONFIG);
        if is_adapter {
            let config = read_document(&self.folder.join(ADAPTER_CONFIG))?;
            refuse_as_home_of_adapter(destination, config["base_model_name_or_path"].as_str().unwrap_or_default())?;
        }
        refuse_loss(destination, is_adapter)?;
        let with_text = |name: &String| Ok((name.clone(), public_text(&self.folder.join(name))?));
        destination.upload(self.folder, self.names.iter().map(with_text).collect::<Result<_>>()?, is_superseded)
    }
}

/// Where `push_to_hub` leads. It is checked before training, so that a bad token or repository costs nothing.
pub(crate) fn destination_of(job: &Job) -> Result<Option<Destination>> {
    job.push_to_hub.then(|| checked_destination(job).context("push_to_hub")).transpose()
}

fn checked_destination(job: &Job) -> Result<Destination> {
    let folder_name = || std::path::absolute(&job.output_dir).ok()?.file_name()?.to_str().map(str::to_owned);
    let id = job.hub_model_id.clone().or_else(folder_name).unwrap_or_default();
    let (hub, model) = (Hub::from_env(job.cache_dir.as_deref())?, &job.model_name_or_path);
    let destination =
        hub.destination(&id, job.hub_revision.as_deref(), job.hub_token.as_deref(), job.hub_private_repo)?;
    if job.peft_method == PeftMethod::Lora {
        refuse_as_home_of_adapter(&destination, job.base_model_name_or_path.as_ref().unwrap_or(model))?;
    }
    if destination.is(model) && destination.branch() == job.model_revision.as_deref().unwrap_or("main") {
        refuse!("{model} is the model being tuned, whose weights the upload would replace; {ELSEWHERE}");
    }
    let is_adapter = job.peft_method == PeftMethod::Lora
        || hub.model_at(model, job.model_revision.as_deref())?.files().iter().any(|name| name == ADAPTER_CONFIG);
    refuse_loss(&destination, is_adapter)?;
    Ok(destination)
}

fn refuse_as_home_of_adapter(destination: &Destination, base: &str) -> Result<()> {
    if destination.is(base) {
        refuse!("{base} is the adapter's base, whose weights the upload would delete; choose another repository");
    }
    Ok(())
}

/// An upload replaces only an earlier upload of the same kind, a model or an adapter.
fn refuse_loss(destination: &Destination, is_adapter: bool) -> Result<()> {
    let (files, address) = (destination.files()?, destination.address());
    let [has_model, has_adapter] = [is_model_weights, is_adapter_weights].map(|is| files.iter().any(|name| is(name)));
    if is_adapter && has_model {
        refuse!("{address} holds a whole model, whose weights an adapter's upload would delete; {ELSEWHERE}");
    }
    if !is_adapter && has_adapter {
        refuse!("{address} holds an adapter, whose weights a whole model's upload would delete; {ELSEWHERE}");
    }
    if (has_model || has_adapter) && destination.has_only_others_commits()? {
        refuse!("{address} holds weights that Flashover did not upload, and that it would delete; {ELSEWHERE}");
    }
    Ok(())
}
