//! The file that makes a folder a checkpoint of ours: what run it belongs to, and which files it is made of.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use flashover_files::{refuse, write_atomically};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::RunRecord;
use crate::folder::{self};
use crate::hashing::hash_file;
use crate::listing::file_names;
use crate::model_files::{CONFIG_FILES, is_weights};

pub(super) const MANIFEST_FILE: &str = "flashover_checkpoint.json";
const FORMAT_VERSION: u64 = 2;
/// A larger file that is older than the manifest counts as unedited without being read.
const ALWAYS_READ_BYTES: u64 = 64 << 20;

/// `flashover_checkpoint.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(super) format_version: u64,
    flashover_version: String,
    #[serde(flatten)]
    pub(super) place: Place,
    #[serde(flatten)]
    pub(crate) run: RunRecord,
    /// By path within the folder, with `/` between its parts.
    files: BTreeMap<String, Digest>,
}

/// Where a checkpoint stands among the others.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Place {
    /// Counts the saves into one `output_dir`. A run that starts afresh there repeats step numbers, and not these.
    pub(super) serial: u64,
    #[serde(default)]
    pub(super) step: usize,
    /// The job asked for no checkpoint at this step, which was saved for being the best so far.
    #[serde(default)]
    pub(super) is_only_as_best: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Digest {
    bytes: u64,
    xxh3: String,
}

impl Manifest {
    /// Lists what `folder` holds now, and writes the list into it.
    pub(super) fn seal(folder: &Path, place: Place, run: &RunRecord) -> Result<()> {
        let mut names = Vec::new();
        for name in file_names(folder)? {
            let path = folder.join(&name);
            if path.is_dir() {
                names.extend(file_names(&path)?.iter().map(|inner| format!("{name}/{inner}")));
                folder::sync(&path)?;
            } else {
                names.push(name);
            }
        }
        let digest = |name: String| Digest::of(&folder.join(&name)).map(|digest| (name, digest));
        let manifest = Self {
            format_version: FORMAT_VERSION,
            flashover_version: env!("CARGO_PKG_VERSION").to_owned(),
            place,
            run: run.clone(),
            files: names.into_par_iter().map(digest).collect::<Result<_>>()?,
        };
        write_atomically(&folder.join(MANIFEST_FILE), serde_json::to_string_pretty(&manifest)? + "\n")?;
        folder::sync(folder)
    }

    /// A format from a later release is the user's mistake; any other error means damage, or not a checkpoint of ours.
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let bytes = fs::read(folder.join(MANIFEST_FILE)).with_context(|| format!("cannot read its {MANIFEST_FILE}"))?;
        let malformed = || format!("its {MANIFEST_FILE} is malformed");
        let json: Value = serde_json::from_slice(&bytes).with_context(malformed)?;
        if let Some(version) = json["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
            refuse!(
                "{} has checkpoint format {version}, and this release reads format {FORMAT_VERSION}; upgrade Flashover, \
                 or choose another output_dir",
                folder.display()
            );
        }
        let manifest: Self = serde_json::from_value(json).with_context(malformed)?;
        let stays_inside =
            |name: &String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(manifest.files.keys().all(stays_inside), malformed());
        Ok(manifest)
    }

    pub(super) fn lists(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Reads the files that resuming needs, and says which has changed. The card, the tokenizer and the like come from
    /// the job, so editing them does no harm.
    pub(super) fn check_contents(&self, folder: &Path) -> Result<()> {
        let is_needed = |name: &str| is_weights(name) || CONFIG_FILES.contains(&name) || name.starts_with("resume/");
        let needed: Vec<_> = self.files.iter().filter(|(name, _)| is_needed(name)).collect();
        for (name, Digest { bytes, .. }) in &needed {
            let found = fs::metadata(folder.join(name)).with_context(|| format!("cannot read its {name}"))?.len();
            ensure!(found == *bytes, "its {name} has {found} bytes, where {bytes} were written");
        }
        needed.into_par_iter().try_for_each(|(name, digest)| {
            ensure!(Digest::of(&folder.join(name))? == *digest, "its {name} has changed since it was written");
            Ok(())
        })
    }

    /// Whether all of its files are there.
    pub(super) fn is_whole(&self, folder: &Path) -> bool {
        self.files.keys().all(|name| folder.join(name).exists())
    }

    /// One of its files that is there, and no longer as it was written.
    pub(super) fn edited_file(&self, folder: &Path) -> Option<&str> {
        let sealed = fs::metadata(folder.join(MANIFEST_FILE)).and_then(|found| found.modified()).ok();
        let is_edited = |(name, digest): &(&String, &Digest)| {
            let Ok(found) = fs::metadata(folder.join(name)) else { return false };
            let may_differ = digest.bytes <= ALWAYS_READ_BYTES || found.modified().ok() >= sealed;
            found.len() != digest.bytes
                || (may_differ && !Digest::of(&folder.join(name)).is_ok_and(|it| it == **digest))
        };
        self.files.iter().find(is_edited).map(|(name, _)| name.as_str())
    }

    /// Removes the listed files, and the folder unless someone has put others there.
    pub(super) fn remove_from(&self, folder: &Path) -> Result<()> {
        for path in self.files.keys().map(|name| folder.join(name)) {
            folder::remove(&path)?;
            let _ = path.parent().map(fs::remove_dir);
        }
        // Last, so that after a kill the rest is still known to be ours.
        folder::remove(&folder.join(MANIFEST_FILE))?;
        let _ = fs::remove_dir(folder);
        Ok(())
    }
}

impl Digest {
    fn of(path: &Path) -> Result<Self> {
        let mut hash = Xxh3::new();
        let bytes = hash_file(path, &mut hash)?;
        Ok(Self { bytes, xxh3: format!("{:016x}", hash.digest()) })
    }
}
