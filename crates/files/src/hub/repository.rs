//! The files of a folder or of a commit on the Hub.

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::download::download;
use super::places::Repo;
use super::server::{Listing, Server};
use super::{is_plain_word, is_tokenizer_file};
use crate::{Blame, printable, printable_path, refuse};

/// A folder, or one commit of a Hub repository whose files arrive in a folder as they are asked for.
pub struct Repository {
    folder: PathBuf,
    files: Vec<String>,
    remote: Option<Remote>,
}

struct Remote {
    repo: Repo,
    commit: String,
    /// Or why there is only the cache.
    server: Result<Server, String>,
}

impl Repository {
    /// The files under `folder`. Links to files are followed, as a cached snapshot consists of them, and links to
    /// folders are not.
    pub fn local(folder: &Path) -> Result<Self> {
        let entries = WalkDir::new(folder).min_depth(1).into_iter();
        let mut files = Vec::new();
        for entry in entries.filter_entry(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
            // A subfolder that is closed to us, such as lost+found, is no part of a model.
            let is_closed = |error: &walkdir::Error| {
                error.depth() > 0 && error.io_error().is_some_and(|error| error.kind() == ErrorKind::PermissionDenied)
            };
            if entry.as_ref().is_err_and(is_closed) {
                continue;
            }
            let entry = entry.with_context(|| format!("cannot read {}", printable_path(folder))).users_mistake()?;
            if entry.path().is_file() {
                let parts = entry.path().strip_prefix(folder)?.iter().map(|part| part.to_string_lossy());
                files.push(parts.collect::<Vec<_>>().join("/"));
            }
        }
        files.sort();
        Ok(Self { folder: folder.to_owned(), files, remote: None })
    }

    pub(super) fn listed(repo: Repo, listing: Listing, server: Server) -> Result<Self> {
        ensure!(is_plain_word(&listing.sha), "the Hub names a commit {:?}", listing.sha);
        let files = listing.siblings.into_iter().map(|file| file.rfilename).collect();
        Ok(Self::remote(files, Remote { repo, commit: listing.sha, server: Ok(server) }))
    }

    /// `cause` says why the Hub is not asked.
    pub(super) fn cached(repo: Repo, commit: String, cause: String) -> Result<Self> {
        let present = || Self::local(&repo.snapshot(&commit)).map(|snapshot| snapshot.files);
        let files = repo.cached_listing(&commit).map_or_else(present, Ok)?;
        Ok(Self::remote(files, Remote { repo, commit, server: Err(cause) }))
    }

    fn remote(mut files: Vec<String>, remote: Remote) -> Self {
        files.retain(|name| Path::new(name).components().all(|part| matches!(part, Component::Normal(_))));
        files.sort();
        Self { folder: remote.repo.snapshot(&remote.commit), files, remote: Some(remote) }
    }

    /// The folder that holds the files fetched so far.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The commit on the Hub that the files are from; `None` for a folder.
    pub fn revision(&self) -> Option<&str> {
        self.remote.as_ref().map(|remote| remote.commit.as_str())
    }

    /// Whether it is a copy in the cache that could not be compared with the Hub.
    pub fn is_offline(&self) -> bool {
        self.remote.as_ref().is_some_and(|remote| remote.server.is_err())
    }

    /// Every file's name relative to the folder, with `/` between its parts, in order; fetched or not.
    pub fn files(&self) -> &[String] {
        &self.files
    }

    /// Makes the `wanted` files present in the folder, and returns their paths.
    pub fn fetch(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
        let names: Vec<_> = self.files.iter().filter(|name| wanted(name)).collect();
        if let Some(remote) = &self.remote {
            names.iter().try_for_each(|name| self.make_present(remote, name))?;
        }
        Ok(names.into_iter().map(|name| self.folder.join(name)).collect())
    }

    fn make_present(&self, Remote { repo, commit, server }: &Remote, name: &str) -> Result<()> {
        let (is_present, shown) = (self.folder.join(name).exists(), printable(name));
        match server {
            Err(_) if is_present => Ok(()),
            Err(cause) => refuse!(
                "the cached copy of {} is partial: it lacks {shown}, and {cause}; run once where the Hub can be reached",
                repo.name
            ),
            Ok(_) if is_present => {
                // A cache that is shared and read-only still serves what it has.
                _ = repo.record(commit, &self.files);
                Ok(())
            }
            Ok(server) => {
                let downloaded = download(server, repo, commit, name);
                downloaded.with_context(|| format!("cannot download {shown} of {}", repo.name))?;
                repo.record(commit, &self.files)
            }
        }
    }

    /// Fetches the tokenizer and chat template, where there are any, and returns the folder.
    pub fn fetch_tokenizer(&self) -> Result<&Path> {
        self.fetch(is_tokenizer_file)?;
        Ok(&self.folder)
    }
}
