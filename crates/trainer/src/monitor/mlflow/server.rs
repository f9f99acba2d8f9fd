//! MLflow's REST API, reached as MLflow's own client reaches it: with its variables, credentials and retries.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flashover_core::Job;
use flashover_files::{Blame, from_value, refuse};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Certificate, Identity, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const TRANSIENT_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// A server that does not answer at all is most often a wrong address, which is worth hearing of soon.
const MOST_RECONNECTIONS: u32 = 2;

#[derive(Clone)]
pub(super) struct Server {
    client: Client,
    address: Url,
    timeout: Duration,
    retries: u32,
    backoff: Duration,
    /// After this, a request that fails is not tried again. All clones share it.
    deadline: Arc<OnceLock<Instant>>,
}

/// An answer that is not a success.
#[derive(Debug)]
pub(super) struct Rejection {
    pub(super) status: StatusCode,
    pub(super) body: String,
}

impl fmt::Display for Rejection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "it answered {}: {:.300}", self.status, self.body)
    }
}

impl std::error::Error for Rejection {}

impl Server {
    pub(super) fn of(job: &Job) -> Result<Self> {
        let Some(address) = job.mlflow_tracking_uri.clone().or_else(|| variable("MLFLOW_TRACKING_URI")) else {
            refuse!("the mlflow tracker needs mlflow_tracking_uri or MLFLOW_TRACKING_URI");
        };
        let Some(address) = Url::parse(address.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
        else {
            refuse!("mlflow_tracking_uri must be an http or https address; to use a folder, run `mlflow server` on it");
        };
        if variable("MLFLOW_TRACKING_AUTH").is_some() || setting("MLFLOW_TRACKING_AWS_SIGV4", false)? {
            refuse!(
                "MLFLOW_TRACKING_AUTH and MLFLOW_TRACKING_AWS_SIGV4 are not supported; unset them, and set \
                 MLFLOW_TRACKING_TOKEN"
            );
        }
        let seconds = |name, default: u16| setting(name, default).map(|count| Duration::from_secs(count.into()));
        Ok(Self {
            client: client()?,
            address,
            timeout: seconds("MLFLOW_HTTP_REQUEST_TIMEOUT", 20)?,
            retries: setting("MLFLOW_HTTP_REQUEST_MAX_RETRIES", 7)?,
            backoff: seconds("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", 2)?,
            deadline: Arc::default(),
        })
    }

    /// Without any user name and password.
    pub(super) fn public_address(&self) -> String {
        self.address.origin().ascii_serialization() + self.address.path().trim_end_matches('/')
    }

    /// Ends all retries, on any thread, within `patience`.
    pub(super) fn give_up_after(&self, patience: Duration) {
        self.deadline.get_or_init(|| Instant::now() + patience);
    }

    pub(super) fn get(&self, method: &str, [key, value]: [&str; 2]) -> Result<Value> {
        self.send(|| self.client.get(self.endpoint(method)).query(&[(key, value)]))
    }

    pub(super) fn post(&self, method: &str, body: &Value) -> Result<Value> {
        self.send(|| self.client.post(self.endpoint(method)).json(body))
    }

    fn endpoint(&self, method: &str) -> String {
        format!("{}/api/2.0/mlflow/{method}", self.address.as_str().trim_end_matches('/'))
    }

    fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<Value> {
        let mut retries = 0;
        let response = loop {
            let outcome = self.sign(request()).timeout(self.timeout).send();
            let is_transient = match &outcome {
                Ok(response) => TRANSIENT_STATUSES.contains(&response.status().as_u16()),
                Err(_) => retries < MOST_RECONNECTIONS,
            };
            if !(is_transient && retries < self.retries && self.pause(retries, outcome.as_ref().ok())) {
                break outcome.map_err(reqwest::Error::without_url)?;
            }
            retries += 1;
        };
        let (status, body) = (response.status(), response.text().map_err(reqwest::Error::without_url)?);
        if !status.is_success() {
            return Err(Rejection { status, body }.into());
        }
        let body = if body.trim().is_empty() { "{}" } else { &body };
        Ok(serde_json::from_str::<Map<_, _>>(body).context("its answer is not a JSON object")?.into())
    }

    /// Waits as long as the server asks, or else twice as long as before. False if the deadline comes first.
    fn pause(&self, retries: u32, response: Option<&Response>) -> bool {
        let asked = response.and_then(|it| it.headers().get(RETRY_AFTER)?.to_str().ok()?.trim().parse().ok());
        let own = if retries == 0 { Duration::ZERO } else { self.backoff * (1 << retries.min(8)) };
        let end = Instant::now() + asked.map_or(own, Duration::from_secs).min(LONGEST_PAUSE);
        while self.deadline.get().is_none_or(|deadline| end < *deadline) {
            let Some(left) = end.checked_duration_since(Instant::now()) else { return true };
            std::thread::sleep(left.min(Duration::from_millis(100)));
        }
        false
    }

    /// Credentials in the address come first, and the client sends those by itself.
    fn sign(&self, request: RequestBuilder) -> RequestBuilder {
        let user = variable("MLFLOW_TRACKING_USERNAME").zip(variable("MLFLOW_TRACKING_PASSWORD"));
        match (user, variable("MLFLOW_TRACKING_TOKEN")) {
            _ if !self.address.username().is_empty() => request,
            (Some((name, password)), _) => request.basic_auth(name, Some(password)),
            (None, Some(token)) => request.bearer_auth(token),
            (None, None) => request,
        }
    }
}

fn client() -> Result<Client> {
    let mut headers = HeaderMap::new();
    if let Some(workspace) = variable("MLFLOW_WORKSPACE") {
        headers.insert("x-mlflow-workspace", workspace.trim().parse().context("MLFLOW_WORKSPACE").users_mistake()?);
    }
    let is_insecure = setting("MLFLOW_TRACKING_INSECURE_TLS", false)?;
    let mut client = Client::builder().default_headers(headers).tls_danger_accept_invalid_certs(is_insecure);
    if let Some(authorities) = pem_file("MLFLOW_TRACKING_SERVER_CERT_PATH", Certificate::from_pem_bundle)? {
        if is_insecure {
            refuse!("MLFLOW_TRACKING_INSECURE_TLS and MLFLOW_TRACKING_SERVER_CERT_PATH are both set; unset one");
        }
        client = client.tls_certs_only(authorities);
    }
    if let Some(identity) = pem_file("MLFLOW_TRACKING_CLIENT_CERT_PATH", Identity::from_pem)? {
        client = client.identity(identity);
    }
    client.build().context("cannot use the certificates for MLflow").users_mistake()
}

/// What is in the file that the variable `name` names, if it is set.
fn pem_file<T>(name: &str, parse: fn(&[u8]) -> reqwest::Result<T>) -> Result<Option<T>> {
    let Some(path) = variable(name) else { return Ok(None) };
    let read = || -> Result<T> { Ok(parse(&std::fs::read(Path::new(&path))?)?) };
    read().map(Some).with_context(|| format!("{name}: cannot read {path} as PEM")).users_mistake()
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn setting<T: DeserializeOwned>(name: &str, default: T) -> Result<T> {
    variable(name).map_or(Ok(default), |text| from_value(&text.into(), name))
}
