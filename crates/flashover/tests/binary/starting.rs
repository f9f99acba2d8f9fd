//! What a newcomer runs first. `.ci/plugins` builds the crate that `new-plugin` writes.

use flashover_samples::JOBS;

use crate::cli::sandbox;
use crate::sandbox::Sandbox;

#[test]
fn init_writes_a_job_that_trains_and_replaces_nothing() {
    for (sample, saved) in JOBS.iter().zip(["out/granite", "out/smollm2"]) {
        let sandbox = sandbox();
        let own = sandbox.read("job.yaml");
        sandbox.run("init").failed(1, "job.yaml exists already");
        assert!(sandbox.read("job.yaml") == own && !sandbox.path("pirate.jsonl").exists());
        std::fs::remove_file(sandbox.path("job.yaml")).unwrap();
        sandbox.run(&format!("init {}", sample.name)).succeeded();
        sandbox.run("train job.yaml --model_name_or_path moe --trainable_layers 2").succeeded();
        assert!(sandbox.path(saved).join("model/model.safetensors").exists());
    }
    let sandbox = sandbox();
    std::fs::remove_file(sandbox.path("job.yaml")).unwrap();
    sandbox.run("init smollm2-dpo").succeeded();
    sandbox.run("train job.yaml --model_name_or_path moe --max_steps 2").succeeded();
    Sandbox::new().run("init granite-quickstart").failed(1, "granite-quick-start");
}

#[test]
fn new_plugin_names_its_crate_and_refuses_names_that_would_not_build() {
    let sandbox = Sandbox::new();
    for (name, cause) in [("Fast", "lower-case"), ("a/b", "lower-case"), ("match", "taken"), ("scattermoe", "taken")] {
        sandbox.run(&format!("new-plugin {name}")).failed(1, cause);
    }
    sandbox.run("new-plugin fast-gate --source .").failed(1, "not the root of a clone");
    assert!(sandbox.names("").is_empty());
    sandbox.run("new-plugin fast-gate").succeeded();
    assert!(sandbox.read("fast-gate/src/main.rs").contains("use fast_gate as _;"));
    assert!(sandbox.read("fast-gate/Cargo.toml").contains("flashover-core = { path = "));
    let profile = |manifest: &str| manifest.split_once("[profile.release]").unwrap().1.to_owned();
    assert_eq!(profile(&sandbox.read("fast-gate/Cargo.toml")), profile(include_str!("../../../../Cargo.toml")));
    sandbox.run("new-plugin fast-gate").failed(1, "exists already");
}

#[test]
fn a_plugin_that_is_not_linked_is_refused_with_the_cure() {
    let sandbox = sandbox();
    sandbox.write("framework.yaml", include_str!("../../template/framework.yaml"));
    sandbox.run("train job.yaml --acceleration_framework_config_file framework.yaml").failed(1, "use its_crate as _;");
}

#[test]
fn a_checkpoint_records_the_commit_of_the_version_line_with_the_job_and_plugins() {
    let sandbox = sandbox();
    sandbox.run("train job.yaml --save_strategy steps --save_steps 1").succeeded();
    let record = sandbox.read_json("out/checkpoint-1/flashover_checkpoint.json");
    let commit = record["flashover_commit"].as_str().unwrap();
    assert!(commit == "unknown" || (commit.len() >= 40 && commit.chars().all(|digit| digit.is_ascii_hexdigit())));
    assert!(sandbox.run("--version").succeeded().ends_with(&format!("(commit {commit})\n")));
    assert!(record["job"]["learning_rate"] == 5e-5 && record["plugins"].to_string().contains("scattermoe"));
}

#[test]
fn completions_know_the_commands_and_the_keys() {
    for shell in ["bash", "zsh", "fish"] {
        let ran = Sandbox::new().run(&format!("completions {shell}"));
        assert!(ran.succeeded().contains("new-plugin") && ran.stdout.contains("trainable_layers"), "{shell}");
    }
}
