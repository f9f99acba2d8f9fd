//! Where a repository's files are, on the Hub and in the cache that Python's client keeps.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::write_atomically;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Model,
    Dataset,
}

/// The main branch of one repository.
pub(super) struct Repo {
    /// Its address below the endpoint.
    pub(super) url: String,
    pub(super) listing_url: String,
    folder: PathBuf,
    locks: PathBuf,
}

impl Repo {
    pub(super) fn new(name: &str, kind: Kind, cache: &Path) -> Self {
        let (plural, prefix) = if kind == Kind::Model { ("models", "") } else { ("datasets", "datasets/") };
        let folder = format!("{plural}--{}", name.replace('/', "--"));
        Self {
            url: format!("{prefix}{name}"),
            listing_url: format!("api/{plural}/{name}/revision/main"),
            folder: cache.join(&folder),
            locks: cache.join(".locks").join(folder),
        }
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

    /// That of the commit that was last fetched from.
    pub(super) fn cached_snapshot(&self) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(self.snapshot(commit.trim())).filter(|folder| folder.is_dir())
    }

    pub(super) fn record_commit(&self, commit: &str) -> Result<()> {
        fs::create_dir_all(self.folder.join("refs"))?;
        write_atomically(&self.folder.join("refs/main"), commit)
    }
}
