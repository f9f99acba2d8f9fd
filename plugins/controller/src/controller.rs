//! Asks a file's rules at each event of a run, and does what those that hold ask for.

use std::path::Path;

use anyhow::{Context, Result};
use flashover_core::{Callback, EVERY_RANK, Interval, Job, LogLevel, Metrics, Progress, Request};
use flashover_files::{did_you_mean, refuse};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Action, Config, Control, Event, Metric, Patience, PatienceMode};
use crate::expressions::{Evaluator, formatted};
use crate::metrics::{History, Moment};

/// A rule is tried on a history of at most this length before the run.
const LONGEST_SAMPLE: usize = 4096;

pub(crate) struct Controller {
    config: Config,
    /// Those of each control.
    actions: Vec<Vec<Action>>,
    /// For each control, whether its rule has been asked in this process, and then whether it has ever had an answer.
    was_answered: Vec<Option<bool>>,
    evaluator: Evaluator,
    /// The job, which a log format knows as `args`.
    arguments: Value,
    rank: usize,
    state: State,
}

#[derive(Deserialize, Serialize)]
struct State {
    /// The file's contents. Under other rules, a resumed run's patience starts anew.
    rules: Value,
    history: History,
    /// For each control, how often its rule has held without effect.
    tolerated: Vec<usize>,
    has_stopped: bool,
}

/// What happens at an event, and the folder that it has saved.
#[derive(Clone, Copy)]
struct Occasion<'a> {
    event: Event,
    path: Option<&'a Path>,
    is_final: bool,
}

impl From<Event> for Occasion<'_> {
    fn from(event: Event) -> Self {
        Self { event, path: None, is_final: false }
    }
}

impl Controller {
    /// Refuses a rule or a format that could never be evaluated.
    pub(crate) fn new(config: Config, job: &Job, rank: usize) -> Result<Self> {
        let (rules, tolerated) = (json!(config), vec![0; config.controllers.len()]);
        let state = State { rules, history: History::default(), tolerated, has_stopped: false };
        let (evaluator, arguments) = (Evaluator::new(), json!(job));
        let was_answered = vec![None; config.controllers.len()];
        let mut controller = Self { config, actions: Vec::new(), was_answered, evaluator, arguments, rank, state };
        let compile = |control: &Control| {
            controller.compile(control).with_context(|| format!("the controller `{}`", control.name))
        };
        controller.actions = controller.config.controllers.iter().map(compile).collect::<Result<_>>()?;
        Ok(controller)
    }

    fn compile(&self, control: &Control) -> Result<Vec<Action>> {
        let of_rule = || format!("its rule `{}`", control.rule);
        let names = self.evaluator.names_in(&control.rule).with_context(of_rule)?;
        let known = || self.config.controller_metrics.iter().map(|metric| metric.name.as_str());
        if let Some(unknown) = names.iter().find(|name| known().all(|known| known != *name)) {
            refuse!(
                "{} names `{unknown}`, which is not in controller_metrics{}",
                of_rule(),
                did_you_mean(unknown, known())
            );
        }
        let mut progress = Progress::default();
        (progress.step, progress.total_steps, progress.epoch, progress.tokens) = (1, 2, 0.5, 1);
        let sample = History::sample(&control.rule, self.longest_window().min(LONGEST_SAMPLE));
        let metrics = self.metrics(&sample, &progress, false);
        self.evaluator.check_operands(&control.rule, &metrics).with_context(of_rule)?;
        self.evaluator.holds(&control.rule, &metrics).with_context(of_rule)?;

        let actions = control.operations.iter().map(|name| self.config.action(name)).collect::<Result<Vec<_>>>()?;
        for (action, &event) in actions.iter().flat_map(|action| control.triggers.iter().map(move |it| (action, it))) {
            if let Action::Log(log) = action {
                let occasion = Occasion { path: (event == Event::OnSave).then_some("folder".as_ref()), ..event.into() };
                let keywords = self.keywords(&metrics, control, occasion);
                formatted(&log.log_format, &keywords).with_context(|| format!("the format `{}`", log.log_format))?;
            }
        }
        Ok(actions)
    }

    /// Warns of the controls that `job` gives nothing to act on.
    pub(crate) fn warn_of_idle_controls(&self, job: &Job) {
        let evaluates =
            |actions: &[Action]| actions.iter().any(|it| matches!(it, Action::Request(Request::Evaluation)));
        let is_scored_midway = job.eval_strategy != Interval::No || self.actions.iter().any(|it| evaluates(it));
        for (Control { name, triggers, rule, .. }, actions) in self.config.controllers.iter().zip(&self.actions) {
            let reads_scores = triggers.contains(&Event::OnEvaluate) || rule.contains("eval_");
            if (reads_scores || evaluates(actions)) && !(job.may_have_validation_data() && is_scored_midway) {
                tracing::warn!(
                    "the controller `{name}` needs evaluations during the run; set eval_strategy, and \
                     validation_data_path or validation_split"
                );
            }
        }
    }

    fn longest_window(&self) -> usize {
        self.config.controller_metrics.iter().map(Metric::window).fold(1, usize::max)
    }

    fn metrics(&self, history: &History, progress: &Progress, is_final: bool) -> Metrics {
        let moment = Moment { progress, rank: self.rank, is_final };
        let all = self.config.controller_metrics.iter().map(|it| (it.name.clone(), it.value(history, &moment)));
        all.filter(|(_, value)| !value.is_null()).collect()
    }

    fn keywords(&self, metrics: &Metrics, control: &Control, occasion: Occasion) -> Metrics {
        let own = [("event_name", json!(occasion.event)), ("control_name", json!(control.name))];
        let path = occasion.path.map(|path| ("path", json!(path.to_string_lossy())));
        let own = own.into_iter().chain(path).chain([("args", self.arguments.clone())]);
        own.map(|(name, value)| (name.to_owned(), value)).chain(metrics.clone()).collect()
    }

    fn on<'a>(&mut self, occasion: impl Into<Occasion<'a>>, progress: &mut Progress) -> Result<()> {
        let occasion = occasion.into();
        let is_triggered = |control: &Control| control.triggers.contains(&occasion.event);
        if !self.config.controllers.iter().any(is_triggered) {
            return Ok(());
        }
        let metrics = self.metrics(&self.state.history, progress, occasion.is_final);
        for (number, control) in self.config.controllers.iter().enumerate().filter(|(_, it)| is_triggered(it)) {
            // The rule was sound on a whole history, so a failure means that the run has yet to log what it reads.
            let answer = self.evaluator.holds(&control.rule, &metrics);
            *self.was_answered[number].get_or_insert(false) |= answer.is_ok();
            let Ok(holds) = answer else {
                tracing::debug!("the rule of `{}` lacks a metric at step {}", control.name, progress.step);
                continue;
            };
            if !control.patience.map_or(holds, |it| it.runs_out(holds, &mut self.state.tolerated[number])) {
                continue;
            }
            for (action, name) in self.actions[number].iter().zip(&control.operations) {
                let stops = matches!(action, Action::Request(Request::Stop));
                let level = control.config.as_ref().and_then(|config| config.trigger_log_level);
                let said = format!("the controller `{}` calls {name} at step {}", control.name, progress.step);
                // Any rank may be the only one to stop the run.
                let is_news = if stops { !self.state.has_stopped } else { self.rank == 0 };
                if is_news {
                    log(level.unwrap_or(if stops { LogLevel::Info } else { LogLevel::Debug }), &said);
                }
                self.state.has_stopped |= stops;
                match action {
                    Action::Request(request) => progress.request(*request),
                    Action::Log(it) => match formatted(&it.log_format, &self.keywords(&metrics, control, occasion)) {
                        Ok(text) => text.lines().for_each(|line| log(it.log_level, line)),
                        Err(error) => tracing::debug!("the format of {name} lacks a metric: {error:#}"),
                    },
                }
            }
        }
        Ok(())
    }
}

impl Patience {
    /// Counts one outcome of a rule in `tolerated`, and says whether to act on it.
    fn runs_out(self, holds: bool, tolerated: &mut usize) -> bool {
        *tolerated =
            if holds || self.mode == PatienceMode::NoResetOnFailure { *tolerated + usize::from(holds) } else { 0 };
        let runs_out = *tolerated > self.patience_threshold;
        if runs_out {
            *tolerated = 0;
        }
        runs_out
    }
}

fn log(level: LogLevel, line: &str) {
    match level {
        LogLevel::Debug => tracing::debug!(target: EVERY_RANK, "{line}"),
        LogLevel::Warning => tracing::warn!(target: EVERY_RANK, "{line}"),
        LogLevel::Error => tracing::error!(target: EVERY_RANK, "{line}"),
        _ => tracing::info!(target: EVERY_RANK, "{line}"),
    }
}

/// In transformers, an evaluation and the closing summary are logs too.
impl Callback for Controller {
    fn on_train_begin(&mut self, progress: &mut Progress) -> Result<()> {
        if self.state.has_stopped {
            tracing::info!("a rule of the trainer controller has stopped this run; change or remove it to train on");
            progress.request_stop();
        }
        self.on(Event::OnInitEnd, progress)?;
        self.on(Event::OnTrainBegin, progress)
    }

    fn on_epoch_begin(&mut self, progress: &mut Progress) -> Result<()> {
        self.on(Event::OnEpochBegin, progress)
    }

    fn on_step_begin(&mut self, progress: &mut Progress) -> Result<()> {
        self.on(Event::OnStepBegin, progress)
    }

    fn on_step_end(&mut self, progress: &mut Progress) -> Result<()> {
        self.on(Event::OnStepEnd, progress)
    }

    fn on_epoch_end(&mut self, progress: &mut Progress) -> Result<()> {
        self.on(Event::OnEpochEnd, progress)
    }

    fn on_log(&mut self, progress: &mut Progress, metrics: &Metrics) -> Result<()> {
        self.state.history.add(metrics, self.longest_window());
        self.on(Event::OnLog, progress)
    }

    fn on_evaluate(&mut self, progress: &mut Progress, metrics: &Metrics) -> Result<()> {
        self.on(Event::OnLog, progress)?;
        self.state.history.add(metrics, self.longest_window());
        self.on(Event::OnEvaluate, progress)
    }

    fn on_save(&mut self, progress: &mut Progress, folder: &Path) -> Result<()> {
        self.on(Occasion { event: Event::OnSave, path: Some(folder), is_final: false }, progress)
    }

    fn needs_whole_steps(&self) -> bool {
        self.config.controllers.iter().any(|control| control.triggers.contains(&Event::OnSave))
    }

    fn on_train_end(&mut self, progress: &mut Progress) -> Result<()> {
        self.on(Event::OnLog, progress)?;
        self.on(Event::OnTrainEnd, progress)?;
        for (control, _) in self.config.controllers.iter().zip(&self.was_answered).filter(|it| *it.1 == Some(false)) {
            tracing::warn!(
                "the controller `{}` did nothing: what its rule reads was never logged before it was asked",
                control.name
            );
        }
        Ok(())
    }

    fn on_model_saved(&mut self, progress: &mut Progress, folder: &Path) -> Result<()> {
        self.on(Occasion { event: Event::OnSave, path: Some(folder), is_final: true }, progress)
    }

    fn state(&self) -> Result<Option<Value>> {
        Ok(Some(json!(self.state)))
    }

    fn restore(&mut self, state: &Value) -> Result<()> {
        let saved = State::deserialize(state)?;
        match saved.rules == self.state.rules && saved.tolerated.len() == self.state.tolerated.len() {
            true => self.state = saved,
            false => self.state.history = saved.history,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_counts_in_a_row_or_in_all() {
        let outcomes = [true, true, false, true, true, true, true];
        for (mode, acts_at) in [(PatienceMode::ResetOnFailure, vec![5]), (PatienceMode::NoResetOnFailure, vec![3, 6])] {
            let (patience, mut tolerated) = (Patience { patience_threshold: 2, mode }, 0);
            assert_eq!(Vec::from_iter((0..7).filter(|&at| patience.runs_out(outcomes[at], &mut tolerated))), acts_at);
        }
    }
}
