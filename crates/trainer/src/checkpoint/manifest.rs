//! The file that makes a folder a checkpoint of ours: what run it belongs to, and which files it is made of.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use flashover_data::{TemplateDate, Tokenizer};
use flashover_files::{refuse, write_atomically};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::Identity;
use crate::folder::{self, file_names};

const MANIFEST_FILE: &str = "flashover_checkpoint.json";
const FORMAT_VERSION: u64 = 1;

/// `flashover_checkpoint.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    format_version: u64,
    flashover_version: String,
    /// Counts the saves into one `output_dir`. A run that starts afresh there repeats step numbers, and not these.
    pub(super) serial: u64,
    #[serde(flatten)]
    pub(crate) run: RunRecord,
    /// By path within the folder, with `/` between its parts.
    files: BTreeMap<String, Digest>,
}

/// What all of a run's checkpoints say of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunRecord {
    pub(crate) flashover_commit: String,
    /// When it first started, which is also the date that its templates see.
    pub(crate) started: TemplateDate,
    pub(crate) token_budget: usize,
    /// In one step, on all ranks together.
    pub(crate) micro_batches: usize,
    pub(crate) identity: Identity,
    pub(crate) plugins: Value,
    pub(crate) job: Value,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Digest {
    bytes: u64,
    xxh3: String,
}

impl Manifest {
    /// Lists what `folder` holds now, and writes the list into it.
    pub(super) fn seal(folder: &Path, serial: u64, run: &RunRecord) -> Result<()> {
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
            serial,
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

    /// Resuming takes the tokenizer from the job, so one that was edited for serving does no harm.
    fn needed_files(&self) -> impl ParallelIterator<Item = (&String, &Digest)> {
        self.files.par_iter().filter(|(name, _)| !Tokenizer::FILES.contains(&name.as_str()))
    }

    /// The quick half of [`Manifest::check_contents`].
    pub(super) fn check_sizes(&self, folder: &Path) -> Result<()> {
        self.needed_files().try_for_each(|(name, Digest { bytes, .. })| {
            let found = fs::metadata(folder.join(name)).with_context(|| format!("cannot read its {name}"))?.len();
            ensure!(found == *bytes, "its {name} has {found} bytes, where {bytes} were written");
            Ok(())
        })
    }

    /// Reads every file, and says which has changed.
    pub(super) fn check_contents(&self, folder: &Path) -> Result<()> {
        self.check_sizes(folder)?;
        self.needed_files().try_for_each(|(name, digest)| {
            ensure!(Digest::of(&folder.join(name))? == *digest, "its {name} has changed since it was written");
            Ok(())
        })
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
        let read = File::open(path).and_then(|file| io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut hash));
        let bytes = read.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { bytes, xxh3: format!("{:016x}", hash.digest()) })
    }
}
