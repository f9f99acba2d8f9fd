//! One pass over a data set's files, a chunk at a time on all cores.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;

use super::dataset::{Dataset, next_chunk};
use super::tally::Outcome;
use crate::encode::length::Kept;
use crate::example::{Examples, Source};
use crate::source::read::{Record, Records, records};

/// How often progress is logged when there is no terminal to draw on.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
/// A stream has no known length, so its share of unusable rows is judged on the way, from this many rows on.
const JUDGED_ROWS: usize = 4096;

/// What each of a data set's rows gives, which may be nothing.
pub(crate) struct Pass {
    dataset: Arc<Dataset>,
    /// `None` once the pass has ended or failed.
    records: Option<Records>,
    ready: std::vec::IntoIter<Result<Outcome>>,
    /// How many records it has gone by.
    position: usize,
    progress: ProgressBar,
    last_log: Instant,
}

/// The examples of `dataset`, in the order of its files.
pub(crate) fn source_of(dataset: &Arc<Dataset>) -> Source {
    let dataset = dataset.clone();
    Arc::new(move || -> Examples {
        Box::new(Pass::new(dataset.clone()).flat_map(|row| {
            let (examples, error) = row.map_or_else(|error| (Vec::new(), Some(error)), |kept| (kept.examples, None));
            examples.into_iter().map(Ok).chain(error.map(Err))
        }))
    })
}

impl Pass {
    pub fn new(dataset: Arc<Dataset>) -> Self {
        let bytes = dataset.files.iter().map(|file| file.bytes).sum();
        let progress = if dataset.show_progress { ProgressBar::new(bytes) } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template("Tokenizing {msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
        progress.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let label = flashover_files::printable(&dataset.label).into_owned();
        let progress = progress.with_message(label).with_finish(ProgressFinish::AndClear);
        let records = Some(records(&dataset.files, &progress));
        Self { dataset, records, ready: Default::default(), position: 0, progress, last_log: Instant::now() }
    }

    fn next_row(&mut self) -> Result<Option<Kept>> {
        while let Some(records) = &mut self.records {
            let Some(outcome) = self.ready.next() else {
                self.ready = process_until_error(&self.dataset, next_chunk(records)).into_iter();
                self.check_between_chunks()?;
                continue;
            };
            let outcome = outcome?;
            self.dataset.tally().count(self.position, &outcome);
            self.position += 1;
            match outcome {
                Outcome::Filtered(_) => {}
                Outcome::Kept(kept) => return Ok(Some(kept)),
                _ => return Ok(Some(Kept::default())),
            }
        }
        Ok(None)
    }

    fn check_between_chunks(&mut self) -> Result<()> {
        let Dataset { label, max_skipped_rows, is_streamed, show_progress, .. } = &*self.dataset;
        let tally = self.dataset.tally();
        if self.ready.len() == 0 {
            self.records = None;
            self.progress.finish_and_clear();
            return tally.check_whole(label, *max_skipped_rows);
        }
        if *show_progress && self.progress.is_hidden() && self.last_log.elapsed() > LOG_INTERVAL {
            let percent = (100 * self.progress.position() / self.progress.length().unwrap_or(0).max(1)).min(100);
            tracing::info!("Tokenizing {label}: {} rows, {percent}%", self.position);
            self.last_log = Instant::now();
        }
        if *is_streamed && tally.rows >= JUDGED_ROWS { tally.check_share(label, *max_skipped_rows) } else { Ok(()) }
    }
}

/// Rows after a bad one are not started: each might run a template to its limit. The first error is always the same.
fn process_until_error(dataset: &Dataset, chunk: Vec<Result<Record>>) -> Vec<Result<Outcome>> {
    let first_error = AtomicUsize::new(usize::MAX);
    let process = |(index, record): (usize, Result<Record>)| {
        (index < first_error.load(Relaxed)).then(|| {
            record.and_then(|record| dataset.process(record)).inspect_err(|_| _ = first_error.fetch_min(index, Relaxed))
        })
    };
    chunk.into_par_iter().enumerate().filter_map(process).collect()
}

impl Iterator for Pass {
    type Item = Result<Kept>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_row().inspect_err(|_| self.records = None).transpose()
    }
}
