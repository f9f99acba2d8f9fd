//! The names in a folder, and which of them are checkpoints'.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};

const CHECKPOINT_PREFIX: &str = "checkpoint-";

/// In order. Those that are not Unicode are not ours, and are left out.
pub(crate) fn file_names(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.with_context(|| format!("cannot list {}", folder.display()))?;
    let mut names: Vec<_> = entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

pub(crate) fn checkpoint_folder(output: &Path, step: usize) -> PathBuf {
    output.join(format!("{CHECKPOINT_PREFIX}{step}"))
}

pub(crate) fn is_checkpoint_name(name: &str) -> bool {
    checkpoint_step(name).is_some()
}

pub(crate) fn checkpoint_step(name: &str) -> Option<usize> {
    name.strip_prefix(CHECKPOINT_PREFIX)?.parse().ok()
}
