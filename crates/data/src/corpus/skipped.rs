//! The list of a job's unusable rows.

use std::io::{BufWriter, ErrorKind, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use flashover_files::write_atomically_with;
use serde_json::json;

use super::dataset::Dataset;

/// The rows that were left out because they cannot be learned whole. It grows as a stream is read; clones share it.
#[derive(Clone)]
pub struct SkippedRows {
    datasets: Vec<Arc<Dataset>>,
    /// How many were last written.
    listed: Arc<Mutex<Option<usize>>>,
}

impl SkippedRows {
    /// The file that [`write_list`](Self::write_list) writes.
    pub const FILE: &str = "skipped_rows.jsonl";

    pub(crate) fn of(datasets: Vec<Arc<Dataset>>) -> Self {
        Self { datasets, listed: Arc::default() }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.datasets.iter().map(|dataset| dataset.tally().unusable.len()).sum()
    }

    /// How many other rows were cut to `max_seq_length`.
    pub fn truncated(&self) -> usize {
        self.datasets.iter().map(|dataset| dataset.tally().truncated).sum()
    }

    /// Writes each with its file, line and cause into `folder`, if there is news. With none, it removes an older list.
    pub fn write_list(&self, folder: &Path) -> Result<()> {
        let (path, count) = (folder.join(Self::FILE), self.count());
        let mut listed = self.listed.lock().unwrap_or_else(PoisonError::into_inner);
        if *listed == Some(count) {
            return Ok(());
        } else if count == 0 {
            let removed = std::fs::remove_file(&path);
            let removed =
                removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) });
            removed.with_context(|| format!("cannot remove {}", path.display()))?;
        } else {
            write_atomically_with(&path, |file| {
                let mut file = BufWriter::new(file);
                for dataset in &self.datasets {
                    for (place, unusable) in &dataset.tally().unusable {
                        let name = place.path().to_string_lossy();
                        writeln!(file, "{}", json!({"file": name, "line": place.number(), "cause": unusable.detail}))?;
                    }
                }
                Ok(file.flush()?)
            })?;
        }
        *listed = Some(count);
        Ok(())
    }
}
