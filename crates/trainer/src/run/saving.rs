//! What a run leaves behind: checkpoints on the way, and its model and logs at the end.

use anyhow::{Context, Result};
use serde_json::json;
use tracing::{info, warn};

use super::{Plan, Run, metrics};
use crate::checkpoint::{self, Snapshot};
use crate::folder::HeldFolder;
use crate::state::mean;
use crate::{Outcome, Upload};

impl Run<'_> {
    pub(super) fn save(&mut self, is_resumable: bool) -> Result<()> {
        let Plan { output, export, record, .. } = self.plan;
        if self.job.load_best_model_at_end {
            self.state.trainer.consider_as_best(checkpoint::folder_of(output.path(), self.progress.step));
        }
        self.state.mixer = self.plan.world.agree(self.feed.mixer().map(|mixer| mixer.state()).transpose())?;
        let optimizer = is_resumable.then_some(&self.optimizer);
        let snapshot = Snapshot { model: &self.model, export, optimizer, state: &self.state, record };
        let folder = checkpoint::publish(output, &snapshot).context("cannot save a checkpoint")?;
        self.saved_whole = is_resumable.then_some(self.progress.step);
        info!("saved {}", folder.display());
        if let Some(limit) = self.job.save_total_limit.filter(|&limit| limit > 0) {
            let best = self.state.trainer.best_model_checkpoint.as_deref();
            self.plan.world.on_leader(|| checkpoint::drop_surplus(output, limit, best))?;
        }
        self.notify(|callback, progress| callback.on_save(progress, &folder))
    }

    pub(super) fn suspend(mut self, signal: i32) -> Result<Outcome> {
        if self.done.steps > 0 && self.saved_whole != Some(self.progress.step) {
            self.save(true)?;
        }
        info!("stopped by signal {signal} after step {}; run the same job to continue", self.progress.step);
        self.end(Outcome::Interrupted { signal })
    }

    pub(super) fn finish(mut self) -> Result<Outcome> {
        let seconds = self.started.elapsed().as_secs_f64();
        self.record(metrics(json!({
            "train_runtime": seconds,
            "train_samples_per_second": self.done.examples as f64 / seconds,
            "train_steps_per_second": self.done.steps as f64 / seconds,
            "train_loss": mean(&self.state.losses),
        })))?;
        self.notify(|callback, progress| callback.on_train_end(progress))?;
        if let Some(target) = self.plan.model_folder {
            self.save_final_model(target).context("cannot save the model")?;
            info!("saved the model in {}", target.path().display());
        }
        let (plan, last_checkpoint) = (self.plan, checkpoint::folder_of(self.plan.output.path(), self.progress.step));
        let best = self.state.trainer.best_model_checkpoint.clone().filter(|_| self.job.load_best_model_at_end);
        self.end(Outcome::Finished)?;
        let folder = plan.model_folder.map(|folder| folder.path().to_owned()).or(best).unwrap_or(last_checkpoint);
        plan.world
            .agree(plan.destination.as_ref().map_or(Ok(()), |destination| Upload::of(&folder)?.to(destination)))?;
        Ok(Outcome::Finished)
    }

    fn end(self, outcome: Outcome) -> Result<Outcome> {
        let ended =
            self.monitors.map_or(Ok(()), |monitors| monitors.end(&self.state, self.plan.output.path(), outcome));
        self.plan.world.agree(ended).map(|()| outcome)
    }

    fn save_final_model(&self, target: &HeldFolder) -> Result<()> {
        let Plan { export, world, .. } = self.plan;
        let best = self.state.trainer.best_model_checkpoint.as_deref().filter(|_| self.job.load_best_model_at_end);
        let is_whole = |best: &&std::path::Path| {
            let warn =
                |fault: &_| warn!("ending with the last weights, since {} is damaged: {fault:#}", best.display());
            checkpoint::check(best).inspect_err(warn).is_ok()
        };
        match world.on_leader(|| Ok(best.filter(is_whole).map(ToOwned::to_owned)))? {
            Some(best) => {
                info!("ending with the weights of {}, which have the lowest eval_loss", best.display());
                export.replace(target, |folder| world.on_leader(|| export.copy(&best, &self.state, folder)))
            }
            None => export.replace(target, |folder| export.write(&self.model, &self.state, folder)),
        }
    }
}
