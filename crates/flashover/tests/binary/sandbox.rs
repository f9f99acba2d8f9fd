//! Runs the binary in a temporary folder, with none of the caller's settings.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const SETTINGS: [&str; 12] = [
    "HF_TOKEN",
    "HF_TOKEN_PATH",
    "HF_ENDPOINT",
    "SFT_TRAINER_CONFIG_JSON_ENV_VAR",
    "SFT_TRAINER_CONFIG_JSON_PATH",
    "ACCELERATION_FRAMEWORK_CONFIG_FILE",
    "TERMINATION_LOG_FILE",
    "LOG_LEVEL",
    "MLFLOW_TRACKING_URI",
    "SLURM_STEP_NUM_TASKS",
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
];

/// A path under `tests/fixtures`.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

pub fn fixture_json(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

/// The working folder of some runs.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).expect(name)
    }

    #[track_caller]
    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).expect(name)
    }

    /// A folder with a fixture's `model`, the fixtures' `rows.jsonl`, and their `job.json`, which logs every step.
    pub fn with_fixture(name: &str) -> Self {
        let sandbox = Self::new();
        sandbox.copy_fixture(&format!("{name}/model"), "model");
        sandbox.write("rows.jsonl", std::fs::read(fixture("rows.jsonl")).unwrap());
        let (mut job, expected) = (fixture_json("job.json"), fixture_json(&format!("{name}/expected.json")));
        for key in ["per_device_train_batch_size", "gradient_accumulation_steps"] {
            job[key] = expected[key].clone();
        }
        let keys = json!({"model_name_or_path": "model", "training_data_path": "rows.jsonl", "output_dir": "out",
                          "logging_strategy": "steps", "logging_steps": 1, "save_strategy": "no"});
        job.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        sandbox.write("job.json", job.to_string());
        sandbox
    }

    pub fn write_first_rows(&self, name: &str, count: usize) {
        self.write(name, self.read("rows.jsonl").split_inclusive('\n').take(count).collect::<String>());
    }

    /// The values of `key` in the `log_history` that a run left in `folder`.
    #[track_caller]
    pub fn logged(&self, folder: &str, key: &str) -> Vec<f64> {
        let state = self.read_json(&format!("{folder}/trainer_state.json"));
        state["log_history"].as_array().unwrap().iter().filter_map(|entry| entry[key].as_f64()).collect()
    }

    /// The names in a folder, in order.
    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = self.path(folder).read_dir().unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Copies the files of a fixture's folder into the folder `name`.
    pub fn copy_fixture(&self, folder: &str, name: &str) {
        for file in std::fs::read_dir(fixture(folder)).unwrap().map(Result::unwrap).filter(|it| it.path().is_file()) {
            self.write(&format!("{name}/{}", file.file_name().display()), std::fs::read(file.path()).unwrap());
        }
    }

    /// `flashover` with `arguments`, which are split at spaces. It sees no GPU and no network.
    pub fn command(&self, arguments: &str) -> Command {
        let built = std::env::var_os("CARGO_BIN_EXE_flashover").unwrap_or(env!("CARGO_BIN_EXE_flashover").into());
        let mut command = Command::new(built);
        command.args(arguments.split_whitespace()).current_dir(&self.0);
        command.env("CUDA_VISIBLE_DEVICES", "").env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.path("hub"));
        command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        for name in SETTINGS {
            command.env_remove(name);
        }
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.command(arguments))
    }
}

/// What a finished process left.
#[derive(Debug)]
#[must_use]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let Output { status, stdout, stderr } = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: status.code(), stdout: text(stdout), stderr: text(stderr) }
    }

    /// Asserts success, and returns standard output.
    #[track_caller]
    pub fn succeeded(&self) -> &str {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        &self.stdout
    }

    /// Asserts success, and parses standard output.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(self.succeeded()).unwrap()
    }

    /// Asserts success, and parses the word that follows `phrase` in standard output.
    #[track_caller]
    pub fn number_after(&self, phrase: &str) -> f64 {
        self.succeeded().split_once(phrase).unwrap().1.split(' ').next().unwrap().parse().unwrap()
    }

    /// Asserts the exit status, and that the closing error gives `cause`.
    #[track_caller]
    pub fn failed(&self, status: i32, cause: &str) {
        let error = self.stderr.split_once("error: ").map_or("", |(_, error)| error);
        let as_expected = self.status == Some(status) && error.contains(cause) && !self.stderr.contains("panicked");
        assert!(as_expected, "expected status {status} and `{cause}`, got {:?}:\n{}", self.status, self.stderr);
    }
}
