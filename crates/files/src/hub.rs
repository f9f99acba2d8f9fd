//! Models and data sets by folder or by Hugging Face Hub name.
//!
//! Downloads go into the cache that Python's `huggingface_hub` keeps, so neither fetches what the other has.

mod download;
mod places;
#[cfg(test)]
mod tests;
mod upload;

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::StatusCode;

use crate::{Blame, mistake, refuse};
use download::{Listing, Server};
use places::{Kind, Repo};
pub use upload::Destination;

/// How long the Hub has to list a repository before the cached copy is used instead.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);

/// Where repositories come from and where they are kept.
#[derive(Clone)]
pub struct Hub {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
}

impl Hub {
    /// Reads `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_TOKEN_PATH`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` as Python does.
    /// `cache_dir` overrides the cache's place.
    pub fn from_env(cache_dir: Option<&Path>) -> Result<Self> {
        Ok(Self::from_variables(cache_dir, |name| std::env::var(name).ok()))
    }

    fn from_variables(cache_dir: Option<&Path>, lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name: &str| lookup(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let user_folder = std::env::home_dir().unwrap_or_default();
        let path = |name: &str| {
            variable(name)
                .map(|value| value.strip_prefix("~/").map_or_else(|| (&value).into(), |rest| user_folder.join(rest)))
        };
        let home = path("HF_HOME").unwrap_or_else(|| {
            path("XDG_CACHE_HOME").unwrap_or_else(|| user_folder.join(".cache")).join("huggingface")
        });
        let cache = cache_dir.map(Path::to_owned).or_else(|| path("HF_HUB_CACHE")).unwrap_or_else(|| home.join("hub"));
        let stored_token = || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let token = variable("HF_TOKEN").or_else(stored_token).map(|token| token.trim().to_owned());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let offline = variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE"));
        Self {
            cache,
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.filter(|token| !token.is_empty()),
            offline: offline.is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())),
        }
    }

    /// Opens the model in the folder `name_or_path` or, if there is no such folder, the one of that name on the Hub.
    pub fn model(&self, name_or_path: &str) -> Result<Repository> {
        self.open(name_or_path, Kind::Model, "model")
    }

    /// Opens a data set as [`Hub::model`] opens a model.
    pub fn dataset(&self, name_or_path: &str) -> Result<Repository> {
        self.open(name_or_path, Kind::Dataset, "data set")
    }

    fn open(&self, name: &str, kind: Kind, noun: &str) -> Result<Repository> {
        let path = Path::new(name);
        if path.is_dir() {
            return Repository::local(path);
        }
        if path.exists() {
            refuse!("{name} is a file; name the folder that holds the {noun}");
        }
        if !is_name(name) {
            refuse!("there is no {noun} folder {name}, and that is not a Hub name such as owner/name");
        }
        let repo = Repo::new(name, kind, &self.cache);
        let cached = repo.cached_snapshot();
        if self.offline {
            let cache = self.cache.display();
            let missing =
                || mistake!("there is no folder {name}, {cache} has no such {noun}, and HF_HUB_OFFLINE is set");
            return Repository::local(&cached.ok_or_else(missing)?);
        }
        let server = Server::new(&self.endpoint, self.token.clone())?;
        match (server.list(&repo), cached) {
            (Ok(listing), _) => Repository::remote(listing, Remote { server, repo }),
            (Err(error), Some(cached)) => {
                tracing::warn!("cannot look up {name} at {} ({error}); using the cached copy", self.endpoint);
                Repository::local(&cached)
            }
            (Err(error), None) => match error.status() {
                // The Hub answers 401 to a stranger whether a repository is private or does not exist.
                Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => refuse!(
                    "there is no folder {name}, and {} has no {noun} of that name; if it is private, set HF_TOKEN",
                    self.endpoint
                ),
                _ => Err(error)
                    .with_context(|| format!("there is no folder {name}, and {} cannot be asked for it", self.endpoint))
                    .users_mistake(),
            },
        }
    }
}

/// Whether `text` has the form of a Hub name: `name` or `owner/name`.
pub fn is_name(text: &str) -> bool {
    text.split('/').count() <= 2 && text.split('/').all(is_plain_word)
}

/// Whether the Hub would create a repository of this name.
pub(crate) fn is_repository_id(text: &str) -> bool {
    let is_allowed = |word: &str| word.len() <= 96 && !word.ends_with(['-', '.']);
    is_name(text)
        && text.split('/').all(is_allowed)
        && !text.contains("--")
        && !text.contains("..")
        && !text.ends_with(".git")
}

fn is_plain_word(word: &str) -> bool {
    word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

/// Whether the file `name` of a model belongs to its tokenizer or chat template.
pub fn is_tokenizer_file(name: &str) -> bool {
    const NAMES: [&str; 9] = [
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "merges.txt",
        "chat_template.jinja",
        "chat_template.json",
    ];
    NAMES.contains(&name) || name.starts_with("additional_chat_templates/")
}

/// A folder, or one commit of a Hub repository whose files arrive in a folder as they are asked for.
pub struct Repository {
    folder: PathBuf,
    files: Vec<String>,
    remote: Option<Remote>,
}

struct Remote {
    server: Server,
    repo: Repo,
}

impl Repository {
    /// The files under `folder`.
    pub fn local(folder: &Path) -> Result<Self> {
        let mut files = Vec::new();
        list_files(folder, "", &mut files)
            .with_context(|| format!("cannot read {}", folder.display()))
            .users_mistake()?;
        files.sort();
        Ok(Self { folder: folder.to_owned(), files, remote: None })
    }

    fn remote(listing: Listing, remote: Remote) -> Result<Self> {
        anyhow::ensure!(is_plain_word(&listing.sha), "the Hub names a commit {:?}", listing.sha);
        let stays_inside =
            |name: &String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        let mut files: Vec<_> = listing.siblings.into_iter().map(|file| file.rfilename).filter(stays_inside).collect();
        files.sort();
        Ok(Self { folder: remote.repo.snapshot(&listing.sha), files, remote: Some(remote) })
    }

    /// The folder that holds the files fetched so far.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Every file's name relative to the folder, with `/` between its parts, in order; fetched or not.
    pub fn files(&self) -> &[String] {
        &self.files
    }

    /// Makes the `wanted` files present in the folder, and returns their paths.
    pub fn fetch(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for name in self.files.iter().filter(|name| wanted(name)) {
            let path = self.folder.join(name);
            if let Some(remote) = self.remote.as_ref().filter(|_| !path.exists()) {
                let commit = self.folder.file_name().unwrap_or_default().to_string_lossy();
                remote.download(&commit, name, &path)?;
            }
            paths.push(path);
        }
        Ok(paths)
    }

    /// Fetches the tokenizer and chat template, where there are any, and returns the folder.
    pub fn fetch_tokenizer(&self) -> Result<&Path> {
        self.fetch(is_tokenizer_file)?;
        Ok(&self.folder)
    }
}

/// Follows links to files, of which a cached snapshot consists, but not links to folders, which can form a cycle.
fn list_files(folder: &Path, prefix: &str, files: &mut Vec<String>) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with('.') {
            continue;
        }
        if entry.file_type()?.is_dir() {
            // A folder that is closed to us, such as lost+found, is no part of the repository.
            match list_files(&entry.path(), &format!("{prefix}{name}/"), files) {
                Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {}
                outcome => outcome?,
            }
        } else if entry.path().is_file() {
            files.push(format!("{prefix}{name}"));
        }
    }
    Ok(())
}
