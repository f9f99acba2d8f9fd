//! Fetches a file into the cache as Python's client does: `HEAD` for its identity, then a `GET` that resumes.
//!
//! hf-hub 1.0 cannot do this. Its download stores the body of a failed `GET` as the file, needs `flock`, waits only
//! ten seconds for another process's lock, starts a broken transfer anew, and ignores the Hub's `RateLimit` header.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::StatusCode;

use super::is_plain_word;
use super::places::Repo;
use super::server::{PAUSES, SECOND, Server};
use crate::{Blame, PARTIAL_PREFIX, printable, refuse};

/// A smaller download is not worth a line in the log.
const ANNOUNCED_BYTES: u64 = 50_000_000;

/// One file of one commit, as the Hub describes it.
struct Download<'a> {
    server: &'a Server,
    url: String,
    /// The name of its blob in the cache.
    etag: String,
    size: Option<u64>,
}

/// Fetches the file `name` into the cache's blobs, and links the commit's snapshot to it.
pub(super) fn download(server: &Server, repo: &Repo, commit: &str, name: &str) -> Result<()> {
    let download = Download::new(server, repo.url(commit, name))?;
    let (blob, lock) = (repo.blob(&download.etag), repo.lock(&download.etag));
    let destination = repo.snapshot(commit).join(name);
    for folder in [&blob, &lock, &destination].into_iter().filter_map(|path| path.parent()) {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}; set cache_dir or HF_HOME", folder.display()))
            .users_mistake()?;
    }
    // Python's client takes the same lock. Some network file systems have none.
    let lock = File::create(lock).and_then(|file| file.lock().map(|()| file));
    if !destination.exists() && !blob.exists() {
        let label = printable(name).into_owned();
        if let Some(size) = download.size.filter(|&size| size > ANNOUNCED_BYTES) {
            tracing::info!("downloading {label} of {} ({} MB)", repo.name, size / 1_000_000);
        }
        download.store(&blob, lock.is_ok(), label)?;
    }
    // Relative, so that the cache can move: up from the file's folder through `snapshots/COMMIT`.
    let up: PathBuf = std::iter::repeat_n("..", name.split('/').count() + 1).collect();
    if link(&up.join("blobs").join(&download.etag), &destination).is_err() && !destination.exists() {
        fs::rename(&blob, destination)?;
    }
    Ok(())
}

impl<'a> Download<'a> {
    fn new(server: &'a Server, url: String) -> Result<Self> {
        let response = server.head(&url);
        let status = response.as_ref().err().and_then(reqwest::Error::status);
        if matches!(status, Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) {
            refuse!("access is refused; accept the repository's terms on the Hub, and {}", server.token_remedy);
        }
        let response = response?;
        let text = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
        let etag = text("x-linked-etag").or(text("etag")).context("the server gives no ETag")?;
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        ensure!(is_plain_word(etag), "the server gives the ETag {etag:?}");
        let size = text("x-linked-size").or(text("content-length").filter(|_| response.status().is_success()));
        Ok(Self { server, url, etag: etag.to_owned(), size: size.and_then(|size| size.parse().ok()) })
    }

    /// Only the holder of the lock may go on with what another process left; any other writes a file of its own.
    fn store(&self, blob: &Path, holds_lock: bool, label: String) -> Result<()> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = ProgressBar::new(self.size.unwrap_or_default()).with_style(style).with_message(label);
        let own_folder = || tempfile::TempDir::with_prefix_in(PARTIAL_PREFIX, blob.parent().unwrap_or(blob));
        let own_folder = (!holds_lock).then(own_folder).transpose()?;
        let partial = match &own_folder {
            Some(folder) => folder.path().join(&self.etag),
            None => blob.with_added_extension("incomplete"),
        };
        let outcome = self.transfer(&partial, &bar);
        bar.finish_and_clear();
        outcome?;
        Ok(fs::rename(partial, blob)?)
    }

    fn transfer(&self, partial: &Path, bar: &ProgressBar) -> Result<()> {
        let mut partial = File::options().create(true).write(true).truncate(false).open(partial)?;
        let mut furthest = partial.metadata()?.len();
        if self.size.is_none_or(|size| furthest >= size) {
            partial.set_len(0)?;
            furthest = 0;
        }
        let mut pauses = PAUSES.into_iter();
        loop {
            let start = partial.seek(io::SeekFrom::End(0))?;
            let response = self.server.get(&self.url, start).map_err(reqwest::Error::without_url)?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                partial.set_len(0)?;
                partial.rewind()?;
            }
            bar.set_position(partial.stream_position()?);
            let copied = io::copy(&mut io::BufReader::with_capacity(1 << 20, bar.wrap_read(response)), &mut partial);
            let length = partial.metadata()?.len();
            let Err(error) = copied else {
                let size = self.size.unwrap_or(length);
                ensure!(size == length, "{length} bytes arrived of {size}");
                return Ok(partial.sync_all()?);
            };
            if length > furthest {
                (furthest, pauses) = (length, PAUSES.into_iter());
            }
            let Some(pause) = pauses.next() else { return Err(error.into()) };
            tracing::info!("the download of {} broke off ({error}); resuming", bar.message());
            std::thread::sleep(SECOND * pause);
        }
    }
}

/// Windows lets few users make links; the caller then moves the blob instead.
fn link(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}
