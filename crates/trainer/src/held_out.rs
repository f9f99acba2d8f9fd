//! Keeps `eval` from scoring a model on rows that it was trained on. Which rows a split holds out depends on their number and
//! their order.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_core::Job;
use flashover_data::ValidationSet;
use flashover_files::{printable_path, read_document, refuse};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::export::SavedModel;
use crate::folder::is_same;
use crate::hashing::hash_file;
use crate::model_files::JOB_FILE;

/// Fingerprints of a validation set that was split from training data.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Split {
    /// Of each file's path, which a published model should not show.
    paths: Vec<String>,
    bytes: String,
    examples: String,
}

impl Split {
    pub(crate) fn all_of(sets: &[ValidationSet]) -> Result<Vec<Self>> {
        let of = |set: &ValidationSet| {
            let paths = set.split_files().iter().map(|path| path_fingerprint(path)).collect();
            Ok(Self { paths, bytes: bytes_fingerprint(set.split_files())?, examples: set.fingerprint() })
        };
        sets.iter().filter(|set| !set.split_files().is_empty()).map(of).collect()
    }
}

/// Refuses a `validation_split` that would score rows on which the job's model was trained.
pub(crate) fn check_share(job: &Job) -> Result<()> {
    let Some((asked, data)) = job.validation_split.zip(job.training_data_path.as_ref()) else { return Ok(()) };
    let Ok(maker) = read_document(&Path::new(&job.model_name_or_path).join(JOB_FILE)) else { return Ok(()) };
    let is_its_data =
        maker["training_data_path"].as_str().is_some_and(|it| it == data || is_same(it.as_ref(), data.as_ref()));
    let held_out = maker["validation_split"].as_f64().unwrap_or(0.0);
    if is_its_data && asked > held_out {
        refuse!(
            "validation_split is {asked}, and {} was trained on all but {held_out} of {data}, so the score would not be \
             a held-out one; lower it, or name other rows in validation_data_path",
            job.model_name_or_path
        );
    }
    Ok(())
}

/// Refuses sets that are split from files which have changed since the job's model was trained on them.
pub(crate) fn check_unchanged(job: &Job, sets: &[ValidationSet]) -> Result<()> {
    let Some(SavedModel { splits, .. }) = SavedModel::read(job.model_name_or_path.as_ref()) else { return Ok(()) };
    for set in sets {
        let paths = Vec::from_iter(set.split_files().iter().map(|path| path_fingerprint(path)));
        let earlier = Vec::from_iter(splits.iter().filter(|split| split.paths.iter().any(|it| paths.contains(it))));
        if earlier.is_empty() || earlier.iter().any(|split| split.examples == set.fingerprint()) {
            continue;
        }
        let bytes = bytes_fingerprint(set.split_files())?;
        if earlier.iter().all(|split| split.bytes != bytes) {
            refuse!(
                "the data in {} has changed since {} was trained on it, so its split would not be a held-out one; restore \
                 it, name other rows in validation_data_path, or train anew in another output_dir",
                printable_path(&set.split_files()[0]),
                job.model_name_or_path
            );
        }
    }
    Ok(())
}

fn path_fingerprint(path: &Path) -> String {
    format!("{:032x}", xxh3_128(path.canonicalize().as_deref().unwrap_or(path).as_os_str().as_encoded_bytes()))
}

fn bytes_fingerprint(files: &[PathBuf]) -> Result<String> {
    let mut hash = Xxh3::new();
    for path in files.iter().filter(|path| path.is_file()) {
        hash_file(path, &mut hash)?;
    }
    Ok(format!("{:032x}", hash.digest128()))
}
