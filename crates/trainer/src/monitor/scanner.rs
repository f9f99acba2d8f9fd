//! The `hf_resource_scanner` tracker: one JSON file with a run's time and memory.

use std::path::Path;

use flashover_files::write_atomically;
use serde_json::json;

use crate::state::TrainerState;

/// A failure costs the report, and never the run.
pub(super) fn write(state: &TrainerState, path: &Path) {
    let latest = |key| state.series(key).next_back().map(|(_, value)| value);
    let report = json!({
        "time_data": {
            "train_runtime": latest("train_runtime"),
            "train_steps_per_second": latest("train_steps_per_second"),
            "tokens_per_second": latest("tokens_per_second"),
        },
        "mem_data": {"peak_memory_gib": latest("peak_memory_gib")},
    });
    if let Err(error) = write_atomically(path, format!("{report:#}\n")) {
        tracing::warn!("the resource scanner has no report, and trainer_state.json has its figures: {error:#}");
    }
}
