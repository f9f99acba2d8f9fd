//! Uploads files to a model repository with hf-hub, in one commit, which appears whole or not at all.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use hf_hub::progress::{ProgressEvent, ProgressHandler, UploadEvent};
use hf_hub::repository::CommitOperation;
use hf_hub::{HFClient, HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Hub, is_repository_id};
use crate::{card, mistake, refuse};

const MAIN: &str = "main";
/// Later uploads know ours by it.
const COMMIT_TITLE: &str = "Upload with Flashover";

/// A branch of a model repository, and a token that the Hub accepts.
pub struct Destination {
    client: HFClientSync,
    address: String,
    owner: String,
    name: String,
    branch: String,
    private: bool,
}

impl Hub {
    /// Checks the names, and asks the Hub whose the token is. `token` overrides the environment's. With `private`, a
    /// repository that is public is refused, and a new one is private.
    pub fn destination(
        &self,
        id: &str,
        branch: Option<&str>,
        token: Option<&str>,
        private: bool,
    ) -> Result<Destination> {
        if !is_repository_id(id) {
            refuse!(
                "`{id}` is not a repository's name: write owner/name or name, in letters, digits and single `-`, `_` \
                 or `.` between them, up to 96 characters each"
            );
        }
        let branch = branch.unwrap_or(MAIN).to_owned();
        if !is_branch_name(&branch) {
            refuse!("hub_revision is `{branch}`, which is not a branch's name; an upload is a commit to a branch");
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
        let destination = Destination { client, address, owner: owner.into(), name: name.into(), branch, private };
        destination.listing(MAIN)?;
        if destination.branch != MAIN && destination.is_tag() {
            refuse!("hub_revision is `{}`, which is a tag; an upload is a commit to a branch", destination.branch);
        }
        Ok(destination)
    }
}

impl Destination {
    /// The repository's page.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The branch that is committed to.
    pub fn branch(&self) -> &str {
        &self.branch
    }

    /// Whether `name_or_path` names this repository, and no folder.
    pub fn is(&self, name_or_path: &str) -> bool {
        name_or_path.eq_ignore_ascii_case(&self.id()) && !Path::new(name_or_path).is_dir()
    }

    /// What `flashover upload` needs after the repository's name to reach the same place.
    pub fn flags(&self) -> String {
        let branch = if self.branch == MAIN { String::new() } else { format!(" --hub_revision {}", self.branch) };
        branch + if self.private { "" } else { " --public" }
    }

    /// The branch's files, or none if it does not exist. A public repository is refused if a private one is wanted.
    pub fn files(&self) -> Result<Vec<String>> {
        Ok(self.listing(&self.branch)?.unwrap_or_default())
    }

    /// Whether the branch has a history, and no upload of ours is in it.
    pub fn has_only_others_commits(&self) -> Result<bool> {
        match self.repository().list_commits().revision(&self.branch).send() {
            Ok(commits) => Ok(!commits.is_empty() && commits.iter().all(|commit| commit.title != COMMIT_TITLE)),
            Err(HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. }) => Ok(false),
            Err(error) => Err(blame(error).context(format!("cannot read the history of {}", self.address))),
        }
    }

    /// Commits files of `folder`, creating the repository and the branch if need be. Each is a name, and any text that
    /// is to go in place of the file's own.
    ///
    /// The commit also deletes the branch's other files that are `superseded`. A `README.md` there that someone wrote
    /// is not replaced by a generated one.
    pub fn upload(
        &self,
        folder: &Path,
        mut files: BTreeMap<String, Option<String>>,
        superseded: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let (repository, present) = (self.repository(), self.create()?);
        let is_generated = files.get(card::FILE).and_then(Option::as_deref).is_some_and(card::is_generated);
        if present.iter().any(|name| name == card::FILE) && (is_generated || !card::is_users(folder)) {
            let theirs = repository.download_file_to_bytes().filename(card::FILE).revision(&self.branch).send();
            if !card::is_generated(&String::from_utf8_lossy(&theirs.map_err(blame)?)) {
                tracing::info!("keeping the README.md of {}, which Flashover did not write", self.address);
                files.remove(card::FILE);
            }
        }
        let stale = present.iter().filter(|name| superseded(name) && !files.contains_key(*name));
        let additions = files.iter().map(|(name, text)| match text {
            Some(text) => CommitOperation::add_bytes(name, text.clone()),
            None => CommitOperation::add_file(name, folder.join(name)),
        });
        let commit =
            repository.create_commit().operations(additions.chain(stale.map(CommitOperation::delete)).collect());
        commit.revision(&self.branch).commit_message(COMMIT_TITLE).progress(Bar::new()?).send().map_err(blame)?;
        Ok(())
    }

    /// Makes the branch exist, and returns its files. A token may be allowed to write to a repository and not to create
    /// one, so creating comes second.
    fn create(&self) -> Result<Vec<String>> {
        if let Some(files) = self.listing(&self.branch)? {
            return Ok(files);
        }
        if self.listing(MAIN)?.is_none() {
            let id = self.id();
            let creation = self.client.create_repository().repo_id(&id).repo_type(RepoTypeModel);
            creation.private(self.private).exist_ok(true).send().map_err(blame).context("cannot create it")?;
        }
        if self.branch != MAIN {
            match self.repository().create_branch().branch(&self.branch).send() {
                Ok(()) | Err(HFError::Conflict { .. }) => {}
                Err(error) => return Err(blame(error).context(format!("cannot create the branch {}", self.branch))),
            }
        }
        // A new branch starts with the files of the main one.
        Ok(self.listing(MAIN)?.unwrap_or_default())
    }

    fn listing(&self, branch: &str) -> Result<Option<Vec<String>>> {
        match self.repository().info().maybe_revision((branch != MAIN).then_some(branch)).send() {
            Ok(info) if self.private && info.private == Some(false) => refuse!(
                "{} exists and is public, and uploads are private by default; make it private or choose another, or \
                 publish with `hub_private_repo: false` or `upload --public`",
                self.address
            ),
            Ok(info) => Ok(Some(info.siblings.into_iter().flatten().map(|file| file.rfilename).collect())),
            Err(HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } | HFError::AuthRequired { .. }) => {
                Ok(None)
            }
            Err(error) => Err(blame(error)),
        }
    }

    fn is_tag(&self) -> bool {
        self.repository().list_refs().send().is_ok_and(|refs| refs.tags.iter().any(|tag| tag.name == self.branch))
    }

    fn repository(&self) -> HFRepositorySync<RepoTypeModel> {
        self.client.model(&self.owner, &self.name)
    }

    fn id(&self) -> String {
        format!("{}/{}", self.owner, self.name)
    }
}

/// By git's rules, less what looks like a commit's hash.
fn is_branch_name(name: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    let is_hash = name.len() == 40 && name.chars().all(|digit| digit.is_ascii_hexdigit());
    let has_forbidden = name.contains(|letter: char| letter.is_control() || " ~^:?*[\\".contains(letter));
    name.split('/').all(is_part) && !(is_hash || has_forbidden || name.contains("..") || name.ends_with('.'))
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
