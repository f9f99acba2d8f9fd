//! What an `output_dir` holds when a job starts: which checkpoint to resume, and which the job leaves behind.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_core::Resume;
use flashover_files::{is_mistake, mistake, refuse};
use tracing::{info, warn};

use super::manifest::MANIFEST_FILE;
use super::{Checkpoint, JOURNAL_FILE, Lineage};
use crate::folder::{self, first_free, rename};
use crate::listing::{file_names, is_checkpoint_name};
use crate::model_files::is_model_file;
use crate::state::TRAINER_STATE_FILE;

/// Only rank 0 takes one; on the others it is empty.
#[derive(Default)]
pub(crate) struct Survey {
    /// Newest first.
    ours: Vec<Checkpoint>,
    /// Folders that have a checkpoint's name and someone's work, but no manifest that can be read, each with its fault.
    others: Vec<(PathBuf, anyhow::Error)>,
}

impl Survey {
    pub(crate) fn of(output: &Path) -> Result<Self> {
        let mut survey = Self::default();
        let is_work = |name: &String| is_model_file(name) || [MANIFEST_FILE, TRAINER_STATE_FILE].contains(&&**name);
        for folder in file_names(output)?.iter().filter(|name| is_checkpoint_name(name)).map(|name| output.join(name)) {
            match Checkpoint::open(&folder) {
                Ok(checkpoint) => survey.ours.push(checkpoint),
                Err(fault) if is_mistake(&fault) => return Err(fault),
                Err(fault) if file_names(&folder).is_ok_and(|names| names.iter().any(is_work)) => {
                    survey.others.push((folder, fault));
                }
                Err(_) => {}
            }
        }
        survey.ours.sort_by_key(|checkpoint| Reverse(checkpoint.manifest.place.serial));
        Ok(survey)
    }

    /// Newest first.
    pub(crate) fn checkpoints(&self) -> &[Checkpoint] {
        &self.ours
    }

    /// The folder of the whole checkpoint that `resume_from_checkpoint` asks for, if any.
    pub(super) fn choose(&self, resume: &Resume) -> Result<Option<PathBuf>> {
        match resume {
            Resume::No => Ok(None),
            Resume::From(folder) => match Checkpoint::open(folder).and_then(|it| it.check_resumable()) {
                Ok(()) => Ok(Some(folder.clone())),
                Err(fault) => {
                    Err(mistake!("resume_from_checkpoint: cannot resume from {}: {fault:#}", folder.display()))
                }
            },
            _ => self.latest(),
        }
    }

    /// Only the run that saved last is resumed: any other was abandoned for it.
    fn latest(&self) -> Result<Option<PathBuf>> {
        let describe = |folder: &Path, fault: &anyhow::Error| format!("{}: {fault:#}", folder.display());
        let mut faults = Vec::new();
        let others = self.others.iter().map(|(folder, fault)| describe(folder, fault));
        for checkpoint in self.ours.iter().filter(|it| it.is_behind(&self.ours[0].run().lineage, self.ours[0].step())) {
            match checkpoint.check_resumable() {
                Ok(()) => {
                    faults.into_iter().chain(others).for_each(|fault| warn!("skipping {fault}"));
                    return Ok(Some(checkpoint.folder.clone()));
                }
                Err(fault) => faults.push(describe(&checkpoint.folder, &fault)),
            }
        }
        let Some(fault) = faults.into_iter().chain(others).next() else { return Ok(None) };
        refuse!(
            "output_dir has checkpoints, and none can be resumed ({fault}). Mend that one, choose another output_dir, \
             or set resume_from_checkpoint to false to start afresh, which moves them aside"
        )
    }

    /// Moves all that the run of this `lineage` has not been through by `step` into a folder of its own, where no job
    /// resumes or deletes it unasked. Returns the rest, oldest first.
    pub(super) fn set_others_aside(self, output: &Path, lineage: &Lineage, step: usize) -> Result<Vec<Checkpoint>> {
        // The newest moves last, so that after a kill it is still the one to resume.
        let (own, left): (Vec<_>, Vec<_>) = self.ours.into_iter().rev().partition(|it| it.is_behind(lineage, step));
        let others = self.others.into_iter().map(|(folder, _)| folder);
        let left: Vec<_> = others.chain(left.into_iter().map(|checkpoint| checkpoint.folder)).collect();
        if left.is_empty() {
            return Ok(own);
        }
        let aside = first_free(&output.join("abandoned"));
        folder::create(&aside)?;
        for name in [JOURNAL_FILE, TRAINER_STATE_FILE].into_iter().filter(|name| output.join(name).exists()) {
            fs::copy(output.join(name), aside.join(name))
                .with_context(|| format!("cannot write in {}", aside.display()))?;
        }
        left.iter().try_for_each(|folder| rename(folder, &aside.join(folder.file_name().unwrap_or_default())))?;
        folder::sync(output)?;
        info!(
            "the checkpoints that this run does not continue are now in {}; delete it to free the space",
            aside.display()
        );
        Ok(own)
    }
}
