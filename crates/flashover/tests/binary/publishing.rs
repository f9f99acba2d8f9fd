//! Model cards, and uploads to a stand-in for the Hub.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tiny_http::{Response, Server};

use crate::cli;
use crate::sandbox::{Ran, Sandbox};

const TOKEN: &str = "hf_token_of_the_test";

/// One repository, `someone/tuned`.
#[derive(Default)]
struct State {
    /// The request that created it.
    creation: Option<Value>,
    files: BTreeMap<String, Vec<u8>>,
    fails_commits: bool,
}

struct StandIn {
    server: Arc<Server>,
    state: Arc<Mutex<State>>,
}

impl StandIn {
    fn start() -> Self {
        let (server, state) = (Arc::new(Server::http("127.0.0.1:0").unwrap()), Arc::new(Mutex::new(State::default())));
        let own = Self { server: server.clone(), state: state.clone() };
        std::thread::spawn(move || {
            for mut request in server.incoming_requests() {
                let body = std::io::read_to_string(request.as_reader()).unwrap();
                let is_signed =
                    request.headers().iter().any(|header| header.value == format!("Bearer {TOKEN}").as_str());
                let (status, answer) = match is_signed {
                    true => state.lock().unwrap().answer(request.url(), &body),
                    false => (401, json!({"error": "Invalid credentials"}).to_string()),
                };
                request.respond(Response::from_string(answer).with_status_code(status)).unwrap();
            }
        });
        own
    }

    fn run(&self, sandbox: &Sandbox, arguments: &str) -> Ran {
        let (mut command, address) = (sandbox.command(arguments), format!("http://{}", self.server.server_addr()));
        Ran::of(command.env("HF_ENDPOINT", address).env("HF_TOKEN", TOKEN).env_remove("HF_HUB_OFFLINE"))
    }

    fn files(&self) -> BTreeMap<String, Vec<u8>> {
        self.state.lock().unwrap().files.clone()
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

impl State {
    fn answer(&mut self, url: &str, body: &str) -> (u16, String) {
        let parsed = |text: &str| serde_json::from_str::<Value>(text).unwrap();
        let answer = match url.replace("someone/tuned", "ID").as_str() {
            "/api/whoami-v2" => json!({"name": "someone"}),
            "/api/repos/create" => {
                self.creation = Some(parsed(body));
                json!({"url": "someone/tuned"})
            }
            _ if self.creation.is_none() => return (404, String::new()),
            "/api/models/ID" => {
                json!({"id": "someone/tuned", "siblings": Value::from_iter(self.files.keys().map(|name| json!({"rfilename": name})))})
            }
            "/ID/resolve/main/README.md" => return (200, String::from_utf8(self.files["README.md"].clone()).unwrap()),
            "/api/models/ID/preupload/main" => {
                let mode = |file: &Value| json!({"path": file["path"], "uploadMode": "regular"});
                json!({"files": Value::from_iter(parsed(body)["files"].as_array().unwrap().iter().map(mode))})
            }
            "/api/models/ID/commit/main" if self.fails_commits => return (503, String::new()),
            "/api/models/ID/commit/main" => {
                for line in body.lines().skip(1).map(parsed) {
                    let path = line["value"]["path"].as_str().unwrap().to_owned();
                    match line["value"]["content"].as_str() {
                        Some(content) => self.files.insert(path, BASE64_STANDARD.decode(content).unwrap()),
                        None => self.files.remove(&path),
                    };
                }
                json!({"commitOid": "1"})
            }
            _ => return (404, String::new()),
        };
        (200, answer.to_string())
    }
}

fn files_of(sandbox: &Sandbox, folder: &str) -> BTreeMap<String, Vec<u8>> {
    let read = |name: String| (name.clone(), std::fs::read(sandbox.path(folder).join(name)).unwrap());
    sandbox.names(folder).into_iter().map(read).collect()
}

#[test]
fn a_failed_push_loses_nothing_and_an_upload_makes_up_for_it() {
    let (sandbox, hub) = (cli::sandbox(), StandIn::start());
    let job = "train job.yaml --save_model_dir saved --push_to_hub --hub_model_id tuned --hub_private_repo";
    hub.state.lock().unwrap().fails_commits = true;
    hub.run(&sandbox, job).failed(203, "`flashover upload saved REPOSITORY` tries again");
    assert!(hub.files().is_empty() && hub.state.lock().unwrap().creation.as_ref().unwrap()["private"] == true);

    hub.state.lock().unwrap().fails_commits = false;
    hub.run(&sandbox, "upload saved someone/tuned").succeeded();
    assert!(hub.files() == files_of(&sandbox, "saved") && hub.files().contains_key("model.safetensors"));
}

#[test]
fn an_upload_replaces_the_old_model_and_spares_what_people_wrote() {
    let (sandbox, hub) = (cli::sandbox(), StandIn::start());
    hub.run(&sandbox, "upload dense tuned").succeeded();
    let written =
        [("README.md", "# Mine"), ("notes.txt", "Mine too")].map(|(name, text)| (name.to_owned(), Vec::from(text)));
    hub.state.lock().unwrap().files.extend(written.clone());

    let job = format!(
        "train job.yaml --output_dir tuned --save_strategy epoch --max_steps 2 --push_to_hub --hub_token {TOKEN}"
    );
    let ran = hub.run(&sandbox, &format!("{job} --save_model_dir null"));
    ran.succeeded();
    let files = hub.files();
    assert!(written.iter().all(|(name, text)| files[name] == *text));
    assert!(files["model.safetensors"] == std::fs::read(sandbox.path("tuned/checkpoint-2/model.safetensors")).unwrap());
    assert!(!files.keys().any(|name| name.contains("-of-") || name.contains("index") || name.contains("resume")));
    let saved =
        ["README.md", "flashover_checkpoint.json"].map(|name| sandbox.read(&format!("tuned/checkpoint-2/{name}")));
    assert!(!(saved.concat() + &ran.stderr).contains(TOKEN));
}

#[test]
fn what_cannot_be_uploaded_is_refused_before_training() {
    let (sandbox, hub) = (cli::sandbox(), StandIn::start());
    let job = "train job.yaml --save_model_dir saved --push_to_hub";
    hub.run(&sandbox, &format!("{job} --hub_token stale")).failed(1, "use a token that may write");
    hub.run(&sandbox, &format!("{job} --hub_model_id a/b/c")).failed(1, "not a repository's name");
    sandbox.run(job).failed(1, "HF_TOKEN");
    hub.run(&sandbox, "upload . tuned").failed(1, "has none of config.json");
    assert!(!sandbox.path("saved").exists());
}

#[test]
fn a_saved_model_has_a_card_with_its_base_data_settings_and_results() {
    let sandbox = Sandbox::with_fixture("llama");
    let job = "train job.json --save_model_dir tuned --validation_data_path rows.jsonl --eval_strategy epoch";
    sandbox.run(job).succeeded();
    let (card, loss) = (sandbox.read("tuned/README.md"), sandbox.logged("out", "eval_loss")[0]);
    for part in
        ["version of model,", "| rows.jsonl | training |", "| learning_rate | 0.003 |", &format!("| {loss:.4} |")]
    {
        assert!(card.contains(part), "`{part}` is not in {card}");
    }
    sandbox.write("tuned/README.md", card + "My notes.");
    sandbox.run(job).succeeded();
    assert!(sandbox.read("tuned/README.md").ends_with("My notes."));
}
