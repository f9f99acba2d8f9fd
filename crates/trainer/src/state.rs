//! What a run remembers, apart from its weights and the optimizer's moments.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_core::{Job, Metrics};
use flashover_files::write_atomically;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::routing::Snapshot;

pub(crate) const TRAINER_STATE_FILE: &str = "trainer_state.json";

/// Everything that a resumed run takes over. Data order, schedule and rounding seeds follow from the step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunState {
    pub(crate) trainer: TrainerState,
    /// The loss of each step up to the last. The earliest are missing if a checkpoint was parted from its journal.
    pub(crate) losses: Vec<f64>,
    pub(crate) first_loss: Option<f64>,
    /// Of all steps.
    #[serde(default)]
    pub(crate) loss_sum: f64,
    pub(crate) since_log: SinceLog,
    /// `[sparse layers, experts]`: the tokens that each expert took in the last step that counted them.
    pub(crate) expert_load: Vec<Vec<u64>>,
    /// The same at the first step, and at some later ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) routing: Vec<Snapshot>,
    /// A signal cut this step's evaluation short.
    pub(crate) owes_evaluation: bool,
    #[serde(default)]
    pub(crate) scores: Scores,
    /// Of the examples that a stream has given so far.
    pub(crate) stream_fingerprint: Option<String>,
    /// The state of the plugin that mixes the data, as of the last step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) mixer: Option<serde_json::Value>,
    /// Those of the plugins' callbacks that have one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) callbacks: BTreeMap<String, serde_json::Value>,
    /// What a callback has multiplied the schedule by, if one has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) learning_rate_factor: Option<f64>,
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

/// Sums over the steps since the loss was last logged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SinceLog {
    pub(crate) steps: usize,
    pub(crate) targets: usize,
    pub(crate) correct: usize,
    pub(crate) loss: f64,
    /// The routers' balance loss, and how many of the steps had one.
    pub(crate) aux_loss: (f64, usize),
    /// The same of each of an objective's figures.
    pub(crate) metrics: std::collections::BTreeMap<String, (f64, usize)>,
}

/// The evaluations that can be compared with each other: those of the present validation data.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Scores {
    /// That data's fingerprint, which checkpoints of format 1 lack.
    pub(crate) data: Option<String>,
    /// Evaluations before this step were of other data.
    since: usize,
    /// Whether the last was of the weights as a save rounds them.
    pub(crate) is_as_saved: bool,
    /// By step, as [`Job::ranking`] has them, so that the lowest is the best. A checkpoint has them in its log.
    #[serde(skip)]
    losses: BTreeMap<usize, f64>,
}

/// The weights with the lowest score, of those that can still be had.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Best {
    pub(crate) step: usize,
    pub(crate) loss: f64,
    /// `None` for the weights in memory, if no checkpoint has them.
    pub(crate) checkpoint: Option<PathBuf>,
}

impl RunState {
    /// A copy whose log and losses start at these places.
    pub(crate) fn tail(&self, first_entry: usize, first_loss: usize) -> Self {
        let trainer = TrainerState {
            best_model_checkpoint: self.trainer.best_model_checkpoint.clone(),
            log_history: self.trainer.log_history[first_entry..].to_vec(),
            ..self.trainer
        };
        Self {
            trainer,
            losses: self.losses[first_loss..].to_vec(),
            since_log: self.since_log.clone(),
            expert_load: self.expert_load.clone(),
            routing: self.routing.clone(),
            scores: Scores { data: self.scores.data.clone(), losses: BTreeMap::new(), ..self.scores },
            stream_fingerprint: self.stream_fingerprint.clone(),
            mixer: self.mixer.clone(),
            callbacks: self.callbacks.clone(),
            ..*self
        }
    }

    /// Finds the scores in a log that has just been read.
    pub(crate) fn recall_scores(&mut self, job: &Job, earlier_job: &Value) {
        let (trainer, since, (key, sign)) = (&self.trainer, self.scores.since, job.ranking());
        let is_same_metric = earlier_job["metric_for_best_model"].as_str() == job.metric_for_best_model.as_deref();
        let best = trainer.best_global_step.zip(trainer.best_metric).filter(|_| is_same_metric);
        let all = best.into_iter().chain(trainer.series(&key)).filter(|&(step, _)| step >= since);
        self.scores.losses.extend(all.map(|(step, value)| (step, sign * value)));
    }

    /// For when the validation data has changed.
    pub(crate) fn forget_scores(&mut self) {
        self.scores = Scores { since: self.trainer.global_step + 1, ..Scores::default() };
        self.trainer.set_best(None, 1.0);
    }

    /// The log's entry for the evaluation of this step on the present validation data.
    pub(crate) fn evaluation_at(&self, step: usize) -> Option<&Metrics> {
        self.scores.at(step)?;
        let is_it = |entry: &&Metrics| entry.get("step") == Some(&step.into()) && entry.contains_key("eval_loss");
        self.trainer.log_history.iter().rfind(is_it)
    }

    /// That entry's `eval_loss`.
    pub(crate) fn eval_loss_at(&self, step: usize) -> Option<f64> {
        self.evaluation_at(step)?.get("eval_loss")?.as_f64()
    }

    /// The known losses of the steps up to this one.
    pub(crate) fn losses_until(&self, step: usize) -> &[f64] {
        &self.losses[..self.losses.len().saturating_sub(self.trainer.global_step.saturating_sub(step))]
    }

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

    /// `sign` is that of [`Job::ranking`].
    pub(crate) fn set_best(&mut self, best: Option<Best>, sign: f64) {
        (self.best_global_step, self.best_metric) = best.as_ref().map(|best| (best.step, sign * best.loss)).unzip();
        self.best_model_checkpoint = best.and_then(|best| best.checkpoint);
    }
}

impl Scores {
    pub(crate) fn add(&mut self, step: usize, loss: f64, is_as_saved: bool) {
        self.losses.insert(step, loss);
        (self.since, self.is_as_saved) = (self.since.min(step), is_as_saved);
    }

    pub(crate) fn at(&self, step: usize) -> Option<f64> {
        self.losses.get(&step).copied()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.losses.is_empty()
    }

    /// Whether `early_stopping_patience` evaluations in a row have failed to improve on the best before them.
    pub(crate) fn have_stopped_improving(&self, job: &Job) -> bool {
        let Some(patience) = job.early_stopping_patience else { return false };
        let (mut best, mut failures) = (f64::INFINITY, 0);
        for &loss in self.losses.values() {
            failures = if best - loss > job.early_stopping_threshold { 0 } else { failures + 1 };
            best = best.min(loss);
        }
        failures >= patience
    }
}

/// Whether the job's model is that of its best evaluation, and not of its last step.
pub(crate) fn ends_with_best(job: &Job) -> bool {
    job.load_best_model_at_end || (job.early_stopping_patience.is_some() && job.save_final_model)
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
        let mut scores = Scores::default();
        for (step, (loss, stops)) in (1..).zip([(3.0, false), (3.5, false), (2.0, false), (1.95, false), (1.88, true)])
        {
            scores.add(step, loss, false);
            assert_eq!(scores.have_stopped_improving(&job), stops, "at {loss}");
        }
    }
}
