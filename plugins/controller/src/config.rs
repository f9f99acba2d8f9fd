//! A controller's file, in fms-hf-tuning's format.

use std::path::Path;

use anyhow::Result;
use flashover_core::{LogLevel, Request};
use flashover_files::{did_you_mean, from_value_closed, read_document, refuse};
use serde::{Deserialize, Serialize};

/// The operation that every file has without declaring it.
const HF_CONTROLS: &str = "hfcontrols";
const REQUESTS: [(&str, Request); 4] = [
    ("should_training_stop", Request::Stop),
    ("should_save", Request::Save),
    ("should_evaluate", Request::Evaluation),
    ("should_log", Request::Log),
];

#[derive(Deserialize, Serialize)]
pub(crate) struct Config {
    #[serde(default)]
    pub(crate) controller_metrics: Vec<Metric>,
    #[serde(default)]
    operations: Vec<Operation>,
    pub(crate) controllers: Vec<Control>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Metric {
    pub(crate) name: String,
    pub(crate) class: MetricClass,
    pub(crate) arguments: Option<MetricArguments>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) enum MetricClass {
    Loss,
    TrainingState,
    EvalMetrics,
    HistoryBasedMetric,
    PerProcessState,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct MetricArguments {
    /// Negative for no limit.
    pub(crate) window_size: Option<i64>,
    source_event: Option<EvaluationEvent>,
}

#[derive(Deserialize, Serialize)]
enum EvaluationEvent {
    #[serde(rename = "on_evaluate")]
    Evaluate,
}

#[derive(Deserialize, Serialize)]
struct Operation {
    name: String,
    class: OperationClass,
    arguments: Option<LogArguments>,
}

#[derive(Deserialize, Serialize)]
enum OperationClass {
    #[serde(rename = "HFControls")]
    HfControls,
    LogControl,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct LogArguments {
    pub(crate) log_format: String,
    pub(crate) log_level: LogLevel,
}

/// One rule, with when it is asked and what follows if it holds.
#[derive(Deserialize, Serialize)]
pub(crate) struct Control {
    pub(crate) name: String,
    pub(crate) triggers: Vec<Event>,
    pub(crate) rule: String,
    pub(crate) patience: Option<Patience>,
    pub(crate) config: Option<Announcement>,
    pub(crate) operations: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Announcement {
    pub(crate) trigger_log_level: Option<LogLevel>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Patience {
    /// How many times the rule may hold before it counts.
    pub(crate) patience_threshold: usize,
    pub(crate) mode: PatienceMode,
}

impl Default for Patience {
    fn default() -> Self {
        Self { patience_threshold: 1, mode: PatienceMode::ResetOnFailure }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PatienceMode {
    ResetOnFailure,
    NoResetOnFailure,
}

/// transformers' events, by its names.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::enum_variant_names, reason = "they are spelt as in the file")]
pub(crate) enum Event {
    OnInitEnd,
    OnTrainBegin,
    OnEpochBegin,
    OnStepBegin,
    OnStepEnd,
    OnEpochEnd,
    OnLog,
    OnEvaluate,
    OnSave,
    OnTrainEnd,
}

pub(crate) enum Action {
    Request(Request),
    Log(LogArguments),
}

impl Config {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        from_value_closed(&read_document(path)?, &path.display().to_string())
    }

    /// What `written`, such as `hfcontrols.should_save`, stands for.
    pub(crate) fn action(&self, written: &str) -> Result<Action> {
        let requests =
            |operation: &str| REQUESTS.map(|(name, it)| (format!("{operation}.{name}"), Action::Request(it)));
        let mut actions = Vec::new();
        for Operation { name, class, arguments } in &self.operations {
            match (class, arguments) {
                (OperationClass::HfControls, _) => actions.extend(requests(name)),
                (OperationClass::LogControl, Some(it)) => {
                    actions.push((format!("{name}.should_log"), Action::Log(it.clone())))
                }
                (OperationClass::LogControl, None) => {
                    refuse!("the operation {name} needs a log_format and a log_level")
                }
            }
        }
        actions.extend(requests(HF_CONTROLS));
        let Some(found) = actions.iter().position(|(name, _)| name == written) else {
            let names: Vec<_> = actions.iter().map(|(name, _)| name.as_str()).collect();
            refuse!(
                "the operation `{written}` is none of {}{}",
                names.join(", "),
                did_you_mean(written, names.clone())
            );
        };
        Ok(actions.swap_remove(found).1)
    }
}
