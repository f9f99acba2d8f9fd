//! What becomes of a job whose run has no steps left, or has already saved its model.

use std::path::Path;

use anyhow::Result;
use flashover_core::Job;
use flashover_files::refuse;
use tracing::info;

use super::Outputs;
use crate::checkpoint::Resumed;
use crate::export::SavedModel;
use crate::folder::COMPLETE_FILE;
use crate::model_files::weights_fingerprint;
use crate::stages::{LENGTH_KEYS, Stage};
use crate::state::ends_with_best;

const AFRESH: &str = "To train anew, choose another output_dir, or set resume_from_checkpoint to false to start afresh";

/// A job that fits the checkpoint that it resumes.
pub(super) struct Rerun<'a> {
    pub(super) job: &'a Job,
    pub(super) resumed: &'a Resumed,
    /// How the checkpoint's steps were trained.
    pub(super) earlier: &'a [Stage],
    /// How the job would train the rest.
    pub(super) stage: &'a Stage,
    pub(super) validation_data: &'a str,
}

impl Rerun<'_> {
    /// Whether all that the job asks for is there already. It is refused if it has a setting that no step would use, or
    /// would train a finished model's steps over again with it.
    pub(super) fn is_needless(&self, outputs: &Outputs) -> Result<bool> {
        let (Self { job, resumed, stage, .. }, step) = (self, self.resumed.step());
        let (output, folder) = (outputs.output.path(), outputs.model().map(|folder| folder.path()));
        let saved = folder.as_deref().and_then(SavedModel::read).filter(|saved| saved.run_id == resumed.lineage.id);
        let has_same_scores = resumed.state.scores.data.as_ref().is_none_or(|then| then == self.validation_data);
        let has_stopped = has_same_scores && resumed.state.scores.have_stopped_improving(job);

        if stage.total_steps < step {
            refuse!(
                "the run in {} has already taken {step} steps, and this job has only {}. To end it where it is, set \
                 max_steps to {step}. {AFRESH}",
                output.display(),
                stage.total_steps
            );
        }
        if step < stage.total_steps && !has_stopped {
            // Its last steps left no checkpoint.
            let is_repeated = |saved: &SavedModel| {
                saved.last_step > step && saved.stages.last().is_some_and(|last| stage.total_steps <= last.total_steps)
            };
            if let Some(saved) = saved.filter(is_repeated) {
                self.refuse_changes(&saved.stages, saved.last_step, &[], "max_steps or num_train_epochs")?;
            }
            return Ok(false);
        }
        match step == stage.total_steps {
            true => self.refuse_changes(self.earlier, step, &LENGTH_KEYS, "max_steps or num_train_epochs")?,
            false => self.refuse_changes(self.earlier, step, &[], "early_stopping_patience")?,
        }
        let Some((saved, folder)) = saved.zip(folder).filter(|_| output.join(COMPLETE_FILE).exists()) else {
            return Ok(false);
        };
        let is_needless = self.is_current(&saved, &folder)?;
        if is_needless {
            info!("this run ended at step {step}, and its model is in {}; there is nothing to do", folder.display());
        }
        Ok(is_needless)
    }

    /// Of any key but the `free` ones. Raising `longer` would make the run go on.
    fn refuse_changes(&self, trained: &[Stage], ended: usize, free: &[&str], longer: &str) -> Result<()> {
        // A callback may have stopped the last stage before its first step.
        let last = trained.iter().rfind(|stage| stage.first_step <= ended);
        let (Some(Stage { settings: then, .. }), now) = (last, &self.stage.settings) else { return Ok(()) };
        let changed = now.changes_since(then).into_iter().filter(|key| !free.contains(key));
        let changes: Vec<_> =
            changed.map(|key| format!("{key} ({} then, {} now)", then.get(key), now.get(key))).collect();
        if !changes.is_empty() {
            refuse!(
                "the run in {} finished at step {ended}, and this job differs in its {}; its model and card stay as \
                 they are. {AFRESH}. To train on, raise {longer}",
                self.job.output_dir.display(),
                changes.join(" and ")
            );
        }
        Ok(())
    }

    /// Whether `folder` has the whole model that the job would save.
    fn is_current(&self, saved: &SavedModel, folder: &Path) -> Result<bool> {
        Ok(saved.last_step == self.resumed.step()
            && saved.is_best == ends_with_best(self.job)
            && (!saved.is_best
                || saved.ranking.clone().unwrap_or_else(|| Job::default().ranking()) == self.job.ranking())
            && saved.validation_data.as_deref() == Some(self.validation_data)
            && saved.files.iter().all(|name| folder.join(name).exists())
            && saved.weights == weights_fingerprint(folder)?)
    }
}
