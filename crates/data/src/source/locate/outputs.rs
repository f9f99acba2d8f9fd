//! What runs write, which is never data to a folder or a glob.

use std::path::{Path, PathBuf};

use flashover_files::hub::is_tokenizer_file;

/// A folder with one of these is a run's output or a model.
const MARKS: [&str; 8] = [
    ".flashover-lock",
    "training_logs.jsonl",
    "trainer_state.json",
    "adapter_config.json",
    "flashover_job.json",
    "pytorch_model.bin",
    "model.safetensors",
    "model.safetensors.index.json",
];
/// What else a run leaves in its folder, under names that data could have.
const WRITTEN: [&str; 15] = [
    "runs",
    "mlruns",
    "wandb",
    "skipped_rows.jsonl",
    "log_history.jsonl",
    "job.json",
    "generation_config.json",
    "added_tokens_info.json",
    "mlflow_tracker.json",
    "wandb_tracker.json",
    "aim_tracker.json",
    "aimstack_tracker.json",
    "clearml_tracker.json",
    "quantize_config.json",
    "pytorch_model.bin.index.json",
];
/// Data to a later job, but not to the one that makes them from the files beside them.
const TOKENIZED: [&str; 2] = ["train_dataset", "validation_dataset"];

/// The real paths of those of the job's outputs that exist.
pub(super) struct Outputs(Vec<PathBuf>);

impl Outputs {
    pub fn new(paths: &[PathBuf]) -> Self {
        Self(paths.iter().filter_map(|path| path.canonicalize().ok()).collect())
    }

    /// Whether the file or folder at the real `path` is this job's output, or some other run's.
    pub fn include(&self, path: &Path) -> bool {
        self.is_own(path) || (path.is_dir() && MARKS.iter().any(|mark| path.join(mark).exists()))
    }

    /// Whether a run wrote `name` into the real `folder`, an output that holds the user's data too.
    pub fn wrote(&self, folder: &Path, name: &str) -> bool {
        let is_record = name.starts_with("flashover_") && name.ends_with(".json");
        let is_runs = is_record || name.starts_with("checkpoint-") || is_tokenizer_file(name);
        is_runs
            || MARKS.contains(&name)
            || WRITTEN.contains(&name)
            || (TOKENIZED.contains(&name) && self.is_own(folder))
    }

    fn is_own(&self, path: &Path) -> bool {
        self.0.iter().any(|output| output == path)
    }
}
