//! Where a repository's files are, on the Hub and in the cache that Python's client keeps.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::write_atomically;

const LISTING_VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Model,
    Dataset,
}

impl Kind {
    pub(super) fn noun(self) -> &'static str {
        if self == Self::Model { "model" } else { "data set" }
    }

    pub(super) fn plural(self) -> &'static str {
        if self == Self::Model { "models" } else { "datasets" }
    }
}

/// One branch, tag or commit of a repository.
pub(super) struct Repo {
    pub(super) name: String,
    pub(super) kind: Kind,
    pub(super) revision: String,
    folder: PathBuf,
    locks: PathBuf,
}

impl Repo {
    pub(super) fn new(name: &str, kind: Kind, revision: &str, cache: &Path) -> Self {
        let folder = format!("{}--{}", kind.plural(), name.replace('/', "--"));
        let (folder, locks) = (cache.join(&folder), cache.join(".locks").join(folder));
        Self { name: name.to_owned(), kind, revision: revision.to_owned(), folder, locks }
    }

    /// The address of a file, below the endpoint.
    pub(super) fn url(&self, commit: &str, file: &str) -> String {
        let prefix = if self.kind == Kind::Model { "" } else { "datasets/" };
        format!("{prefix}{}/resolve/{commit}/{file}", self.name)
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub(super) fn lock(&self, etag: &str) -> PathBuf {
        self.locks.join(format!("{etag}.lock"))
    }

    /// The commit that the revision was when it was last fetched from, if the cache has any of its files.
    pub(super) fn cached_commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.reference()).unwrap_or_else(|_| self.revision.clone());
        Some(commit.trim().to_owned()).filter(|commit| self.snapshot(commit).is_dir())
    }

    /// All of the commit's files, cached or not, if the cache knows them.
    pub(super) fn cached_listing(&self, commit: &str) -> Option<Vec<String>> {
        let read = |path: PathBuf| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok();
        if let Some(mut ours) = read(self.listing(commit)).filter(|listing| listing["version"] == LISTING_VERSION) {
            return serde_json::from_value(ours["files"].take()).ok();
        }
        // Python lists a model's files too, but fetches fewer of a tokenizer's than we ask for.
        let pythons = read(self.folder.join(format!("trees/{commit}.json"))).filter(|_| self.kind == Kind::Dataset)?;
        Some(pythons["files"].as_object()?.keys().cloned().collect())
    }

    /// Notes the commit and all of its `files`, so that a copy of some of them never passes for the whole.
    pub(super) fn record(&self, commit: &str, files: &[String]) -> Result<()> {
        let write = |path: PathBuf, contents: &str| {
            fs::create_dir_all(path.parent().unwrap_or(&self.folder))?;
            write_atomically(&path, contents)
        };
        if !self.listing(commit).exists() {
            write(self.listing(commit), &json!({"version": LISTING_VERSION, "files": files}).to_string())?;
        }
        if self.cached_commit().as_deref() != Some(commit) && self.revision != commit {
            write(self.reference(), commit)?;
        }
        Ok(())
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    fn listing(&self, commit: &str) -> PathBuf {
        self.folder.join(format!("flashover/{commit}.json"))
    }
}
