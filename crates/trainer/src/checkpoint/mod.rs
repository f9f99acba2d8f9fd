//! The `checkpoint-STEP` folders of an `output_dir`: finding one to resume, publishing a new one, dropping old ones.

mod contents;
mod identity;
mod manifest;

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use flashover_backend::AdamW;
use flashover_core::{Job, Resume};
use flashover_files::{is_mistake, mistake, refuse};
use flashover_model::Model;
use tracing::warn;

pub(crate) use self::contents::restore;
pub(crate) use self::identity::Identity;
use self::manifest::Manifest;
pub(crate) use self::manifest::RunRecord;
use crate::export::Export;
use crate::folder::{self, HeldFolder, file_names, is_same, rename};
use crate::state::RunState;

const PREFIX: &str = "checkpoint-";

/// A checkpoint of ours.
pub(crate) struct Checkpoint {
    pub(crate) folder: PathBuf,
    pub(crate) manifest: Manifest,
}

/// A folder that only has the name of a checkpoint, with its fault.
type Impostor = (PathBuf, anyhow::Error);

/// What goes into a checkpoint. Without an optimizer it cannot be resumed.
pub(crate) struct Snapshot<'a> {
    pub(crate) model: &'a Model,
    pub(crate) export: &'a Export<'a>,
    pub(crate) optimizer: Option<&'a AdamW>,
    pub(crate) state: &'a RunState,
    pub(crate) record: &'a RunRecord,
}

impl Checkpoint {
    fn open(folder: &Path) -> Result<Self> {
        Ok(Self { folder: folder.to_owned(), manifest: Manifest::read(folder)? })
    }

    fn check_resumable(&self) -> Result<()> {
        ensure!(self.manifest.lists(contents::STATE_FILE), "it was saved with save_only_model");
        self.manifest.check_contents(&self.folder)
    }
}

pub(crate) fn folder_of(output: &Path, step: usize) -> PathBuf {
    output.join(format!("{PREFIX}{step}"))
}

fn is_checkpoint_name(name: &str) -> bool {
    name.strip_prefix(PREFIX).is_some_and(|step| step.parse::<usize>().is_ok())
}

/// The checkpoints in `output`, newest first, and the impostors.
fn list(output: &Path) -> Result<(Vec<Checkpoint>, Vec<Impostor>)> {
    let (mut ours, mut others) = (Vec::new(), Vec::new());
    for folder in file_names(output)?.iter().filter(|name| is_checkpoint_name(name)).map(|name| output.join(name)) {
        match Checkpoint::open(&folder) {
            Ok(checkpoint) => ours.push(checkpoint),
            Err(fault) if is_mistake(&fault) => return Err(fault),
            Err(fault) => others.push((folder, fault)),
        }
    }
    ours.sort_by_key(|checkpoint| Reverse(checkpoint.manifest.serial));
    Ok((ours, others))
}

/// The whole checkpoint that `resume_from_checkpoint` asks for, if any.
pub(crate) fn to_resume(job: &Job, output: &HeldFolder) -> Result<Option<Checkpoint>> {
    let folder = output.world().on_leader(|| Ok(choose(job, output)?.map(|checkpoint| checkpoint.folder)))?;
    output.world().agree(folder.as_deref().map(Checkpoint::open).transpose())
}

fn choose(job: &Job, output: &HeldFolder) -> Result<Option<Checkpoint>> {
    let (ours, others) = list(output.path())?;
    match &job.resume_from_checkpoint {
        Resume::No => Ok(None),
        Resume::From(folder) => {
            let checked = Checkpoint::open(folder).and_then(|it| it.check_resumable().map(|()| Some(it)));
            checked
                .map_err(|fault| mistake!("resume_from_checkpoint: cannot resume from {}: {fault:#}", folder.display()))
        }
        _ => {
            let skip = |folder: &Path, fault: &anyhow::Error| warn!("skipping {}: {fault:#}", folder.display());
            others.iter().for_each(|(folder, fault)| skip(folder, fault));
            Ok(ours.into_iter().find(|it| it.check_resumable().inspect_err(|fault| skip(&it.folder, fault)).is_ok()))
        }
    }
}

/// Says what is wrong with the checkpoint in `folder`, if anything is.
pub(crate) fn check(folder: &Path) -> Result<()> {
    Manifest::read(folder)?.check_contents(folder)
}

/// Refuses a folder, named by the job's `key`, that saving checkpoints could replace or delete.
pub(crate) fn refuse_as_home(key: &str, folder: &Path, output: &HeldFolder) -> Result<()> {
    let folder = folder.canonicalize().unwrap_or_default();
    let has_the_name = folder.file_name().is_some_and(|name| is_checkpoint_name(&name.to_string_lossy()));
    if has_the_name && folder.parent().is_some_and(|parent| is_same(parent, output.path())) {
        refuse!(
            "{key} is {}, which this run's checkpoints could replace; choose another output_dir, or use \
             resume_from_checkpoint to continue a run",
            folder.display()
        );
    }
    Ok(())
}

/// Writes a checkpoint, which appears in `output` by one rename once all of it is on disk.
pub(crate) fn publish(output: &HeldFolder, snapshot: &Snapshot) -> Result<PathBuf> {
    let Snapshot { model, export, optimizer, state, record } = *snapshot;
    let draft = output.draft()?;
    export.write(model, state, draft.path())?;
    if let Some(optimizer) = optimizer {
        contents::write(draft.path(), model, &export.options, optimizer, state)?;
    }
    output.world().on_leader(|| seal_and_rename(output, draft.path(), state, record))
}

fn seal_and_rename(output: &HeldFolder, draft: &Path, state: &RunState, record: &RunRecord) -> Result<PathBuf> {
    state.trainer.write(draft)?;
    let newest = list(output.path())?.0.first().map_or(0, |checkpoint| checkpoint.manifest.serial);
    Manifest::seal(draft, newest.saturating_add(1), record)?;

    let target = folder_of(output.path(), state.trainer.global_step);
    let displaced = target.symlink_metadata().is_ok().then(|| move_aside(&target)).transpose()?;
    rename(draft, &target)?;
    folder::sync(output.path())?;
    if let Some(displaced) = displaced {
        if let (Ok(manifest), false) = (Manifest::read(&displaced), displaced.is_symlink()) {
            manifest.remove_from(&displaced)?;
        }
        if std::fs::remove_dir(&displaced).is_err() && displaced.exists() {
            warn!("{} held files that are not a checkpoint's; they are in {}", target.display(), displaced.display());
        }
    }
    Ok(target)
}

fn move_aside(folder: &Path) -> Result<PathBuf> {
    let mut names = (1..).map(|number: u32| folder.with_extension(format!("replaced-{number}")));
    let free = names.find(|name| name.symlink_metadata().is_err()).expect("the numbers do not run out");
    rename(folder, &free).map(|()| free)
}

/// Keeps the newest checkpoint, the `best`, and then the next newest whole ones up to `limit` in all.
pub(crate) fn drop_surplus(output: &HeldFolder, limit: usize, best: Option<&Path>) -> Result<()> {
    let mut checkpoints = list(output.path())?.0;
    // A link leads to files that someone else keeps.
    checkpoints.retain(|checkpoint| !checkpoint.folder.is_symlink());
    let is_best = |checkpoint: &Checkpoint| best.is_some_and(|best| is_same(best, &checkpoint.folder));
    let Some((_newest, older)) = checkpoints.split_first_mut() else { return Ok(()) };
    older.sort_by_cached_key(|it| (!is_best(it), it.manifest.check_sizes(&it.folder).is_err()));
    let mut surplus = older.iter().skip(limit.saturating_sub(1)).filter(|checkpoint| !is_best(checkpoint));
    surplus.try_for_each(|checkpoint| checkpoint.manifest.remove_from(&checkpoint.folder))
}
