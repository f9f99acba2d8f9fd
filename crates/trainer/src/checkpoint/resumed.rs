//! The checkpoint that a job goes on from, and whether it may.

use std::path::Path;

use anyhow::Result;
use flashover_backend::AdamW;
use flashover_core::{Job, Resume};
use flashover_data::Steps;
use flashover_distributed::Group;
use flashover_files::refuse;
use flashover_model::Model;
use tracing::warn;

use super::contents::{self, Saved};
use super::journal::{JOURNAL_FILE, Journal};
use super::{Checkpoint, Identity, Lineage, RunRecord, Survey, format_1};
use crate::folder::unique_name;
use crate::listing::checkpoint_folder;
use crate::stages::{Lora, Stage};
use crate::state::RunState;

/// A whole checkpoint, with all of it read but its tensors.
pub(crate) struct Resumed {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) state: RunState,
    /// That of the run from here on.
    pub(crate) lineage: Lineage,
    pub(super) journal: Journal,
    exact_weights: Vec<String>,
}

impl Resumed {
    /// The one that the job's `resume_from_checkpoint` asks for, if any.
    pub(crate) fn find(job: &Job, survey: &Survey, world: &Group) -> Result<Option<Self>> {
        let (folder, new_id) = world.on_leader(|| Ok((survey.choose(&job.resume_from_checkpoint)?, unique_name())))?;
        world.agree(folder.map(|folder| Self::read(job, &folder, new_id)).transpose())
    }

    fn read(job: &Job, folder: &Path, new_id: String) -> Result<Self> {
        let (checkpoint, home) = (Checkpoint::open(folder)?, folder.parent().unwrap_or(folder));
        let Saved { exact_weights, run: mut state, journal: mark } = Saved::read(folder)?;
        let journal = mark.and_then(|mark| Journal::restore(home, mark, &mut state));
        if mark.is_some() && journal.is_none() {
            warn!("{} is not beside its {JOURNAL_FILE}, so the log will lack its earliest steps", folder.display());
        }
        state.recall_scores(job, &checkpoint.run().job);
        if checkpoint.manifest.format_version == 1 {
            format_1::complete_state(&mut state, &checkpoint.run().job, &job.to_document());
        }
        let lineage = match job.resume_from_checkpoint {
            Resume::From(_) => checkpoint.run().lineage.branch(state.trainer.global_step, new_id),
            _ => checkpoint.run().lineage.clone(),
        };
        Ok(Self { checkpoint, state, lineage, journal: journal.unwrap_or_default(), exact_weights })
    }

    pub(crate) fn step(&self) -> usize {
        self.state.trainer.global_step
    }

    /// Refuses a job that is not of this run. Of a stream only the examples already learned must be the same, and
    /// `steps` reads its way past them.
    pub(crate) fn check(&self, RunRecord { identity: now, job, .. }: &RunRecord, steps: &mut Steps) -> Result<()> {
        let is_format_1 = self.checkpoint.manifest.format_version == 1;
        let then = match is_format_1 {
            true => format_1::identity(&self.checkpoint, now),
            false => self.checkpoint.run().identity.clone(),
        };
        let compare = |then: &Identity, now: &Identity| now.differences(then, ["then", "now"]);
        let but_for_data = compare(&then.with(Identity::DATA, now.get(Identity::DATA)), now);
        let changes = match &self.state.stream_fingerprint {
            Some(_) if !but_for_data.is_empty() => but_for_data.clone(),
            Some(learned) => {
                let read = steps.catch_up()?.unwrap_or_else(|| now.get(Identity::DATA).to_owned());
                compare(&then.with(Identity::DATA, learned), &now.with(Identity::DATA, &read))
            }
            None => compare(&then, now),
        };
        let folder = self.checkpoint.folder.display();
        if is_format_1 && but_for_data.is_empty() && !changes.is_empty() {
            refuse!(
                "cannot resume from {folder}, as this job differs in its {changes}. If the data and its keys are the \
                 same, the cause is that this release tokenizes some rows differently from the one that began the run. \
                 To go on from its weights, set model_name_or_path to {folder}, and choose another output_dir and \
                 save_model_dir"
            );
        }
        if !changes.is_empty() {
            let earlier = &self.checkpoint.run().job;
            let keys =
                Job::keys().iter().filter(|key| ["Model", "Data", "LoRA"].contains(&key.group)).map(|key| key.name);
            let keys: Vec<_> = keys.filter(|&key| earlier.get(key).is_some_and(|then| *then != job[key])).collect();
            let causes = if keys.is_empty() { String::new() } else { format!(", and has another {}", keys.join(", ")) };
            refuse!(
                "cannot resume from {folder}, as this job differs in its {changes}{causes}; undo that, choose another \
                 output_dir, or set resume_from_checkpoint to false to start afresh"
            );
        }
        Ok(())
    }

    /// How its steps were trained. `now` is the job that resumes it, as a document.
    pub(crate) fn stages(&self, survey: &Survey, now: &serde_json::Value, lora: &Lora) -> Vec<Stage> {
        if self.checkpoint.manifest.format_version != 1 {
            return self.checkpoint.run().stages.clone();
        }
        let earlier = survey.checkpoints().iter().rev().filter(|it| it.is_behind(&self.lineage, self.step()));
        let checkpoints: Vec<_> = earlier.chain([&self.checkpoint]).collect();
        format_1::stages(&checkpoints, self.state.trainer.max_steps, now, lora)
    }

    /// The checkpoints of its run that may lie outside `output_dir`: itself, and the best, which may have moved with it.
    pub(super) fn relatives(&self) -> impl Iterator<Item = Checkpoint> {
        let (trainer, folder) = (&self.state.trainer, &self.checkpoint.folder);
        let beside = trainer.best_global_step.zip(folder.parent()).map(|(step, home)| checkpoint_folder(home, step));
        let folders = [Some(folder.clone()), beside, trainer.best_model_checkpoint.clone()].into_iter().flatten();
        folders.filter_map(|it| Checkpoint::open(&it).ok()).filter(|it| it.is_behind(&self.lineage, self.step()))
    }

    /// Takes `model`, which was loaded from the checkpoint, and a new `optimizer` back to where they were. Afterwards the
    /// ranks must share their updates.
    pub(crate) fn restore(&self, model: &Model, optimizer: &mut AdamW) -> Result<()> {
        optimizer.set_steps(self.step() as u64);
        contents::read_tensors(&self.checkpoint.folder, &self.exact_weights, model, optimizer)
    }
}
