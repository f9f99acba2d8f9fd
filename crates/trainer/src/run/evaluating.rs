//! A run's evaluations, and what follows from their scores.

use anyhow::Result;
use flashover_backend::Device;
use flashover_files::is_mistake;
use tracing::info;

use super::{Plan, Run};
use crate::evaluation::{self, Evaluation};
use crate::loss::Loss;
use crate::state::ends_with_best;

impl Run<'_> {
    /// What is owed before the first step: an evaluation on start, or one that a signal cut short.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        if !self.has_same_validation_data()? {
            if !self.state.scores.is_empty() {
                info!("the validation data has changed, so the best checkpoint and the patience start anew");
            }
            self.state.forget_scores();
        }
        self.state.scores.data = Some(self.plan.validation_data.clone());
        let step = self.progress.step;
        if self.state.owes_evaluation || (self.job.eval_on_start && step == 0) {
            self.evaluate(self.due(self.progress.epoch.fract() == 0.0).checkpoint && step > 0)?;
        }
        if self.state.scores.have_stopped_improving(self.job) {
            self.progress.request_stop();
        }
        self.find_best(false, false).map(drop)
    }

    /// A checkpoint that does not say which data it was scored on is scored again, to see.
    fn has_same_validation_data(&self) -> Result<bool> {
        let scores = &self.state.scores;
        match (&scores.data, self.state.eval_loss_at(self.progress.step)) {
            (Some(then), _) => Ok(*then == self.plan.validation_data),
            _ if self.plan.validation.is_empty() => Ok(scores.is_empty()),
            (None, Some(then)) => {
                let tolerance = if self.plan.setup.device == Device::Cpu { 1e-5 } else { 1e-3 };
                Ok(self.score()?.is_none_or(|now| (now.overall.eval_loss - then).abs() <= tolerance * then))
            }
            (None, None) => Ok(true),
        }
    }

    /// Weights that may be saved with this score are scored as a save rounds them.
    pub(super) fn evaluate(&mut self, is_saved: bool) -> Result<()> {
        if self.plan.validation.is_empty() {
            self.state.owes_evaluation = false;
            return Ok(());
        }
        let is_as_saved = is_saved || self.is_over() || ends_with_best(self.job);
        let evaluation = match is_as_saved {
            true => self.model.as_saved(&self.plan.export.options, || self.score()),
            false => self.score(),
        };
        self.state.owes_evaluation = !matches!(evaluation, Ok(Some(_)));
        // A user's mistake, such as a reward's program that fails, is one that all ranks have agreed on.
        let evaluation = evaluation.map_err(|it| if is_mistake(&it) { self.save_before_failing(it) } else { it })?;
        let Some(evaluation) = evaluation else { return self.confer() };
        let (metrics, (key, sign)) = (evaluation.metrics(), self.job.ranking());
        if let Err(fault) = evaluation::check_ranking(self.job, metrics.keys().cloned()) {
            self.state.owes_evaluation = true;
            return Err(self.save_before_failing(fault));
        }
        let entry = self.record(metrics)?;
        self.state.scores.add(self.progress.step, sign * entry[&key].as_f64().unwrap_or(f64::NAN), is_as_saved);
        if self.state.scores.have_stopped_improving(self.job) {
            info!("stopping early: {key} has not improved for early_stopping_patience evaluations");
            self.progress.request_stop();
        }
        self.notify(|callback, progress| callback.on_evaluate(progress, &entry))
    }

    /// Scores the weights that the run ends with, unless that has been done.
    pub(super) fn evaluate_last_step(&mut self) -> Result<()> {
        let scores = &self.state.scores;
        if scores.at(self.progress.step).is_some() && scores.is_as_saved { Ok(()) } else { self.evaluate(true) }
    }

    /// As `eval` does, and so without FP8. `None` if a signal cuts it short.
    fn score(&self) -> Result<Option<Evaluation>> {
        let Plan { setup, validation, memory, .. } = self.plan;
        let is_signalled = || self.signals.received().is_some();
        let loss = Loss { setup, model: &self.model, companions: &self.companions };
        let score =
            || self.model.without_fp8(|| evaluation::score(loss, validation, memory.scoring_size(), is_signalled));
        self.companions.second.as_ref().map_or_else(score, |second| second.without_fp8(score))
    }
}
