//! What a run remembers, apart from its weights and the optimizer's moments.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_core::{Job, Metrics};
use flashover_files::write_atomically;
use serde::{Deserialize, Serialize};

pub(crate) const TRAINER_STATE_FILE: &str = "trainer_state.json";

/// Everything that a resumed run takes over. Data order, schedule and rounding seeds follow from the step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunState {
    pub(crate) trainer: TrainerState,
    /// The loss of every step so far.
    pub(crate) losses: Vec<f64>,
    pub(crate) since_log: SinceLog,
    /// `[sparse layers, experts]`: the tokens that each expert took in the last step that counted them.
    pub(crate) expert_load: Vec<Vec<u64>>,
    /// A signal cut this step's evaluation short.
    pub(crate) owes_evaluation: bool,
    /// The state of the plugin that mixes the data, as of the last save.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) mixer: Option<serde_json::Value>,
}

/// `trainer_state.json`. It has only keys of transformers' `TrainerState`, which can therefore read it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TrainerState {
    pub(crate) global_step: usize,
    pub(crate) max_steps: usize,
    pub(crate) epoch: f64,
    pub(crate) num_input_tokens_seen: usize,
    pub(crate) best_metric: Option<f64>,
    pub(crate) best_global_step: Option<usize>,
    pub(crate) best_model_checkpoint: Option<PathBuf>,
    pub(crate) log_history: Vec<Metrics>,
}

/// Counts over the steps since the loss was last logged.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SinceLog {
    pub(crate) steps: usize,
    pub(crate) targets: usize,
    pub(crate) correct: usize,
}

impl RunState {
    /// How many times its even share the busiest expert took, as the mean over layers; `None` without counts.
    pub(crate) fn expert_imbalance(&self) -> Option<f64> {
        let of_layer = |load: &Vec<u64>| {
            let (busiest, all) = (load.iter().max().unwrap_or(&0), load.iter().sum::<u64>());
            *busiest as f64 * load.len() as f64 / all.max(1) as f64
        };
        let layers: Vec<_> = self.expert_load.iter().map(of_layer).collect();
        (!layers.is_empty()).then(|| mean(&layers))
    }
}

impl TrainerState {
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        write_atomically(&folder.join(TRAINER_STATE_FILE), serde_json::to_string_pretty(self)? + "\n")
    }

    /// The step and value of each entry that has `key`.
    pub(crate) fn series(&self, key: &str) -> impl DoubleEndedIterator<Item = (usize, f64)> {
        self.log_history
            .iter()
            .filter_map(move |entry| Some((entry.get("step")?.as_u64()? as usize, entry.get(key)?.as_f64()?)))
    }

    /// Records the checkpoint of this step as the best, if this step was evaluated and beat the best so far.
    pub(crate) fn consider_as_best(&mut self, checkpoint: PathBuf) {
        let latest = self.series("eval_loss").next_back().filter(|&(step, _)| step == self.global_step);
        if let Some((step, loss)) = latest.filter(|&(_, loss)| self.best_metric.is_none_or(|best| loss < best)) {
            (self.best_metric, self.best_global_step) = (Some(loss), Some(step));
            self.best_model_checkpoint = Some(checkpoint);
        }
    }

    /// Whether `early_stopping_patience` evaluations in a row have failed to improve on the best before them.
    pub(crate) fn has_stopped_improving(&self, job: &Job) -> bool {
        let Some(patience) = job.early_stopping_patience else { return false };
        let (mut best, mut failures) = (f64::INFINITY, 0);
        for (_, loss) in self.series("eval_loss") {
            failures = if best - loss > job.early_stopping_threshold { 0 } else { failures + 1 };
            best = best.min(loss);
        }
        failures >= patience
    }
}

/// The mean of some losses, or zero of none.
pub(crate) fn mean(losses: &[f64]) -> f64 {
    losses.iter().sum::<f64>() / losses.len().max(1) as f64
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::job;

    #[test]
    fn patience_runs_out_only_on_failures_in_a_row() {
        let job = job(json!({
            "early_stopping_patience": 2, "early_stopping_threshold": 0.1,
            "eval_strategy": "epoch", "validation_data_path": "rows",
        }));
        let mut state = TrainerState::default();
        for (loss, stops) in [(3.0, false), (3.5, false), (2.0, false), (1.95, false), (1.88, true)] {
            state.log_history.push(serde_json::from_value(json!({"step": 1, "eval_loss": loss})).unwrap());
            assert_eq!(state.has_stopped_improving(&job), stops, "at {loss}");
        }
    }
}
