//! Models and data sets by folder or by Hugging Face Hub name.
//!
//! Downloads go into the cache that Python's `huggingface_hub` keeps, so neither fetches what the other has.

mod download;
mod places;
mod repository;
mod server;
#[cfg(test)]
mod tests;
mod upload;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use reqwest::StatusCode;

use crate::{Blame, expand_home, printable, printable_path, refuse};
use places::{Kind, Repo};
pub use repository::Repository;
use server::Server;
pub use upload::Destination;

const MAIN_BRANCH: &str = "main";

/// Where repositories come from and where they are kept.
#[derive(Clone)]
pub struct Hub {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    /// Whether the token is sent only to upload.
    reads_anonymously: bool,
    offline: bool,
}

impl Hub {
    /// Reads `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_TOKEN_PATH`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` and
    /// `HF_HUB_DISABLE_IMPLICIT_TOKEN` as Python does. `cache_dir` overrides the cache's place.
    pub fn from_env(cache_dir: Option<&Path>) -> Result<Self> {
        Ok(Self::from_variables(cache_dir, |name| std::env::var(name).ok()))
    }

    fn from_variables(cache_dir: Option<&Path>, lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name: &str| lookup(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let path = |name: &str| variable(name).map(|value| PathBuf::from(expand_home(&value)));
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let home = path("HF_HOME").unwrap_or_else(|| {
            path("XDG_CACHE_HOME").unwrap_or_else(|| expand_home("~/.cache").into()).join("huggingface")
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
            reads_anonymously: variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on),
            offline: offline.is_some_and(is_on),
        }
    }

    /// Opens the model in the folder `name_or_path` or, if there is no such folder, the one of that name on the Hub.
    pub fn model(&self, name_or_path: &str) -> Result<Repository> {
        self.model_at(name_or_path, None)
    }

    /// The same at a branch, tag or commit, which is `main` by default. A folder has only one revision, and
    /// [`Repository::revision`] then gives `None`.
    pub fn model_at(&self, name_or_path: &str, revision: Option<&str>) -> Result<Repository> {
        self.open(name_or_path, Kind::Model, revision.unwrap_or(MAIN_BRANCH))
    }

    /// Opens a data set as [`Hub::model`] opens a model.
    pub fn dataset(&self, name_or_path: &str) -> Result<Repository> {
        self.open(name_or_path, Kind::Dataset, MAIN_BRANCH)
    }

    fn open(&self, name: &str, kind: Kind, revision: &str) -> Result<Repository> {
        let (path, noun) = (PathBuf::from(expand_home(name)), kind.noun());
        if path.is_dir() {
            return Repository::local(&path);
        }
        if path.exists() {
            refuse!("{} is a file; name the folder that holds the {noun}", printable(name));
        }
        if !is_name(name) {
            refuse!("there is no {noun} folder {}, and that is not a Hub name such as owner/name", printable(name));
        }
        if revision.split('/').any(|part| part.is_empty() || part.starts_with('.')) || revision.contains('\\') {
            refuse!("{revision:?} is not the name of a branch, tag or commit of {name}");
        }
        let repo = Repo::new(name, kind, revision, &self.cache);
        let (cached, endpoint) = (repo.cached_commit(), &self.endpoint);
        let at = if revision == MAIN_BRANCH { String::new() } else { format!(" at the revision {revision:?}") };
        if self.offline {
            let Some(commit) = cached else {
                let cache = printable_path(&self.cache);
                refuse!("there is no folder {name}, {cache} has no such {noun}{at}, and HF_HUB_OFFLINE is set");
            };
            return Repository::cached(repo, commit, "HF_HUB_OFFLINE is set".to_owned());
        }
        let server = Server::new(self)?;
        match (server.list(&repo, cached.is_some()), cached) {
            (Ok(listing), _) => Repository::listed(repo, listing, server),
            (Err(error), Some(commit)) => {
                let cause = format!("{endpoint} cannot be asked for it ({error})");
                tracing::info!("using the cached copy of {name}, at the commit {commit}, as {cause}");
                Repository::cached(repo, commit, cause)
            }
            (Err(error), None) => match error.status() {
                // The Hub answers 401 to a stranger whether a repository is private or does not exist.
                Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => refuse!(
                    "there is no folder {name}, and {endpoint} has no {noun} of that name{at}; if it is private, {}",
                    server.token_remedy
                ),
                _ => Err(error)
                    .with_context(|| format!("there is no folder {name}, and {endpoint} cannot be asked for it"))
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
    const NAMES: [&str; 10] = [
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "tiktoken.model",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "merges.txt",
        "chat_template.jinja",
        "chat_template.json",
    ];
    NAMES.contains(&name) || name.starts_with("additional_chat_templates/")
}
