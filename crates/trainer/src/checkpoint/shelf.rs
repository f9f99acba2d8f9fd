//! A run's own checkpoints: publishing a new one, finding the best, and dropping old ones.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_core::Job;
use tracing::{info, warn};

use super::contents::Saved;
use super::journal::Journal;
use super::manifest::{Manifest, Place};
use super::{Checkpoint, Lineage, Resumed, RunRecord, Survey};
use crate::folder::{self, first_free, rename};
use crate::state::{Best, RunState, Scores, ends_with_best};

/// Only rank 0's lists anything. It remembers what it has saved, so that no save has to read the others.
#[derive(Default)]
pub(crate) struct Shelf {
    lineage: Lineage,
    by_step: BTreeMap<usize, Kept>,
    serial: u64,
    journal: Journal,
}

struct Kept {
    folder: PathBuf,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It counts towards `save_total_limit`.
    Ordinary,
    /// It stays for as long as it is the best.
    OnlyAsBest,
    /// Some of its files are gone, so it takes no whole one's place.
    Remains,
    /// It is never deleted: `save_at_steps` asks for it, it was edited, or someone else keeps it.
    Spared,
}

impl Shelf {
    /// On rank 0: clears `output` of other runs' checkpoints, and takes over those of this one.
    pub(crate) fn open(
        survey: Survey,
        output: &Path,
        lineage: &Lineage,
        resumed: Option<&mut Resumed>,
    ) -> Result<Self> {
        let serial = survey.checkpoints().first().map_or(0, |newest| newest.manifest.place.serial);
        let mut shelf = Self { lineage: lineage.clone(), serial, ..Self::default() };
        let own = survey.set_others_aside(output, lineage, resumed.as_ref().map_or(0, |resumed| resumed.step()))?;
        if let Some(resumed) = resumed {
            resumed.relatives().for_each(|it| shelf.add(it.step(), it.folder, Role::Spared));
            shelf.journal = std::mem::take(&mut resumed.journal);
        }
        for checkpoint in own {
            let (step, Checkpoint { folder, manifest }) = (checkpoint.step(), checkpoint);
            let is_listed = manifest.run.job["save_at_steps"].as_array().is_some_and(|all| all.contains(&step.into()));
            let role = match manifest.place.is_only_as_best {
                _ if is_listed || folder.is_symlink() => Role::Spared,
                _ if !manifest.is_whole(&folder) => Role::Remains,
                true => Role::OnlyAsBest,
                false => Role::Ordinary,
            };
            shelf.add(step, folder, role);
        }
        shelf.journal.write(output).map(|()| shelf)
    }

    fn add(&mut self, step: usize, folder: PathBuf, role: Role) {
        self.by_step.insert(step, Kept { folder, role });
    }

    /// Brings the journal in `output` up to date, and writes the rest of the run's state into a `draft`. With
    /// `exact_weights`, that can be resumed.
    pub(super) fn write_state(
        &mut self,
        [output, draft]: [&Path; 2],
        state: &RunState,
        exact_weights: Option<Vec<String>>,
    ) -> Result<()> {
        let (run, journal) = self.journal.divide(state)?;
        self.journal.write(output)?;
        run.trainer.write(draft)?;
        exact_weights.map_or(Ok(()), |exact_weights| Saved { exact_weights, run, journal }.write(draft))
    }

    /// Hashes a `draft` that has all its files, and makes it the checkpoint `target` by one rename.
    pub(super) fn publish(
        &mut self,
        [draft, target]: [&Path; 2],
        step: usize,
        is_only_as_best: bool,
        run: &RunRecord,
    ) -> Result<()> {
        self.serial = self.serial.saturating_add(1);
        Manifest::seal(draft, Place { serial: self.serial, step, is_only_as_best }, run)?;
        self.move_into_place(draft, target, step)?;
        self.add(step, target.to_owned(), if is_only_as_best { Role::OnlyAsBest } else { Role::Ordinary });
        target.parent().map_or(Ok(()), folder::sync)
    }

    fn move_into_place(&self, draft: &Path, target: &Path, step: usize) -> Result<()> {
        if target.symlink_metadata().is_err() {
            return rename(draft, target);
        }
        let displaced = first_free(&target.with_extension("replaced"));
        rename(target, &displaced)?;
        rename(draft, target)?;
        if let Some(own) = self.own_in(&displaced, step).filter(|it| it.manifest.edited_file(&displaced).is_none()) {
            own.manifest.remove_from(&displaced)?;
        }
        if std::fs::remove_dir(&displaced).is_err() && displaced.exists() {
            info!("{} held files that are not this run's; they are in {}", target.display(), displaced.display());
        }
        Ok(())
    }

    /// The checkpoint in `folder`, if that still holds this run's of `step`.
    fn own_in(&self, folder: &Path, step: usize) -> Option<Checkpoint> {
        Checkpoint::open(folder).ok().filter(|it| it.step() == step && it.is_behind(&self.lineage, step))
    }

    /// The checkpoint with the lowest score of those that are still there. If `is_needed`, its files are read too.
    pub(crate) fn best(&mut self, scores: &Scores, is_needed: bool) -> Option<Best> {
        loop {
            let scored = self.by_step.keys().filter_map(|&step| Some((step, scores.at(step)?)));
            let (step, loss) = scored.min_by(|(_, one), (_, other)| one.total_cmp(other))?;
            let folder = &self.by_step[&step].folder;
            let found = self.own_in(folder, step);
            match found.map(|it| if is_needed { it.manifest.check_contents(folder) } else { Ok(()) }) {
                Some(Ok(())) => return Some(Best { step, loss, checkpoint: Some(folder.clone()) }),
                Some(Err(fault)) => warn!("the best of the others takes the place of {}: {fault:#}", folder.display()),
                None => warn!("the best of the others takes the place of {}, which is gone", folder.display()),
            }
            self.by_step.remove(&step);
        }
    }

    /// Keeps the newest checkpoint, the `best`, and then the next newest up to `save_total_limit` in all.
    pub(super) fn drop_surplus(&mut self, job: &Job, best: Option<usize>) -> Result<()> {
        if job.save_total_limit.is_none() && !ends_with_best(job) {
            return Ok(());
        }
        let newest = self.by_step.last_key_value().map(|(&step, _)| step);
        let counted =
            self.by_step.iter().filter(|(step, it)| it.role != Role::Spared && !job.save_at_steps.contains(step));
        let (needed, older): (Vec<_>, Vec<_>) =
            counted.rev().partition(|(step, _)| [newest, best].contains(&Some(**step)));
        let mut room = job.save_total_limit.map(|limit| limit.saturating_sub(needed.len()));
        let mut is_surplus = |kept: &Kept| match (kept.role, &mut room) {
            (Role::OnlyAsBest, _) if ends_with_best(job) => true,
            (_, None) => false,
            (Role::Remains, _) | (_, Some(0)) => true,
            (_, Some(room)) => {
                *room -= usize::from(kept.folder.exists());
                false
            }
        };
        let surplus: Vec<_> = older.into_iter().filter(|(_, kept)| is_surplus(kept)).map(|(&step, _)| step).collect();
        surplus.into_iter().try_for_each(|step| self.discard(step))
    }

    fn discard(&mut self, step: usize) -> Result<()> {
        let found = self.by_step.remove(&step).and_then(|kept| self.own_in(&kept.folder, step));
        let Some(Checkpoint { folder, manifest }) = found else { return Ok(()) };
        let Some(name) = manifest.edited_file(&folder) else { return manifest.remove_from(&folder) };
        info!("keeping {}, since its {name} has been changed", folder.display());
        self.add(step, folder, Role::Spared);
        Ok(())
    }
}
