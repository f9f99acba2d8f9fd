//! What became of a data set's rows, and the refusal of one that loses too many.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::Result;
use flashover_files::refuse;

use crate::encode::length::Kept;
use crate::source::filter::Mismatch;
use crate::source::read::Place;
use crate::unusable::{Cause, Unusable};

/// How many of a field's values are listed when none is the wanted one.
const VALUES_NAMED: usize = 30;

pub(crate) enum Outcome {
    Kept(Kept),
    Unusable(Place, Unusable),
    /// It holds nothing.
    Blank,
    /// As a handler or its own weight asks.
    Skipped,
    /// It is no row of this data set.
    Filtered(Mismatch),
}

/// As far as any pass has read.
#[derive(Default)]
pub(crate) struct Tally {
    pub rows: usize,
    kept: usize,
    pub truncated: usize,
    blank: usize,
    skipped: usize,
    pub unusable: Vec<(Place, Unusable)>,
    /// Rows of the files that are not among its `rows`, and some of the reasons.
    filtered: usize,
    mismatches: BTreeSet<Mismatch>,
}

impl Tally {
    /// Counts the record at `position` in the files, unless an earlier pass has.
    pub fn count(&mut self, position: usize, outcome: &Outcome) {
        if position < self.rows + self.filtered {
            return;
        }
        self.rows += usize::from(!matches!(outcome, Outcome::Filtered(_)));
        match outcome {
            Outcome::Kept(kept) => {
                self.kept += 1;
                self.truncated += usize::from(kept.is_truncated);
            }
            Outcome::Unusable(place, unusable) => self.unusable.push((place.clone(), unusable.clone())),
            Outcome::Blank => self.blank += 1,
            Outcome::Skipped => self.skipped += 1,
            Outcome::Filtered(mismatch) => {
                self.filtered += 1;
                if self.mismatches.len() < VALUES_NAMED {
                    self.mismatches.insert(mismatch.clone());
                }
            }
        }
    }

    pub fn dropped(&self) -> usize {
        self.rows - self.kept
    }

    /// For a data set that has been read to its end.
    pub fn check_whole(&self, label: &str, max_share: f64) -> Result<()> {
        let Self { rows, filtered, blank, skipped, .. } = *self;
        if rows == 0 && filtered > 0 {
            let found = self.mismatches.iter().map(|(field, value)| match value {
                Some(value) => format!("`{field}: {value:.60}`"),
                None => format!("no `{field}`"),
            });
            let found = found.collect::<Vec<_>>().join(", ");
            refuse!("`where` and `where_not` leave none of the {filtered} rows of {label}; they have {found}");
        } else if rows == 0 {
            refuse!("{label} has no rows");
        } else if self.kept == 0 {
            let counts = [(blank, "without text"), (skipped, "skipped by a handler or a weight of 0")];
            let others = counts.iter().filter(|(count, _)| *count > 0).map(|(count, why)| format!("\n  {count} {why}"));
            refuse!("nothing is left of the {rows} rows of {label}:{}{}", self.causes(), others.collect::<String>());
        }
        self.check_share(label, max_share)
    }

    pub fn check_share(&self, label: &str, max_share: f64) -> Result<()> {
        let (count, rows) = (self.unusable.len(), self.unusable.len() + self.kept);
        let share = count as f64 / rows as f64;
        // One bad row does not stop a small data set, unless none is allowed.
        if (count > 1 || max_share == 0.0) && share > max_share {
            refuse!(
                "{count} of the {rows} rows read for {label} cannot be learned whole, which is more than \
                 max_skipped_rows ({max_share}) allows:{}\n  To go on without them, set max_skipped_rows to {}",
                self.causes(),
                (share * 1000.0).ceil() / 1000.0
            );
        }
        Ok(())
    }

    /// Says what was left out.
    pub fn report(&self, label: &str, limit: usize) {
        let Self { rows, filtered, skipped, truncated, .. } = *self;
        if filtered > 0 {
            tracing::info!("Took {rows} of the {} rows read for {label}", rows + filtered);
        }
        if skipped > 0 {
            tracing::info!("Skipped {skipped} of the {rows} rows of {label}, as a handler or their weight asks");
        }
        if !self.unusable.is_empty() {
            tracing::warn!("Left out {} of the {rows} rows of {label}:{}", self.unusable.len(), self.causes());
        }
        if truncated > 0 {
            tracing::warn!("Cut {truncated} of the {rows} rows of {label} to {limit} tokens, as max_seq_length asks");
        }
    }

    /// A line for each cause, with one of its rows: the longest, where length is the cause.
    fn causes(&self) -> String {
        let mut groups = BTreeMap::<Cause, (usize, &(Place, Unusable))>::new();
        for row @ (_, Unusable { cause, tokens, .. }) in &self.unusable {
            let (count, shown) = groups.entry(*cause).or_insert((0, row));
            *count += 1;
            if *tokens > shown.1.tokens {
                *shown = row;
            }
        }
        groups.into_iter().fold(String::new(), |mut text, (cause, (count, (place, unusable)))| {
            let others = if count > 1 { format!(" (and {} more like it)", count - 1) } else { String::new() };
            _ = write!(text, "\n  {place}: {unusable}{others}; {}", cause.remedy());
            text
        })
    }
}
