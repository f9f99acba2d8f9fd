//! When a run waits for its checkpoints, and what it does once one is there.

use std::time::Instant;

use anyhow::{Context, Result};
use flashover_model::Model;

use super::{Plan, Run};
use crate::cadence::saves_within;
use crate::checkpoint::{Snapshot, Staging, Writing};
use crate::export::Account;
use crate::listing::checkpoint_folder;

const FAILURE: &str = "cannot save a checkpoint";

/// Why a checkpoint is written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Save {
    AsAsked,
    /// The run is stopping before its end, so it needs the optimizer, whatever `save_only_model` says.
    Resumable,
    /// Early stopping may end with these weights.
    OnlyAsBest,
}

/// A checkpoint that is being written.
pub(super) struct Unfinished {
    writing: Writing,
    step: usize,
    why: Save,
    /// That of `output_dir` when it began.
    tenure: String,
}

/// For a run that has taken `steps_done`, and may have a callback that `needs_whole_steps`.
pub(super) fn staging(
    plan: &Plan,
    model: &Model,
    needs_whole_steps: Option<&str>,
    steps_done: usize,
) -> Result<Staging> {
    let Plan { setup, world, memory, export, training, step_size, total_steps, .. } = plan;
    if let Some(name) = needs_whole_steps {
        return Ok(Staging::InPlace(Some(format!("the callback {name} hears of each at its own step"))));
    }
    let saves = saves_within(&setup.job, steps_done + 1..*total_steps, training.steps_per_epoch(*step_size));
    world.agree(Staging::within(memory.spare_on_host(setup), model, &export.options, &setup.job, saves))
}

impl Run<'_> {
    /// Saves this step. If training goes on, it may return before the checkpoint is there.
    pub(super) fn save(&mut self, why: Save) -> Result<()> {
        let paused = Instant::now();
        self.await_checkpoint()?;
        let goes_on = why != Save::Resumable && !self.is_over() && self.signal.is_none();
        let tenure = self.plan.output.tenure()?;
        match self.start_checkpoint(why, goes_on.then_some(paused)) {
            Ok(writing) => self.unfinished = Some(Unfinished { writing, step: self.progress.step, why, tenure }),
            Err(error) => return self.save_again_if_removed(error, why, &tenure),
        }
        // A signal that came during the pause finds this step saved.
        if goes_on && self.saver.is_in_background() { self.confer() } else { self.await_checkpoint() }
    }

    /// Between steps: takes note of a checkpoint that is there by now, or fails with the reason why it is not.
    pub(super) fn attend_checkpoint(&mut self) -> Result<()> {
        let has_ended = self.unfinished.as_ref().map_or(Ok(false), |unfinished| unfinished.writing.has_ended())?;
        if has_ended { self.await_checkpoint() } else { Ok(()) }
    }

    pub(super) fn await_checkpoint(&mut self) -> Result<()> {
        let Some(Unfinished { writing, step, why, tenure }) = self.unfinished.take() else { return Ok(()) };
        match writing.finish() {
            Ok(()) => self.announce(step, why),
            Err(error) if step == self.progress.step => self.save_again_if_removed(error, why, &tenure),
            Err(error) => self.save_again_if_removed(error, Save::AsAsked, &tenure),
        }
    }

    pub(super) fn save_unsaved_steps(&mut self) -> Result<()> {
        self.await_checkpoint()?;
        let is_saved = self.done.steps == 0 || self.saved_whole == Some(self.progress.step);
        if is_saved { Ok(()) } else { self.save(Save::Resumable) }
    }

    fn start_checkpoint(&mut self, why: Save, paused_since: Option<Instant>) -> Result<Writing> {
        let (Plan { output, export, data, record, .. }, step) = (self.plan, self.progress.step);
        self.note_callbacks()?;
        if let Some(mut best) = self.find_best(true, false)?.filter(|best| best.step == step) {
            best.checkpoint = Some(checkpoint_folder(&output.path(), step));
            self.state.trainer.set_best(Some(best), self.job.ranking().1);
        }
        self.list_skipped_rows()?;
        let account = &Account { run: record, data, state: &self.state, step, folders: None };
        let snapshot = Snapshot {
            model: &self.model,
            export: &|writer, folder| export.write(writer, &self.model, account, folder),
            options: &export.options,
            optimizer: self.is_resumable(why).then_some(&self.optimizer),
            run: record,
            state: &self.state,
            is_only_as_best: why == Save::OnlyAsBest,
        };
        self.saver.start(self.job, output, snapshot, paused_since)
    }

    /// A save has failed with `error`. If `output_dir` was removed under it, the present step is saved in its place.
    fn save_again_if_removed(&mut self, error: anyhow::Error, why: Save, tenure: &str) -> Result<()> {
        if self.plan.output.tenure().context(FAILURE)? == tenure {
            return Err(error.context(FAILURE));
        }
        self.start_checkpoint(why, None).and_then(Writing::finish).context(FAILURE)?;
        self.announce(self.progress.step, why)
    }

    fn announce(&mut self, step: usize, why: Save) -> Result<()> {
        self.saved_whole = self.is_resumable(why).then_some(step);
        let folder = self.plan.world.on_leader(|| Ok(checkpoint_folder(&self.plan.output.path(), step)))?;
        self.notify(|callback, progress| callback.on_save(progress, &folder))
    }

    fn is_resumable(&self, why: Save) -> bool {
        why == Save::Resumable || !self.job.save_only_model
    }
}
