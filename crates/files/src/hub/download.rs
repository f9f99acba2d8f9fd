//! Talks to the Hub as Python's client does: `HEAD` for a file's identity, then a `GET` that resumes.
//!
//! hf-hub's own download does not resume a broken transfer.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::{Method, StatusCode, Url, header, redirect::Policy};
use serde::Deserialize;

use super::{LISTING_TIMEOUT, Remote, Repo, is_plain_word};
use crate::{Blame, mistake};

/// How long a transfer may stand still.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
/// How many attempts in a row may end without a new byte.
const FRUITLESS_ATTEMPTS: usize = 3;

/// One commit's files.
#[derive(Deserialize)]
pub(super) struct Listing {
    pub(super) sha: String,
    pub(super) siblings: Vec<ListedFile>,
}

#[derive(Deserialize)]
pub(super) struct ListedFile {
    pub(super) rfilename: String,
}

pub(super) struct Server {
    endpoint: Url,
    token: Option<String>,
    /// Follows every redirect. reqwest drops the token at one that leaves the host.
    anywhere: Client,
    /// Stops at the redirect to a storage server, which is the response that describes a large file.
    same_origin: Client,
}

impl Server {
    pub(super) fn new(endpoint: &str, token: Option<String>) -> Result<Self> {
        let url = Url::parse(endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint =
            url.ok_or_else(|| mistake!("HF_ENDPOINT is {endpoint:?}; it must start with https:// or http://"))?;
        let client = |redirects: Policy| {
            let agent = concat!("flashover/", env!("CARGO_PKG_VERSION"));
            Client::builder().user_agent(agent).timeout(STALL_TIMEOUT).redirect(redirects).build()
        };
        let origin = endpoint.origin();
        let same_origin = client(Policy::custom(move |attempt| {
            if attempt.url().origin() == origin { Policy::default().redirect(attempt) } else { attempt.stop() }
        }))?;
        Ok(Self { endpoint, token, anywhere: client(Policy::default())?, same_origin })
    }

    pub(super) fn list(&self, repo: &Repo) -> reqwest::Result<Listing> {
        let request = self.request(&self.anywhere, Method::GET, &repo.listing_url);
        request.timeout(LISTING_TIMEOUT).send()?.error_for_status()?.json()
    }

    fn request(&self, client: &Client, method: Method, path: &str) -> RequestBuilder {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(path.split('/'));
        let request = client.request(method, url);
        match &self.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }

    /// The name of the file's blob in the cache, and its size if the server tells.
    fn describe(&self, path: &str) -> Result<(String, Option<u64>)> {
        let response = self.request(&self.same_origin, Method::HEAD, path).send()?;
        if matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return Err(mistake!("access is refused; accept the repository's terms on the Hub, and set HF_TOKEN"));
        }
        let response = response.error_for_status()?;
        let text = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
        let etag = text("x-linked-etag").or(text("etag")).context("the server gives no ETag")?;
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        ensure!(is_plain_word(etag), "the server gives the ETag {etag:?}");
        let size = text("x-linked-size").or(text("content-length").filter(|_| response.status().is_success()));
        Ok((etag.to_owned(), size.and_then(|size| size.parse().ok())))
    }

    /// Appends what `partial` still lacks.
    fn resume(&self, path: &str, partial: &mut File, bar: &ProgressBar) -> Result<()> {
        let start = partial.seek(io::SeekFrom::End(0))?;
        let mut request = self.request(&self.anywhere, Method::GET, path);
        if start > 0 {
            request = request.header(header::RANGE, format!("bytes={start}-"));
        }
        let response = request.send().and_then(Response::error_for_status)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            partial.set_len(0)?;
            partial.rewind()?;
        }
        bar.set_position(partial.stream_position()?);
        io::copy(&mut io::BufReader::with_capacity(1 << 20, bar.wrap_read(response)), partial)?;
        Ok(())
    }

    fn transfer(&self, path: &str, size: Option<u64>, blob: &Path, bar: &ProgressBar) -> Result<()> {
        let partial_path = blob.with_added_extension("incomplete");
        let mut partial = File::options().create(true).write(true).truncate(false).open(&partial_path)?;
        let mut length = partial.metadata()?.len();
        if size.is_none_or(|size| length >= size) {
            partial.set_len(0)?;
            length = 0;
        }
        let mut fruitless = 0;
        while let Err(error) = self.resume(path, &mut partial, bar) {
            let reached = partial.metadata()?.len();
            fruitless = if reached > length { 0 } else { fruitless + 1 };
            length = length.max(reached);
            if fruitless == FRUITLESS_ATTEMPTS {
                return Err(error);
            }
            tracing::warn!("the download of {path} broke off ({error:#}); resuming");
            std::thread::sleep(Duration::from_millis(500) * fruitless as u32);
        }
        let length = partial.metadata()?.len();
        ensure!(size.is_none_or(|size| size == length), "{length} bytes arrived of {}", size.unwrap_or_default());
        partial.sync_all()?;
        drop(partial);
        Ok(fs::rename(partial_path, blob)?)
    }
}

impl Remote {
    /// Fetches the file `name` into the cache's blobs, and links `destination` to it.
    pub(super) fn download(&self, commit: &str, name: &str, destination: &Path) -> Result<()> {
        let path = format!("{}/resolve/{commit}/{name}", self.repo.url);
        let failure = || format!("cannot download {name} of {}", self.repo.url);
        let (etag, size) = self.server.describe(&path).with_context(failure)?;
        let blob = self.repo.blob(&etag);
        let _lock = self.prepare(&etag, destination).with_context(failure).users_mistake()?;
        if destination.exists() {
            return Ok(());
        }
        if !blob.exists() {
            if let Some(size) = size.filter(|&size| size > 50_000_000) {
                tracing::info!("downloading {name} of {} ({} MB)", self.repo.url, size / 1_000_000);
            }
            let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
            let bar = ProgressBar::new(size.unwrap_or_default()).with_style(style).with_message(name.to_owned());
            let outcome = self.server.transfer(&path, size, &blob, &bar);
            bar.finish_and_clear();
            outcome.with_context(failure)?;
        }
        // Relative, so that the cache can move: up from the file's folder through `snapshots/COMMIT`.
        let up: PathBuf = std::iter::repeat_n("..", name.split('/').count() + 1).collect();
        link(&up.join("blobs").join(&etag), destination).or_else(|_| fs::rename(&blob, destination))?;
        self.repo.record_commit(commit)
    }

    /// Makes the folders, and takes the lock that Python's client takes for the same blob.
    fn prepare(&self, etag: &str, destination: &Path) -> Result<File> {
        let (blob, lock) = (self.repo.blob(etag), self.repo.lock(etag));
        for folder in [&blob, &lock, destination].into_iter().filter_map(Path::parent) {
            fs::create_dir_all(folder)
                .with_context(|| format!("cannot create {}; set cache_dir or HF_HOME", folder.display()))?;
        }
        let lock = File::create(lock)?;
        lock.lock()?;
        Ok(lock)
    }
}

/// Windows lets few users make links; the caller then moves the blob instead.
fn link(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}
