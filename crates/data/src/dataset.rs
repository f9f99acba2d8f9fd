//! One data set's files as a stream of examples, made a chunk at a time on all cores.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flashover_files::refuse;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;

use crate::example::Example;
use crate::forms::{Forms, Outcome};
use crate::handlers::Handlers;
use crate::read::{DataFile, Record, Records, records};
use crate::row::Row;

/// Enough to keep many cores busy, and little memory.
const CHUNK_ROWS: usize = 2048;
const CHUNK_BYTES: usize = 4 << 20;
/// How often progress is logged when there is no terminal to draw on.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// One pass over some examples. An error is the last item that may be asked for.
pub(crate) type Examples = Box<dyn Iterator<Item = Result<Example>> + Send>;

/// Starts a pass over the same examples, in the same order, each time it is called.
pub(crate) type Source = Arc<dyn Fn() -> Examples + Send + Sync>;

pub(crate) struct Dataset {
    /// What messages call it.
    pub label: String,
    pub files: Vec<DataFile>,
    pub handlers: Arc<Handlers>,
    pub forms: Arc<Forms>,
    pub show_progress: bool,
    /// Set when the first pass ends.
    pub tally: OnceLock<Tally>,
}

/// What became of a data set's rows.
#[derive(Clone, Default)]
pub(crate) struct Tally {
    rows: usize,
    kept: usize,
    pub truncated: usize,
    skipped: usize,
    without_targets: usize,
    without_marker: usize,
    /// The key and text of the marker that the last of those lacks.
    marker: (&'static str, String),
}

impl Tally {
    pub fn dropped(&self) -> usize {
        self.rows - self.kept
    }
}

impl Dataset {
    pub fn source(self: &Arc<Self>) -> Source {
        let dataset = self.clone();
        Arc::new(move || Box::new(Pass::new(dataset.clone())))
    }

    /// As it is in the file.
    pub fn first_row(&self) -> Result<Option<Row>> {
        records(&self.files, &ProgressBar::hidden()).next().map(|record| Ok(record?.parse()?.0)).transpose()
    }

    fn process(&self, record: Record) -> Result<Outcome> {
        let (row, place) = record.parse()?;
        let outcome = || match self.handlers.apply(row, &self.forms.encoder)? {
            Some(row) => self.forms.example(&row),
            None => Ok(Outcome::Skipped),
        };
        outcome().with_context(|| place.to_string())
    }

    /// Refuses a data set with nothing left, and says once what was left out of any other.
    fn conclude(&self, tally: &Tally) -> Result<()> {
        let Tally { rows, kept, truncated, marker: (key, marker), .. } = tally;
        let (label, max_tokens) = (&self.label, self.forms.encoder.max_tokens);
        let reasons = [
            (tally.without_marker, format!("without the {key} {marker:?}")),
            (tally.without_targets, format!("with no target in their first {max_tokens} tokens (see max_seq_length)")),
            (tally.skipped, "skipped by a handler".into()),
        ];
        let reasons = reasons.iter().filter(|(count, _)| *count > 0).map(|(count, why)| format!("{count} {why}"));
        let reasons = reasons.collect::<Vec<_>>().join(", ");
        if *rows == 0 {
            refuse!("{label} has no rows");
        } else if tally.without_marker == *rows {
            refuse!(
                "the {key} {marker:?} is found nowhere in the {rows} rows of {label}; it must match the text exactly"
            );
        } else if *kept == 0 {
            refuse!("nothing is left of the {rows} rows of {label}: {reasons}");
        }
        if self.tally.set(tally.clone()).is_ok() {
            if kept < rows {
                tracing::warn!("Dropped {} of the {rows} rows of {label}: {reasons}", tally.dropped());
            }
            if *truncated > 0 {
                tracing::warn!("Cut {truncated} of the {rows} rows of {label} to {max_tokens} tokens");
            }
        }
        Ok(())
    }
}

struct Pass {
    dataset: Arc<Dataset>,
    /// `None` once the pass has ended or failed.
    records: Option<Records>,
    ready: std::vec::IntoIter<Result<Outcome>>,
    tally: Tally,
    progress: ProgressBar,
    last_log: Instant,
}

impl Pass {
    fn new(dataset: Arc<Dataset>) -> Self {
        let bytes = dataset.files.iter().map(|file| file.bytes).sum();
        let progress = if dataset.show_progress { ProgressBar::new(bytes) } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template("Tokenizing {msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
        progress.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let progress = progress.with_message(dataset.label.clone()).with_finish(ProgressFinish::AndClear);
        let records = Some(records(&dataset.files, &progress));
        Self {
            dataset,
            records,
            ready: Default::default(),
            tally: Tally::default(),
            progress,
            last_log: Instant::now(),
        }
    }

    /// Processes the next rows, and says whether there were any.
    fn refill(&mut self) -> bool {
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        for record in self.records.iter_mut().flatten() {
            bytes += record.as_ref().map_or(CHUNK_BYTES, |record| record.bytes);
            chunk.push(record);
            if chunk.len() == CHUNK_ROWS || bytes >= CHUNK_BYTES {
                break;
            }
        }
        self.ready = process_until_error(&self.dataset, chunk).into_iter();
        if self.dataset.show_progress && self.progress.is_hidden() && self.last_log.elapsed() > LOG_INTERVAL {
            let percent = (100 * self.progress.position() / self.progress.length().unwrap_or(0).max(1)).min(100);
            tracing::info!("Tokenizing {}: {} rows, {percent}%", self.dataset.label, self.tally.rows);
            self.last_log = Instant::now();
        }
        self.ready.len() > 0
    }
}

/// Rows after a bad one are not started: each might run a template to its limit. The first error is always the same.
fn process_until_error(dataset: &Dataset, chunk: Vec<Result<Record>>) -> Vec<Result<Outcome>> {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    let first_error = AtomicUsize::new(usize::MAX);
    let process = |(index, record): (usize, Result<Record>)| {
        (index < first_error.load(Relaxed)).then(|| {
            record.and_then(|record| dataset.process(record)).inspect_err(|_| _ = first_error.fetch_min(index, Relaxed))
        })
    };
    chunk.into_par_iter().enumerate().filter_map(process).collect()
}

impl Iterator for Pass {
    type Item = Result<Example>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.records.is_some() {
            if self.ready.len() == 0 && !self.refill() {
                self.records = None;
                self.progress.finish_and_clear();
                return self.dataset.conclude(&self.tally).err().map(Err);
            }
            self.tally.rows += 1;
            match self.ready.next()? {
                Ok(Outcome::Kept { example, truncated }) => {
                    self.tally.kept += 1;
                    self.tally.truncated += usize::from(truncated);
                    return Some(Ok(example));
                }
                Ok(Outcome::MarkerMissing(key, marker)) => {
                    self.tally.without_marker += 1;
                    self.tally.marker = (key, marker);
                }
                Ok(Outcome::NoTargets) => self.tally.without_targets += 1,
                Ok(Outcome::Skipped) => self.tally.skipped += 1,
                Err(error) => {
                    self.records = None;
                    return Some(Err(error));
                }
            }
        }
        None
    }
}
