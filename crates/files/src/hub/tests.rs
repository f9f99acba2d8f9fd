//! The Hub client against a stand-in on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::*;
use crate::is_mistake;

const COMMIT: &str = "0123abcd";
const WEIGHTS: &str = "many many weights, more than one connection carries";
const TOO_MANY: &str = "429 Too Many Requests\r\ncontent-length: 4\r\n\r\nwait";

/// Serves the model `acme/tiny`, the gated model `acme/gated` and the data set `acme/rows`. Like the Hub, it
/// redirects to another server for a large file; that one breaks every connection after 20 bytes.
struct StandIn {
    address: String,
    /// Each request's server, method and path, and whether it bore the token.
    requests: Arc<Mutex<Vec<(String, bool)>>>,
    home: tempfile::TempDir,
}

impl StandIn {
    fn start() -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let storage = serve("storage", requests.clone(), |_, start, _| {
            let (status, rest) = (if start > 0 { 206 } else { 200 }, &WEIGHTS[start..]);
            format!("{status} OK\r\ncontent-length: {}\r\n\r\n{}", rest.len(), &rest[..rest.len().min(20)])
        });
        let address = serve("hub", requests.clone(), move |path, _, authorized| {
            let found = |etag: &str, body: &str| {
                format!("200 OK\r\netag: {etag}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
            };
            let listing = |names: &[&str]| {
                let siblings: Vec<_> = names.iter().map(|name| serde_json::json!({"rfilename": name})).collect();
                found("list", &serde_json::json!({"sha": COMMIT, "siblings": siblings}).to_string())
            };
            match path.replace(&format!("/resolve/{COMMIT}/"), ":").as_str() {
                "/api/models/acme/tiny/revision/main" => listing(&["config.json", "model.safetensors", "../outside"]),
                "/api/models/acme/tiny/revision/refs%2Fpr%2F1" => {
                    found("list", r#"{"sha": "4567", "siblings": [{"rfilename": "config.json"}]}"#)
                }
                "/acme/tiny/resolve/4567/config.json" => found("c2", "[]"),
                "/api/datasets/acme/busy/revision/main" => listing(&["a.jsonl", "b.jsonl"]),
                "/datasets/acme/busy:a.jsonl" => found("d1", "rows"),
                "/datasets/acme/busy:b.jsonl" => TOO_MANY.to_owned(),
                "/api/models/acme/gated/revision/main" => listing(&["config.json"]),
                "/api/datasets/acme/rows/revision/main" => listing(&["data/train #1.jsonl"]),
                "/acme/tiny:config.json" => found("W/\"c0\"", "{}"),
                "/acme/gated:config.json" if authorized => found("\"c1\"", "{}"),
                "/datasets/acme/rows:data/train%20%231.jsonl" => found("\"d0\"", "rows"),
                "/acme/tiny:model.safetensors" => format!(
                    "302 Found\r\nlocation: {storage}/w\r\nx-linked-etag: \"w0\"\r\nx-linked-size: {}\r\n\r\n",
                    WEIGHTS.len()
                ),
                _ => "401 Unauthorized\r\ncontent-length: 0\r\n\r\n".to_owned(),
            }
        });
        Self { address, requests, home: tempfile::tempdir().unwrap() }
    }

    fn hub(&self, variables: &[(&str, &str)]) -> Hub {
        let defaults = [("HF_ENDPOINT", self.address.as_str()), ("HF_HOME", self.home.path().to_str().unwrap())];
        Hub::from_variables(None, |name| {
            variables.iter().chain(&defaults).find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    }

    fn take_requests(&self) -> Vec<(String, bool)> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// Answers with `respond(path, first byte asked for, whether the token came)`, and returns the address.
fn serve(
    server: &'static str,
    requests: Arc<Mutex<Vec<(String, bool)>>>,
    respond: impl Fn(&str, usize, bool) -> String + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let answer = move |mut stream: TcpStream| {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
        let start = lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
        let authorized = lines.iter().any(|line| line == "authorization: Bearer secret");
        requests.lock().unwrap().push((format!("{server} {method} {path}"), authorized));
        let response = respond(path, start.unwrap_or(0), authorized);
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        let body = if method == "HEAD" { "" } else { body };
        stream.write_all(format!("HTTP/1.1 {head}\r\nconnection: close\r\n\r\n{body}").as_bytes()).unwrap();
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(answer));
    address
}

fn refusal<T>(outcome: Result<T>) -> String {
    let error = outcome.err().expect("it should have been refused");
    assert!(is_mistake(&error), "{error:#}");
    format!("{error:#}")
}

#[test]
fn only_the_chosen_files_are_fetched_and_only_once() {
    let stand_in = StandIn::start();
    let model = stand_in.hub(&[]).model("acme/tiny").unwrap();
    assert_eq!(model.files(), ["config.json", "model.safetensors"]);
    let paths = model.fetch(|name| name == "config.json").unwrap();
    let cached = stand_in.home.path().join("hub/models--acme--tiny");
    assert_eq!(paths, [cached.join("snapshots").join(COMMIT).join("config.json")]);
    assert_eq!(fs::read_to_string(&paths[0]).unwrap(), "{}");
    assert_eq!(fs::read_to_string(cached.join("refs/main")).unwrap(), COMMIT);
    assert!(stand_in.take_requests().iter().all(|(request, _)| !request.contains("safetensors")));
    model.fetch(|name| name == "config.json").unwrap();
    assert_eq!(stand_in.take_requests(), []);
}

#[test]
fn a_broken_download_resumes_and_the_token_stays_with_the_hub() {
    let stand_in = StandIn::start();
    let model = stand_in.hub(&[("HF_TOKEN", "secret")]).model("acme/tiny").unwrap();
    let paths = model.fetch(|name| name == "model.safetensors").unwrap();
    assert_eq!(fs::read_to_string(&paths[0]).unwrap(), WEIGHTS);
    let requests = stand_in.take_requests();
    assert_eq!(requests.iter().filter(|(request, _)| request.starts_with("storage")).count(), 3);
    assert!(requests.iter().all(|(request, authorized)| *authorized == request.starts_with("hub")), "{requests:?}");
}

#[test]
fn offline_uses_the_cache_and_asks_nothing() {
    let stand_in = StandIn::start();
    let offline = stand_in.hub(&[("HF_HUB_OFFLINE", "1")]);
    assert!(refusal(offline.dataset("acme/rows")).contains("HF_HUB_OFFLINE"));
    stand_in.hub(&[]).dataset("acme/rows").unwrap().fetch(|_| true).unwrap();
    stand_in.take_requests();
    let paths = offline.dataset("acme/rows").unwrap().fetch(|name| name == "data/train #1.jsonl").unwrap();
    assert_eq!(fs::read_to_string(&paths[0]).unwrap(), "rows");
    assert_eq!(stand_in.take_requests(), []);
}

#[test]
fn the_cache_serves_when_the_hub_fails() {
    let stand_in = StandIn::start();
    stand_in.hub(&[]).model("acme/tiny").unwrap().fetch(|name| name == "config.json").unwrap();
    let broken = serve("broken", stand_in.requests.clone(), |_, _, _| "503 Unavailable\r\n\r\n".to_owned());
    let hub = stand_in.hub(&[("HF_ENDPOINT", &broken)]);
    let model = hub.model("acme/tiny").unwrap();
    assert_eq!((model.fetch(|name| name == "config.json").unwrap().len(), model.revision()), (1, Some(COMMIT)));
    assert!(refusal(model.fetch(|_| true)).contains("it lacks model.safetensors"));
    assert!(refusal(hub.model("acme/gated")).contains("503"));
}

#[test]
fn a_gated_model_needs_the_token_from_the_variable_or_the_file() {
    let stand_in = StandIn::start();
    let fetch = || stand_in.hub(&[]).model("acme/gated").unwrap().fetch(|_| true);
    assert!(refusal(fetch()).contains("HF_TOKEN"));
    fs::write(stand_in.home.path().join("token"), "secret\r\n").unwrap();
    assert_eq!(fetch().unwrap().len(), 1);
}

#[test]
fn the_token_is_not_sent_if_the_user_forbids_it() {
    let stand_in = StandIn::start();
    let hub = stand_in.hub(&[("HF_TOKEN", "secret"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]);
    hub.model("acme/tiny").unwrap().fetch(|_| true).unwrap();
    assert!(refusal(hub.model("acme/gated").unwrap().fetch(|_| true)).contains("unset HF_HUB_DISABLE_IMPLICIT_TOKEN"));
    assert!(stand_in.take_requests().iter().all(|(_, authorized)| !authorized));
}

#[test]
fn a_revision_is_fetched_and_found_again_offline() {
    let stand_in = StandIn::start();
    let config = |hub: &Hub, revision| {
        let model = hub.model_at("acme/tiny", revision).unwrap();
        let text = fs::read_to_string(&model.fetch(|name| name == "config.json").unwrap()[0]).unwrap();
        format!("{text} at {}", model.revision().unwrap())
    };
    let (online, offline) = (stand_in.hub(&[]), stand_in.hub(&[("HF_HUB_OFFLINE", "1")]));
    for hub in [&online, &offline] {
        assert_eq!([None, Some("refs/pr/1")].map(|revision| config(hub, revision)), ["{} at 0123abcd", "[] at 4567"]);
        assert!(refusal(hub.model_at("acme/tiny", Some("v2"))).contains("at the revision \"v2\""));
        assert!(refusal(hub.model_at("acme/tiny", Some("../v2"))).contains("is not the name of a branch"));
    }
    assert_eq!(config(&offline, Some("4567")), "[] at 4567");
    assert_eq!(online.model("src").unwrap().revision(), None);
}

#[test]
fn every_request_is_repeated_after_a_429() {
    let (stand_in, answers) = (StandIn::start(), AtomicUsize::new(0));
    let busy = serve("busy", stand_in.requests.clone(), move |path, _, _| {
        let listing = r#"{"sha": "0", "siblings": [{"rfilename": "a.jsonl"}]}"#;
        let body = if path.starts_with("/api") { listing } else { "rows" };
        match answers.fetch_add(1, Ordering::Relaxed) % 3 {
            2 => format!("200 OK\r\netag: d0\r\ncontent-length: {}\r\n\r\n{body}", body.len()),
            _ => TOO_MANY.to_owned(),
        }
    });
    let paths = stand_in.hub(&[("HF_ENDPOINT", &busy)]).dataset("acme/rows").unwrap().fetch(|_| true).unwrap();
    assert_eq!(fs::read_to_string(&paths[0]).unwrap(), "rows");
    assert_eq!(stand_in.take_requests().len(), 9);
}

#[test]
fn the_hub_says_how_long_to_wait() {
    let pause = |headers: &[(&'static str, &str)]| {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        server::pause_asked(&headers.collect())
    };
    assert_eq!(pause(&[("ratelimit", "\"api\";r=0;t=55"), ("retry-after", "7")]), Some(55));
    assert_eq!(pause(&[("ratelimit", "\"api\";r=9;t=55"), ("retry-after", "7")]), Some(7));
    assert_eq!(pause(&[]), None);
}

#[test]
fn a_partial_copy_is_refused_offline() {
    let stand_in = StandIn::start();
    let error = stand_in.hub(&[]).dataset("acme/busy").unwrap().fetch(|_| true).unwrap_err();
    assert!(format!("{error:#}").contains("429"), "{error:#}");
    let copy = stand_in.hub(&[("HF_HUB_OFFLINE", "1")]).dataset("acme/busy").unwrap();
    assert!(refusal(copy.fetch(|_| true)).contains("acme/busy is partial: it lacks b.jsonl"));
}

#[test]
fn a_cache_that_cannot_be_locked_works() {
    let stand_in = StandIn::start();
    // A folder in the lock's place fails as a file system without `flock` does.
    fs::create_dir_all(stand_in.home.path().join("hub/.locks/models--acme--tiny/w0.lock")).unwrap();
    let paths = stand_in.hub(&[]).model("acme/tiny").unwrap().fetch(|name| name == "model.safetensors").unwrap();
    assert_eq!(fs::read_to_string(&paths[0]).unwrap(), WEIGHTS);
    assert_eq!(fs::read_dir(stand_in.home.path().join("hub/models--acme--tiny/blobs")).unwrap().count(), 1);
}

#[test]
fn wrong_names_are_refused_with_the_cause() {
    let stand_in = StandIn::start();
    let hub = stand_in.hub(&[]);
    assert!(refusal(hub.model("acme/absent")).contains("has no model of that name"));
    stand_in.take_requests();
    for path in ["./absent", "/absent/model", "a/b/c", "../absent", ""] {
        assert!(refusal(hub.model(path)).contains("there is no model folder"), "{path}");
    }
    assert!(refusal(hub.model("Cargo.toml")).contains("is a file"));
    assert!(refusal(stand_in.hub(&[("HF_ENDPOINT", "nonsense")]).model("acme/tiny")).contains("HF_ENDPOINT"));
    assert_eq!(stand_in.take_requests(), []);
}

#[test]
fn the_cache_is_where_python_keeps_it() {
    let cache = |cache_dir: Option<&str>, set: &[&str]| {
        let lookup = |name: &str| set.contains(&name).then(|| name.to_owned());
        Hub::from_variables(cache_dir.map(Path::new), lookup).cache.clone()
    };
    let all = ["HF_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"];
    assert_eq!(cache(Some("chosen"), &all), Path::new("chosen"));
    assert_eq!(cache(None, &all), Path::new("HF_HUB_CACHE"));
    assert_eq!(cache(None, &all[1..]), Path::new("HF_HOME/hub"));
    assert_eq!(cache(None, &all[2..]), Path::new("XDG_CACHE_HOME/huggingface/hub"));
}

#[test]
#[ignore = "needs a download"]
fn a_real_model_downloads_into_an_empty_cache() {
    let cache = tempfile::tempdir().unwrap();
    let model = Hub::from_env(Some(cache.path())).unwrap().model("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    assert!(model.fetch_tokenizer().unwrap().join("tokenizer.json").is_file());
    let weights = model.fetch(|name| name == "model.safetensors").unwrap();
    assert_eq!(fs::metadata(&weights[0]).unwrap().len(), 269_060_552);
}
