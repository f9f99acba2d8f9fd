//! The `checkpoint-STEP` folders of an `output_dir`.
//!
//! A [`Survey`] finds what is there, and the checkpoint that is [`Resumed`]. Once the job is past its refusals, all
//! that is not of its run moves aside, and the rest is its [`Shelf`], which takes new checkpoints from the
//! [`Saver`] and drops old ones.

mod contents;
mod format_1;
mod identity;
mod journal;
mod manifest;
mod record;
mod resumed;
mod saver;
mod shelf;
mod survey;
mod writing;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub(crate) use self::identity::Identity;
pub(crate) use self::journal::JOURNAL_FILE;
use self::manifest::Manifest;
pub(crate) use self::record::{Lineage, RecordedLayout, RunRecord};
pub(crate) use self::resumed::Resumed;
pub(crate) use self::saver::{Saver, Snapshot, Staging};
pub(crate) use self::shelf::Shelf;
pub(crate) use self::survey::Survey;
pub(crate) use self::writing::Writing;

/// A checkpoint of ours.
pub(crate) struct Checkpoint {
    pub(crate) folder: PathBuf,
    manifest: Manifest,
}

impl Checkpoint {
    fn open(folder: &Path) -> Result<Self> {
        let mut manifest = Manifest::read(folder)?;
        if manifest.format_version == 1 {
            format_1::complete_manifest(&mut manifest, folder)?;
        }
        Ok(Self { folder: folder.to_owned(), manifest })
    }

    pub(crate) fn run(&self) -> &RunRecord {
        &self.manifest.run
    }

    pub(crate) fn step(&self) -> usize {
        self.manifest.place.step
    }

    /// Whether the run of this `lineage` had been through it by the step `reached`.
    fn is_behind(&self, lineage: &Lineage, reached: usize) -> bool {
        lineage.has_passed(reached, &self.run().lineage.id, self.step())
    }

    fn check_resumable(&self) -> Result<()> {
        ensure!(self.manifest.lists(contents::STATE_FILE), "it was saved with save_only_model");
        self.manifest.check_contents(&self.folder)
    }
}
