//! Model cards, and uploads to a stand-in for the Hub.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tiny_http::{Response, Server};

use crate::cli;
use crate::sandbox::{Ran, Sandbox};

const TOKEN: &str = "hf_token_of_the_test";

type Files = BTreeMap<String, Vec<u8>>;

/// One repository, `someone/tuned`.
#[derive(Default)]
struct State {
    /// `None` until it is created.
    is_private: Option<bool>,
    branches: BTreeMap<String, Files>,
    commit_titles: Vec<Value>,
    fails_commits: bool,
    hides_history: bool,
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

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn files(&self) -> Files {
        self.state().branches["main"].clone()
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
        let path = url.replace("someone/tuned", "ID");
        let answer = match path[1..].split('/').collect::<Vec<_>>()[..] {
            ["api", "whoami-v2"] => json!({"name": "someone"}),
            ["api", "repos", "create"] => {
                self.is_private = parsed(body)["private"].as_bool();
                self.branches.entry("main".into()).or_default();
                json!({"url": "someone/tuned"})
            }
            _ if self.is_private.is_none() => return (404, String::new()),
            ["api", "models", "ID"] => self.info("main"),
            ["api", "models", "ID", "branch", name] => {
                self.branches.insert(name.into(), self.branches["main"].clone());
                json!({})
            }
            ["api", "models", "ID", "refs"] => {
                json!({"branches": [], "tags": [{"name": "v1", "ref": "refs/tags/v1", "targetCommit": "1"}]})
            }
            ["api", "models", "ID", _, branch] if !self.branches.contains_key(branch) => return (404, String::new()),
            ["api", "models", "ID", "revision", branch] => self.info(branch),
            ["api", "models", "ID", "commits", _] if self.hides_history => return (403, String::new()),
            ["api", "models", "ID", "commits", _] => {
                let commit = |title| json!({"id": "1", "authors": [], "title": title, "message": ""});
                self.commit_titles.iter().map(commit).collect()
            }
            ["ID", "resolve", branch, "README.md"] => {
                return (200, String::from_utf8(self.branches[branch]["README.md"].clone()).unwrap());
            }
            ["api", "models", "ID", "preupload", _] => {
                let mode = |file: &Value| json!({"path": file["path"], "uploadMode": "regular"});
                json!({"files": Value::from_iter(parsed(body)["files"].as_array().unwrap().iter().map(mode))})
            }
            ["api", "models", "ID", "commit", _] if self.fails_commits => return (503, String::new()),
            ["api", "models", "ID", "commit", branch] => {
                let (mut lines, files) = (body.lines().map(parsed), self.branches.get_mut(branch).unwrap());
                self.commit_titles.push(lines.next().unwrap()["value"]["summary"].clone());
                for line in lines {
                    let path = line["value"]["path"].as_str().unwrap().to_owned();
                    match line["value"]["content"].as_str() {
                        Some(content) => files.insert(path, BASE64_STANDARD.decode(content).unwrap()),
                        None => files.remove(&path),
                    };
                }
                json!({"commitOid": "1"})
            }
            _ => return (404, String::new()),
        };
        (200, answer.to_string())
    }

    fn info(&self, branch: &str) -> Value {
        let siblings: Value = self.branches[branch].keys().map(|name| json!({"rfilename": name})).collect();
        json!({"id": "someone/tuned", "private": self.is_private, "siblings": siblings})
    }
}

fn bytes(sandbox: &Sandbox, name: &str) -> Vec<u8> {
    std::fs::read(sandbox.path(name)).unwrap()
}

#[test]
fn a_failed_push_loses_nothing_and_an_upload_makes_up_for_it() {
    let (sandbox, hub) = (cli::sandbox(), StandIn::start());
    hub.state().fails_commits = true;
    hub.run(&sandbox, "train job.yaml --save_model_dir saved --push_to_hub --hub_model_id tuned")
        .failed(203, "`flashover upload saved REPOSITORY` tries again");
    assert!(hub.files().is_empty() && hub.state().is_private == Some(true));

    hub.state().fails_commits = false;
    hub.run(&sandbox, "upload saved someone/tuned --private").succeeded();
    let files = hub.files();
    assert!(files.iter().all(|(name, sent)| *sent == bytes(&sandbox, &format!("saved/{name}"))));
    assert!(
        ["model.safetensors", "config.json", "tokenizer.json", "README.md"].iter().all(|it| files.contains_key(*it))
    );
}

#[test]
fn a_multimodal_model_is_uploaded_with_its_processors_files() {
    let (sandbox, hub) = (Sandbox::with_fixture("qwen3_5"), StandIn::start());
    sandbox.write("model/preprocessor_config.json", r#"{"patch_size": 2}"#);
    hub.run(&sandbox, "train job.json --push_to_hub --hub_model_id tuned").succeeded();
    let sent: Value = serde_json::from_slice(&hub.files()["preprocessor_config.json"]).unwrap();
    assert_eq!(sent, json!({"patch_size": 2}));
}

#[test]
fn an_upload_replaces_the_old_model_and_spares_what_people_wrote() {
    let (sandbox, hub) = (cli::sandbox(), StandIn::start());
    hub.run(&sandbox, "upload dense tuned").succeeded();
    let written =
        [("README.md", "# Mine"), ("notes.txt", "Mine too")].map(|(name, text)| (name.to_owned(), Vec::from(text)));
    hub.state().branches.get_mut("main").unwrap().extend(written.clone());

    let ran = hub.run(&sandbox, &format!("train job.yaml --output_dir tuned --push_to_hub --hub_token {TOKEN}"));
    ran.succeeded();
    let files = hub.files();
    assert!(written.iter().all(|(name, text)| files[name] == *text));
    assert!(files["model.safetensors"] == bytes(&sandbox, "tuned/checkpoint-1/model.safetensors"));
    assert!(!files.keys().any(|name| name.contains("-of-") || name.contains("index") || name.contains("resume")));
    let saved =
        ["README.md", "flashover_checkpoint.json"].map(|name| sandbox.read(&format!("tuned/checkpoint-1/{name}")));
    assert!(!(saved.concat() + &ran.stderr).contains(TOKEN));
}

#[test]
fn weights_are_not_replaced_if_their_history_cannot_be_read() {
    let (sandbox, hub) = (cli::sandbox(), StandIn::start());
    hub.run(&sandbox, "upload dense tuned").succeeded();
    let before = hub.files();
    hub.state().hides_history = true;
    hub.run(&sandbox, "upload moe tuned").failed(203, "cannot read the history");
    assert!(hub.files() == before);
}

#[test]
fn an_edited_card_of_earlier_weights_is_not_sent_with_later_ones() {
    let (sandbox, hub) = (cli::sandbox(), StandIn::start());
    sandbox.run("train job.yaml --save_model_dir saved --max_steps 1").succeeded();
    sandbox.write("saved/README.md", sandbox.read("saved/README.md") + "My notes.");
    hub.run(&sandbox, "train job.yaml --save_model_dir saved --max_steps 2 --push_to_hub --hub_model_id tuned")
        .succeeded();
    assert!(String::from_utf8_lossy(&hub.files()["README.md"]).contains("| Steps | 2 of 2 |"));
    assert!(sandbox.read("saved/README.md").ends_with("My notes."));
}

#[test]
fn nothing_becomes_public_unasked() {
    let (sandbox, hub) = (cli::sandbox(), StandIn::start());
    hub.run(&sandbox, "upload dense tuned --public").succeeded();
    assert_eq!(hub.state().is_private, Some(false));
    let (before, job) = (hub.files(), "train job.yaml --push_to_hub --hub_model_id tuned");
    for arguments in ["upload moe tuned", "upload moe tuned --private", job] {
        hub.run(&sandbox, arguments).failed(1, "exists and is public");
    }
    assert!(hub.files() == before && !sandbox.path("out/checkpoint-1").exists());
    hub.run(&sandbox, &format!("{job} --hub_private_repo false")).succeeded();
    assert!(hub.files() != before);
}

#[test]
fn hub_revision_commits_to_that_branch_alone() {
    let (sandbox, hub) = (cli::sandbox(), StandIn::start());
    hub.run(&sandbox, "upload dense tuned").succeeded();
    let (main, job) = (hub.files(), "train job.yaml --push_to_hub --hub_model_id tuned --hub_revision");
    hub.run(&sandbox, &format!("{job} v1")).failed(1, "is a tag");
    hub.run(&sandbox, &format!("{job} {}", "ab".repeat(20))).failed(1, "not a branch's name");
    hub.run(&sandbox, &format!("{job} try")).succeeded();
    let branch = hub.state().branches["try"].clone();
    assert!(hub.files() == main && !branch.contains_key("model.safetensors.index.json"));
    assert!(branch["model.safetensors"] == bytes(&sandbox, "out/checkpoint-1/model.safetensors"));
    hub.run(&sandbox, "upload dense tuned --hub_revision try").succeeded();
    assert!(hub.state().branches["try"].contains_key("model.safetensors.index.json"));
}

#[test]
fn a_push_that_would_delete_another_models_weights_is_refused_before_training() {
    let (sandbox, hub) = (cli::sandbox(), StandIn::start());
    hub.run(&sandbox, "upload dense tuned").succeeded();
    let (before, job) = (hub.files(), "train job.yaml --push_to_hub --hub_model_id tuned");
    hub.run(&sandbox, &format!("{job} --peft_method lora")).failed(1, "holds a whole model");
    hub.state().commit_titles = vec!["Add the weights".into()];
    hub.run(&sandbox, job).failed(1, "weights that Flashover did not upload");
    assert!(!sandbox.path("out/checkpoint-1").exists());

    sandbox.write("adapter/adapter_config.json", r#"{"base_model_name_or_path": "Someone/Tuned"}"#);
    sandbox.write("adapter/adapter_model.safetensors", "factors");
    hub.run(&sandbox, "upload adapter tuned --hub_revision lora").failed(1, "is the adapter's base");
    assert!(hub.files() == before && hub.state().branches.len() == 1);
}

#[test]
fn an_upload_holds_no_path_filter_value_or_stray_file() {
    for method in ["none", "lora"] {
        let (sandbox, hub) = (cli::sandbox(), StandIn::start());
        let base = sandbox.path("confidential/base");
        std::fs::create_dir(sandbox.path("confidential")).unwrap();
        std::fs::rename(sandbox.path("moe"), &base).unwrap();
        for (file, key) in [("config.json", "_name_or_path"), ("tokenizer_config.json", "special_tokens_map_file")] {
            let mut json = sandbox.read_json(&format!("confidential/base/{file}"));
            json[key] = json!(base);
            sandbox.write(&format!("confidential/base/{file}"), json.to_string());
        }
        let row = |author: &str| json!({"output": "one\n### Response: two", "author": author});
        sandbox.write("confidential/rows.jsonl", format!("{}\n{}\n", row("a@confidential.example"), row("b")));
        let set = json!({"name": "sums", "data_paths": [sandbox.path("confidential/rows.jsonl")],
                         "where_not": {"author": "a@confidential.example"}});
        sandbox.write("data.json", json!({"datasets": [set]}).to_string());
        let data = "--training_data_path null --data_config_path data.json";
        let job = format!("train job.yaml --model_name_or_path {} {data} --peft_method {method}", base.display());
        sandbox.run(&format!("{job} --save_model_dir out")).succeeded();
        for stray in ["pytorch_model.bin", "model-00001-of-00002.safetensors", "skipped_rows.jsonl", "notes.txt"] {
            sandbox.write(&format!("out/{stray}"), "confidential");
        }

        hub.run(&sandbox, "upload out tuned").succeeded();
        for (name, contents) in hub.files() {
            assert!(!String::from_utf8_lossy(&contents).contains("confidential"), "{method}: {name}");
            assert!(!["job", "log", "checkpoint", "trainer_state"].iter().any(|word| name.contains(word)), "{name}");
        }
        assert_eq!(hub.files().keys().filter(|name| name.ends_with(".safetensors")).count(), 1);
    }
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
