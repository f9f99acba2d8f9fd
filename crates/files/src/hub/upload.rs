//! Uploads files to a model repository with hf-hub, in one commit, which appears whole or not at all.

use std::path::Path;

use anyhow::{Context, Result};
use hf_hub::progress::{ProgressEvent, ProgressHandler, UploadEvent};
use hf_hub::repository::CommitOperation;
use hf_hub::{HFClient, HFClientSync, HFError, RepoTypeModel};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Hub, is_repository_id};
use crate::{card, mistake, refuse};

/// A model repository, and a token that the Hub accepts.
pub struct Destination {
    client: HFClientSync,
    address: String,
    owner: String,
    name: String,
    private: bool,
}

impl Hub {
    /// Checks the repository's name, and asks the Hub whose the token is. `token` overrides the environment's, and
    /// `private` counts only if the repository has to be created.
    pub fn destination(&self, id: &str, token: Option<&str>, private: bool) -> Result<Destination> {
        if !is_repository_id(id) {
            refuse!(
                "`{id}` is not a repository's name: write owner/name or name, in letters, digits and single `-`, `_` \
                 or `.` between them, up to 96 characters each"
            );
        }
        let Some(token) = token.map(str::trim).or(self.token.as_deref()) else {
            refuse!("uploading needs a token with write access; set HF_TOKEN, or store one with `hf auth login`");
        };
        if self.offline {
            refuse!("HF_HUB_OFFLINE is set, so nothing can be uploaded; unset it");
        }
        let client = HFClient::builder().endpoint(&self.endpoint).token(token).cache_enabled(false).build_sync()?;
        let user =
            client.whoami().send().map_err(blame).with_context(|| format!("cannot sign in to {}", self.endpoint))?;
        let (owner, name) = id.split_once('/').unwrap_or((&user.username, id));
        let address = format!("{}/{owner}/{name}", self.endpoint);
        Ok(Destination { client, address, owner: owner.to_owned(), name: name.to_owned(), private })
    }
}

impl Destination {
    /// Commits the files `names` of `folder`, creating the repository if need be, and returns its address.
    ///
    /// The commit also deletes the repository's other files that are `superseded`. A `README.md` there that someone
    /// wrote is not replaced by a generated one.
    pub fn upload(&self, folder: &Path, names: &[String], superseded: impl Fn(&str) -> bool) -> Result<&str> {
        let (repository, present) = (self.client.model(&self.owner, &self.name), self.present_files()?);
        let mut keeps_card = false;
        if present.iter().any(|name| name == card::FILE) && !card::is_users(folder) {
            let theirs = repository.download_file_to_bytes().filename(card::FILE).send().map_err(blame)?;
            keeps_card = !card::is_generated(&String::from_utf8_lossy(&theirs));
        }
        if keeps_card {
            tracing::info!("keeping the README.md of {}, which Flashover did not write", self.address);
        }
        let sent = names.iter().filter(|name| !(keeps_card && *name == card::FILE));
        let stale = present.iter().filter(|name| superseded(name) && !names.contains(name));
        let additions = sent.map(|name| CommitOperation::add_file(name, folder.join(name)));
        let commit =
            repository.create_commit().operations(additions.chain(stale.map(CommitOperation::delete)).collect());
        commit.commit_message("Upload with Flashover").progress(Bar::new()?).send().map_err(blame)?;
        Ok(&self.address)
    }

    /// A token may be allowed to write to a repository and not to create one, so creating comes second.
    fn present_files(&self) -> Result<Vec<String>> {
        match self.client.model(&self.owner, &self.name).info().send() {
            Ok(info) => Ok(info.siblings.into_iter().flatten().map(|file| file.rfilename).collect()),
            Err(HFError::RepoNotFound { .. } | HFError::AuthRequired { .. }) => {
                let id = format!("{}/{}", self.owner, self.name);
                let creation = self.client.create_repository().repo_id(&id).repo_type(RepoTypeModel);
                creation.private(self.private).exist_ok(true).send().map_err(blame).context("cannot create it")?;
                Ok(Vec::new())
            }
            Err(error) => Err(blame(error)),
        }
    }
}

fn blame(error: HFError) -> anyhow::Error {
    match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            mistake!("{error}; use a token that may write to the repository")
        }
        _ => error.into(),
    }
}

struct Bar(ProgressBar);

impl Bar {
    fn new() -> Result<Self> {
        let style = ProgressStyle::with_template("uploading {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        Ok(Self(ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear)))
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Upload(UploadEvent::Progress { bytes_completed, total_bytes, .. }) = event {
            self.0.set_length(*total_bytes);
            self.0.set_position(*bytes_completed);
        }
    }
}
