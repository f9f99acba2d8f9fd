//! What a run leaves behind: its best checkpoint, and its model and logs at the end.

use std::path::Path;

use anyhow::{Context, Result};
use flashover_distributed::Group;
use flashover_files::hub::Destination;
use flashover_model::TensorWriter;
use tracing::info;

use super::{Plan, Run};
use crate::export::{Account, keep_replaced};
use crate::folder::HeldFolder;
use crate::state::{Best, ends_with_best};
use crate::{Outcome, Upload};

impl Run<'_> {
    /// A stream shows more of them as it is read.
    pub(super) fn list_skipped_rows(&self) -> Result<()> {
        self.plan.world.on_leader(|| self.plan.output.write(|folder| self.plan.data.skipped.write_list(folder)))
    }

    /// Notes which checkpoint is the best, if the job cares. With `or_present`, the weights in memory compete too. If it
    /// `is_needed` now, its files are checked.
    pub(super) fn find_best(&mut self, or_present: bool, is_needed: bool) -> Result<Option<Best>> {
        let mut best = None;
        if ends_with_best(self.job) {
            let (scores, step) = (&self.state.scores, self.progress.step);
            let kept = self.plan.world.on_leader(|| Ok(self.saver.shelf().best(scores, is_needed)))?;
            let present = scores.at(step).filter(|_| or_present).map(|loss| Best { step, loss, checkpoint: None });
            best = kept.into_iter().chain(present).min_by(|one, other| one.loss.total_cmp(&other.loss));
        }
        self.state.trainer.set_best(best.clone(), self.job.ranking().1);
        Ok(best)
    }

    /// Whether early stopping could end with this step's weights, which would be gone by then.
    pub(super) fn needs_saving_as_best(&self) -> bool {
        let is_best = |loss: f64| self.state.trainer.best_metric.is_none_or(|best| loss < self.job.ranking().1 * best);
        let stops_early = self.job.early_stopping_patience.is_some() && ends_with_best(self.job);
        stops_early && !self.is_over() && self.state.scores.at(self.progress.step).is_some_and(is_best)
    }

    /// For a `fault` in the data of the next step.
    pub(super) fn save_before_failing(&mut self, fault: anyhow::Error) -> anyhow::Error {
        let step = self.progress.step;
        if step == 0 {
            return fault;
        }
        fault.context(match self.save_unsaved_steps() {
            Ok(()) => format!(
                "stopped after step {step}, which is saved; the same job continues from there once this is mended"
            ),
            Err(error) => format!("stopped after step {step} ({error:#})"),
        })
    }

    pub(super) fn suspend(mut self, signal: i32) -> Result<Outcome> {
        self.save_unsaved_steps()?;
        info!("stopped by signal {signal} after step {}; run the same job to continue", self.progress.step);
        self.end(Outcome::Interrupted { signal })
    }

    pub(super) fn finish(mut self) -> Result<Outcome> {
        self.await_checkpoint()?;
        self.log_summary()?;
        self.notify(|callback, progress| callback.on_train_end(progress))?;
        let (plan, best) = (self.plan, self.find_best(true, true)?);
        if let Some(target) = plan.model_folder {
            self.save_final_model(target, best).context("cannot save the model")?;
            info!("saved the model in {}", target.path().display());
            self.notify_any(|callback, progress| callback.on_model_saved(progress, &target.path()))?;
        }
        self.end(Outcome::Finished)?;
        upload(plan.destination.as_ref(), plan.model_folder, plan.world).map(|()| Outcome::Finished)
    }

    fn end(self, outcome: Outcome) -> Result<Outcome> {
        self.list_skipped_rows()?;
        let ended = self.monitors.map_or(Ok(()), |monitors| monitors.end(&self.state, self.plan.output, outcome));
        self.plan.world.agree(ended).map(|()| outcome)
    }

    fn save_final_model(&self, target: &HeldFolder, best: Option<Best>) -> Result<()> {
        let (Plan { export, world, output, data, record, .. }, last) = (self.plan, self.progress.step);
        let earlier = best.filter(|best| best.step != last).and_then(|best| Some((best.step, best.checkpoint?)));
        if let Some((_, folder)) = &earlier {
            info!("ending with the weights of {}, which have the best {}", folder.display(), self.job.ranking().0);
        }
        target.replace_model(|new: &Path| {
            world.on_leader(|| output.reclaim())?;
            let (home, output) = (target.path(), output.path());
            let step = earlier.as_ref().map_or(last, |(step, _)| *step);
            let account = Account { run: record, data, state: &self.state, step, folders: Some([&home, &output]) };
            match &earlier {
                Some((_, checkpoint)) => world.on_leader(|| export.copy(checkpoint, &account, new)),
                None => export.write(&mut TensorWriter::default(), &self.model, &account, new),
            }?;
            world.on_leader(|| match self.job.overwrite_output_dir {
                true => Ok(()),
                false => keep_replaced([&home, new, &output], &record.lineage, last - self.done.steps),
            })
        })
    }
}

/// Has rank 0, which alone has a `destination`, send the model in `folder` there.
pub(crate) fn upload(destination: Option<&Destination>, folder: Option<&HeldFolder>, world: &Group) -> Result<()> {
    world.agree(
        destination.zip(folder).map_or(Ok(()), |(destination, folder)| Upload::of(&folder.path())?.to(destination)),
    )
}
