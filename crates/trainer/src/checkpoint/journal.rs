//! The early part of a long run's log, which grows in one file beside the checkpoints.
//!
//! A checkpoint holds only the end of the log, so that saving one costs the same at any step. Training needs nothing
//! from the journal.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use flashover_core::Metrics;
use flashover_files::write_atomically;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::folder;
use crate::state::RunState;

pub(crate) const JOURNAL_FILE: &str = "log_history.jsonl";
/// What a checkpoint holds: the last entries of the log, with about this many values in all, and this many losses.
const KEPT_VALUES: usize = 2000;
const KEPT_LOSSES: usize = 500;

#[derive(Default)]
pub(crate) struct Journal {
    /// A [`Line`] for each save that added something. It is kept in case the file is removed.
    text: Vec<u8>,
    hash: Xxh3,
    /// How much of the text the file has.
    written: usize,
    /// How many of the run's entries and losses the text has.
    entries: usize,
    losses: usize,
}

/// Names the start of a journal.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Mark {
    bytes: usize,
    xxh3: u64,
}

#[derive(Serialize, Deserialize)]
struct Line {
    losses: Vec<f64>,
    log_history: Vec<Metrics>,
}

impl Journal {
    /// Puts what the journal in `folder` has up to `mark` before the log in `state`. `None` if it is gone or changed.
    pub(super) fn restore(folder: &Path, mark: Mark, state: &mut RunState) -> Option<Self> {
        let mut journal = Self { text: fs::read(folder.join(JOURNAL_FILE)).ok()?, ..Self::default() };
        journal.text.truncate(mark.bytes);
        journal.hash.update(&journal.text);
        if journal.hash.digest() != mark.xxh3 {
            return None;
        }
        let (mut losses, mut entries) = (Vec::new(), Vec::new());
        for line in serde_json::Deserializer::from_slice(&journal.text).into_iter::<Line>() {
            let line = line.ok()?;
            losses.extend(line.losses);
            entries.extend(line.log_history);
        }
        (journal.entries, journal.losses) = (entries.len(), losses.len());
        state.losses.splice(..0, losses);
        state.trainer.log_history.splice(..0, entries);
        Some(journal)
    }

    /// Takes over all but the end of the log. Returns what is left for a checkpoint, and the mark of the rest.
    pub(super) fn divide(&mut self, state: &RunState) -> Result<(RunState, Option<Mark>)> {
        let (history, mut values) = (&state.trainer.log_history, 0);
        let kept = history[self.entries..].iter().rev().take_while(|entry| {
            values += entry.len();
            values - entry.len() < KEPT_VALUES
        });
        let (entries, losses) = (history.len() - kept.count(), state.losses.len().saturating_sub(KEPT_LOSSES));
        if entries > self.entries || losses > self.losses {
            let (start, log_history) = (self.text.len(), history[self.entries..entries].to_vec());
            let line = Line { losses: state.losses[self.losses..losses].to_vec(), log_history };
            writeln!(self.text, "{}", serde_json::to_string(&line)?)?;
            self.hash.update(&self.text[start..]);
            (self.entries, self.losses) = (entries, losses);
        }
        let mark = (!self.text.is_empty()).then(|| Mark { bytes: self.text.len(), xxh3: self.hash.digest() });
        Ok((state.tail(self.entries, self.losses), mark))
    }

    /// Brings the file in `folder` up to date.
    pub(super) fn write(&mut self, folder: &Path) -> Result<()> {
        let path = folder.join(JOURNAL_FILE);
        if self.text.is_empty() {
            return folder::remove(&path);
        }
        if path.metadata().is_ok_and(|found| found.len() == self.written as u64) {
            let append = |mut file: File| file.write_all(&self.text[self.written..]).and_then(|()| file.sync_data());
            let appended = File::options().append(true).open(&path).and_then(append);
            appended.with_context(|| format!("cannot write {}", path.display()))?;
        } else {
            write_atomically(&path, &self.text)?;
        }
        self.written = self.text.len();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_checkpoint_stays_as_small_and_the_whole_log_comes_back() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, mut state, mut saves) = (Journal::default(), RunState::default(), Vec::new());
        for step in 1..=20_000 {
            state.losses.push(step as f64);
            state.trainer.log_history.push(serde_json::from_value(json!({"step": step, "loss": 0.5})).unwrap());
            if step % 2000 == 0 {
                saves.push((step, journal.divide(&state).unwrap()));
                journal.write(folder.path()).unwrap();
            }
        }
        assert!(saves.iter().all(|(_, (tail, _))| (tail.losses.len(), tail.trainer.log_history.len()) == (500, 1000)));
        for (step, (mut tail, mark)) in saves.into_iter().step_by(9) {
            assert!(Journal::restore(&folder.path().join("elsewhere"), mark.unwrap(), &mut tail).is_none());
            Journal::restore(folder.path(), mark.unwrap(), &mut tail).unwrap();
            assert!(
                tail.losses == state.losses[..step] && tail.trainer.log_history == state.trainer.log_history[..step]
            );
        }
    }
}
