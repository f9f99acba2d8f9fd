//! Requests to the Hub, repeated after a passing failure as `huggingface_hub` repeats them.

use std::time::Duration;

use anyhow::Result;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{self, HeaderMap};
use reqwest::{Method, StatusCode, Url, redirect::Policy};
use serde::Deserialize;

use super::Hub;
use super::places::Repo;
use crate::mistake;

/// How long the Hub has to list a repository before the cached copy is used instead.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a transfer may stand still.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
/// The seconds before each further attempt, unless the Hub names its own.
pub(super) const PAUSES: [u32; 5] = [1, 2, 4, 8, 8];
/// The Hub counts requests in windows of five minutes.
const LONGEST_PAUSE: u32 = 600;
/// Tests do not wait.
pub(super) const SECOND: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 1000 });
const PASSING_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];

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
    /// What to tell a user who is refused.
    pub(super) token_remedy: &'static str,
    /// Follows every redirect. reqwest drops the token at one that leaves the host.
    anywhere: Client,
    /// Stops at the redirect to a storage server, which is the response that describes a large file.
    same_origin: Client,
}

impl Server {
    pub(super) fn new(hub: &Hub) -> Result<Self> {
        let endpoint = &hub.endpoint;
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
        let (token, token_remedy) = match hub.reads_anonymously {
            true => (None, "set HF_TOKEN and unset HF_HUB_DISABLE_IMPLICIT_TOKEN"),
            false => (hub.token.clone(), "set HF_TOKEN"),
        };
        Ok(Self { endpoint, token, token_remedy, anywhere: client(Policy::default())?, same_origin })
    }

    /// A machine with no route to the Hub does not wait for it, and one with a cached copy waits only for its turn.
    pub(super) fn list(&self, repo: &Repo, is_cached: bool) -> reqwest::Result<Listing> {
        // A revision is one segment, even if it is `refs/pr/1`.
        let path = ["api", repo.kind.plural()].into_iter().chain(repo.name.split('/'));
        let path = path.chain(["revision", &repo.revision]);
        let request = || self.request(&self.anywhere, Method::GET, path.clone()).timeout(LISTING_TIMEOUT);
        let is_worth_waiting = |error: &reqwest::Error| {
            error.status().is_some_and(|status| !is_cached || status == StatusCode::TOO_MANY_REQUESTS)
        };
        send(request, is_worth_waiting)?.json()
    }

    pub(super) fn head(&self, path: &str) -> reqwest::Result<Response> {
        send(|| self.request(&self.same_origin, Method::HEAD, path.split('/')), |_| true)
    }

    /// The file from its byte `start` on, or all of it if the status is not 206.
    pub(super) fn get(&self, path: &str, start: u64) -> reqwest::Result<Response> {
        let request = || {
            let request = self.request(&self.anywhere, Method::GET, path.split('/'));
            if start > 0 { request.header(header::RANGE, format!("bytes={start}-")) } else { request }
        };
        send(request, |_| true)
    }

    fn request<'a>(&self, client: &Client, method: Method, path: impl Iterator<Item = &'a str>) -> RequestBuilder {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(path);
        let request = client.request(method, url);
        match &self.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }
}

fn send(
    request: impl Fn() -> RequestBuilder,
    is_worth_waiting: impl Fn(&reqwest::Error) -> bool,
) -> reqwest::Result<Response> {
    let mut pauses = PAUSES.into_iter();
    loop {
        let response = request().send();
        let asked = response.as_ref().ok().and_then(|response| pause_asked(response.headers()));
        let error = match response.and_then(Response::error_for_status) {
            Ok(response) => return Ok(response),
            Err(error) => error,
        };
        let may_pass = error.status().map_or(!error.is_builder(), |status| PASSING_STATUSES.contains(&status.as_u16()));
        let Some(usual) = pauses.next().filter(|_| may_pass && is_worth_waiting(&error)) else { return Err(error) };
        let pause = asked.map_or(usual, |asked| asked.min(LONGEST_PAUSE) + 1);
        // The address of a large file is signed, so it stays out of logs.
        tracing::info!("asking the Hub again in {pause} s: {}", error.without_url());
        std::thread::sleep(SECOND * pause);
    }
}

/// In seconds, from the Hub's `RateLimit: "api";r=0;t=55` once no request remains, or else from `Retry-After`.
pub(super) fn pause_asked(headers: &HeaderMap) -> Option<u32> {
    let text = |name| headers.get(name)?.to_str().ok();
    let limit = |key| text("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse().ok());
    limit("t=").filter(|_| limit("r=") == Some(0)).or_else(|| text("retry-after")?.trim().parse().ok())
}
