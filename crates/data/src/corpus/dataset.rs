//! One data set's files as a stream of examples, made a chunk at a time on all cores.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flashover_files::refuse;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;

use crate::corpus::handlers::Handlers;
use crate::encode::forms::{Forms, Outcome};
use crate::example::Example;
use crate::source::filter::{Filter, Mismatch};
use crate::source::read::{DataFile, Format, Record, Records, records};
use crate::source::row::Row;

/// Enough to keep many cores busy, and little memory.
const CHUNK_ROWS: usize = 2048;
const CHUNK_BYTES: usize = 4 << 20;
/// How often progress is logged when there is no terminal to draw on.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
/// How far to look for a row that shows what form a data set has.
const SAMPLED_ROWS: usize = 10_000;
/// How many of a field's values are listed when none is the wanted one.
const VALUES_NAMED: usize = 30;

/// One pass over some examples. An error is the last item that may be asked for.
pub(crate) type Examples = Box<dyn Iterator<Item = Result<Example>> + Send>;

/// Starts a pass over the same examples, in the same order, each time it is called.
pub(crate) type Source = Arc<dyn Fn() -> Examples + Send + Sync>;

pub(crate) struct Dataset {
    /// What messages call it.
    pub label: String,
    pub files: Vec<DataFile>,
    pub recipe: Recipe,
    pub forms: Arc<Forms>,
    pub is_streamed: bool,
    pub show_progress: bool,
    /// Set when the first pass ends.
    pub tally: OnceLock<Tally>,
}

/// What is done to a data set's rows, in order.
#[derive(Clone, Default)]
pub(crate) struct Recipe {
    pub filter: Arc<Filter>,
    pub handlers: Arc<Handlers>,
    /// The column of its documents, if it is plain text. Its examples then have any length, and are still to be cut.
    pub plain_text: Option<String>,
    pub topic_column: Option<String>,
}

/// What became of a data set's rows.
#[derive(Clone, Default)]
pub(crate) struct Tally {
    rows: usize,
    kept: usize,
    pub truncated: usize,
    skipped: usize,
    blank: usize,
    /// Rows of the files that are not among its `rows`, and some of the reasons.
    filtered: usize,
    mismatches: BTreeSet<Mismatch>,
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

    /// Whether its first row has nothing but text to learn from. A faulty row is left for the pass to report.
    pub fn looks_like_plain_text(&self) -> bool {
        let Recipe { filter, handlers, .. } = &self.recipe;
        let handled = |record: Result<Record>| match record?.parse()?.0 {
            row if !handlers.is_empty() && filter.mismatch(&row).is_some() => Ok(None),
            row => handlers.apply(row, &self.forms.encoder),
        };
        let mut records = records(&self.files, &ProgressBar::hidden()).take(SAMPLED_ROWS);
        let first = records.find_map(|record| handled(record).transpose());
        first.is_some_and(|row| row.is_ok_and(|row| self.forms.is_plain_text(&row)))
    }

    pub fn has_document_files(&self) -> bool {
        self.files.iter().any(|file| file.format == Format::Document)
    }

    fn process(&self, record: Record) -> Result<Outcome> {
        if let Some(passage) = record.passage() {
            return self.forms.passage(passage).with_context(|| record.place.to_string());
        }
        let (row, place) = record.parse()?;
        self.outcome_of(row).with_context(|| place.to_string())
    }

    fn outcome_of(&self, row: Row) -> Result<Outcome> {
        let (Recipe { filter, handlers, plain_text, topic_column }, encoder) = (&self.recipe, &self.forms.encoder);
        if let Some(mismatch) = filter.mismatch(&row) {
            return Ok(Outcome::Filtered(mismatch));
        }
        // A handler may remove the topic's column, or make it.
        let topic = topic_column.as_ref().map(|column| (column, row.get(column).cloned()));
        let Some(row) = handlers.apply(row, encoder)? else { return Ok(Outcome::Skipped) };
        if let Some(column) = plain_text {
            return self.forms.document(&row.text(column)?);
        }
        let mut outcome = self.forms.example(&row)?;
        if let (Outcome::Kept { example, .. }, Some((column, before))) = (&mut outcome, topic) {
            let value = before.or_else(|absence| row.get(column).cloned().map_err(|_| absence));
            example.topic = encoder.topic(&value.context("auto_categorize_input_column")?)?;
        }
        Ok(outcome)
    }

    /// Refuses a data set with nothing left.
    fn conclude(&self, tally: &Tally) -> Result<()> {
        let (Tally { rows, kept, filtered, marker: (key, marker), .. }, label) = (tally, &self.label);
        if *rows == 0 && *filtered > 0 {
            let found = tally.mismatches.iter().map(|(field, value)| match value {
                Some(value) => format!("`{field}: {value:.60}`"),
                None => format!("no `{field}`"),
            });
            let found = found.collect::<Vec<_>>().join(", ");
            refuse!("`where` and `where_not` leave none of the {filtered} rows of {label}; they have {found}");
        } else if *rows == 0 {
            refuse!("{label} has no rows");
        } else if tally.without_marker == *rows {
            refuse!(
                "the {key} {marker:?} is found nowhere in the {rows} rows of {label}; it must match the text exactly"
            );
        } else if *kept == 0 {
            refuse!("nothing is left of the {rows} rows of {label}: {}", self.reasons(tally));
        }
        self.report(tally);
        Ok(())
    }

    /// Says once what was left out.
    fn report(&self, tally: &Tally) {
        let (Tally { rows, kept, truncated, filtered, .. }, label) = (tally, &self.label);
        if self.tally.set(tally.clone()).is_err() {
            return;
        }
        if *filtered > 0 {
            tracing::info!("Took {rows} of the {} rows read for {label}", rows + filtered);
        } else if self.recipe.filter.excludes() {
            tracing::warn!("`where_not` left out none of the {rows} rows read for {label}; is it spelt as they are?");
        }
        if kept < rows {
            tracing::warn!("Dropped {} of the {rows} rows of {label}: {}", tally.dropped(), self.reasons(tally));
        }
        if *truncated > 0 {
            let remedy =
                if self.forms.cuts_whole_texts() { "; a data_config's `plain_text` loses nothing" } else { "" };
            tracing::warn!(
                "Cut {truncated} of the {rows} rows of {label} to {} tokens{remedy}",
                self.forms.encoder.max_tokens
            );
        }
    }

    fn reasons(&self, tally: &Tally) -> String {
        let ((key, marker), max_tokens) = (&tally.marker, self.forms.encoder.max_tokens);
        let reasons = [
            (tally.without_marker, format!("without the {key} {marker:?}")),
            (tally.without_targets, format!("with no target in their first {max_tokens} tokens (see max_seq_length)")),
            (tally.blank, "without text".into()),
            (tally.skipped, "skipped by a handler".into()),
        ];
        let reasons = reasons.iter().filter(|(count, _)| *count > 0).map(|(count, why)| format!("{count} {why}"));
        reasons.collect::<Vec<_>>().join(", ")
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

impl Drop for Pass {
    /// A cap ends a pass early. So does a look at the start of a stream, which says nothing yet.
    fn drop(&mut self) {
        if self.records.is_some() && self.tally.kept > 0 && !self.dataset.is_streamed {
            self.dataset.report(&self.tally);
        }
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
            let outcome = self.ready.next()?;
            self.tally.rows += usize::from(!matches!(outcome, Ok(Outcome::Filtered(_))));
            match outcome {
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
                Ok(Outcome::Blank) => self.tally.blank += 1,
                Ok(Outcome::Skipped) => self.tally.skipped += 1,
                Ok(Outcome::Filtered(mismatch)) => {
                    self.tally.filtered += 1;
                    if self.tally.mismatches.len() < VALUES_NAMED {
                        self.tally.mismatches.insert(mismatch);
                    }
                }
                Err(error) => {
                    self.records = None;
                    return Some(Err(error));
                }
            }
        }
        None
    }
}
