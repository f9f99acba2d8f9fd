//! The values that rules read.

use std::collections::{BTreeMap, VecDeque};

use flashover_core::{Metrics, Progress};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Metric, MetricClass};

/// What a run has logged, as far as any metric needs it.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct History {
    losses: VecDeque<Metrics>,
    evaluations: VecDeque<Metrics>,
}

/// Where a run stands at an event.
pub(crate) struct Moment<'a> {
    pub(crate) progress: &'a Progress,
    pub(crate) rank: usize,
    /// Whether the event is the saving of the final model.
    pub(crate) is_final: bool,
}

impl Metric {
    /// How many of the latest entries it shows.
    pub(crate) fn window(&self) -> usize {
        usize::try_from(self.window_size()).unwrap_or(usize::MAX)
    }

    fn window_size(&self) -> i64 {
        self.arguments.as_ref().and_then(|arguments| arguments.window_size).unwrap_or(1)
    }

    /// Null until the run has logged what it shows.
    pub(crate) fn value(&self, history: &History, &Moment { progress, rank, is_final }: &Moment) -> Value {
        match self.class {
            MetricClass::Loss => json!(history.losses.back()),
            MetricClass::EvalMetrics => json!(history.evaluations.back()),
            MetricClass::PerProcessState => json!({"rank": rank}),
            MetricClass::TrainingState => json!({
                "epoch": progress.epoch,
                "global_step": progress.step,
                "max_steps": progress.total_steps,
                "num_input_tokens_seen": progress.tokens,
                "is_world_process_zero": rank == 0,
                "is_final": is_final,
            }),
            MetricClass::HistoryBasedMetric if history.losses.is_empty() && history.evaluations.is_empty() => {
                Value::Null
            }
            MetricClass::HistoryBasedMetric => {
                let mut losses = columns(&history.losses, self.window());
                losses.retain(|name, _| ["loss", "steps", "epoch"].contains(name));
                for name in ["loss", "steps", "epoch"] {
                    losses.entry(name).or_default();
                }
                let evaluations = columns(&history.evaluations, self.window());
                json!({"training_loss": losses, "metrics": evaluations, "window_size": self.window_size()})
            }
        }
    }
}

/// Each key's values in the last `count` entries.
fn columns(entries: &VecDeque<Metrics>, count: usize) -> BTreeMap<&str, Vec<&Value>> {
    let mut columns = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in entries.iter().skip(entries.len().saturating_sub(count)).flatten() {
        columns.entry(if name == "step" { "steps" } else { name }).or_default().push(value);
    }
    columns
}

impl History {
    /// Takes an entry of the log, and keeps the last `kept` of its kind.
    pub(crate) fn add(&mut self, entry: &Metrics, kept: usize) {
        let entries = if entry.contains_key("loss") { &mut self.losses } else { &mut self.evaluations };
        entries.push_back(entry.clone());
        entries.drain(..entries.len().saturating_sub(kept.max(1)));
    }

    /// One of `length` entries of each kind, on which a rule can be tried before any run. Of the keys that depend on the
    /// data, it has those that `rule` quotes.
    pub(crate) fn sample(rule: &str, length: usize) -> Self {
        const OF_LOSSES: &str = "loss grad_norm learning_rate num_tokens mean_token_accuracy tokens_per_second \
                                 peak_memory_gib aux_loss expert_imbalance epoch step";
        const OF_EVALUATIONS: &str =
            "eval_loss eval_samples_per_second eval_mean_token_accuracy eval_runtime epoch step";
        let quoted = || rule.split(['"', '\'']);
        let entries = |keys: Vec<&str>| {
            (1..=length)
                .map(|number| keys.iter().map(|&key| (key.to_owned(), json!(number as f64))).collect())
                .collect()
        };
        let of_mixing = quoted().filter(|key| key.starts_with("odm_"));
        let of_data_sets = quoted().filter(|key| key.starts_with("eval_") && key.ends_with("_loss"));
        Self {
            losses: entries(OF_LOSSES.split_whitespace().chain(of_mixing).collect()),
            evaluations: entries(OF_EVALUATIONS.split_whitespace().chain(of_data_sets).collect()),
        }
    }
}
