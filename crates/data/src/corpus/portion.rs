//! One data set's training and validation examples: its split, its rows if it is plain text, and its caps.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use flashover_files::{mistake, refuse};

use super::config::Limits;
use super::dataset::Dataset;
use super::pass::{Pass, source_of};
use super::plain_text::{rows, tokens_in};
use super::plan::Use;
use super::store::{Counts, Store, all_of, stored};
use crate::example::Source;
use crate::random::Generator;

/// Either is to be read only if its fraction is above zero.
pub(crate) struct Portions {
    pub training: Portion,
    pub validation: Portion,
}

pub(crate) struct Portion {
    pub source: Source,
    dataset: Arc<Dataset>,
    /// Its rows that were dropped and cut, if it has only some of the data set's.
    losses: Option<[usize; 2]>,
}

impl Portion {
    fn whole(dataset: &Arc<Dataset>) -> Self {
        Self { source: source_of(dataset), dataset: dataset.clone(), losses: None }
    }

    pub fn label(&self) -> &str {
        &self.dataset.label
    }

    pub fn file_sizes(&self) -> impl Iterator<Item = u64> {
        self.dataset.files.iter().map(|file| file.bytes)
    }

    /// Once it has been read.
    pub fn add_losses_to(&self, counts: &mut Counts) {
        let tally = self.dataset.tally();
        let [dropped, truncated] = self.losses.unwrap_or([tally.dropped(), tally.truncated]);
        counts.dropped += dropped;
        counts.truncated += truncated;
    }
}

impl Portions {
    /// The split comes first, so that what is held out depends on neither the caps nor `max_seq_length`.
    pub fn new(dataset: &Arc<Dataset>, used_as: &Use, seed: u64, scratch: Option<&Path>) -> Result<Self> {
        let mut portions = match used_as.fractions.is_whole() {
            true => Self { training: Portion::whole(dataset), validation: Portion::whole(dataset) },
            false => Self::split(dataset, used_as, seed, scratch)?,
        };
        let (mut training, mut validation) = (portions.training.source.clone(), portions.validation.source.clone());
        let Limits { examples, mut tokens, validation_examples, .. } = used_as.limits;
        if dataset.is_plain_text() {
            let (length, eos) = (dataset.labeller.encoder.length, dataset.labeller.encoder.eos_id()?);
            if let Some(tokens) = tokens.take() {
                training = tokens_in(training, 0..tokens);
            }
            [training, validation] = [training, validation].map(|source| -> Source {
                let rows = rows(source, length.width, eos);
                Arc::new(move || {
                    Box::new(rows().map(move |row| {
                        let row = row?;
                        row.sequences().try_for_each(|sequence| length.check_positions(sequence.ids.len()))?;
                        Ok(row)
                    }))
                })
            });
        }
        let label = &dataset.label;
        portions.training.source = capped(training, examples, tokens, format!("{label} for training"));
        portions.validation.source = capped(validation, validation_examples, None, format!("{label} for validation"));
        Ok(portions)
    }

    /// Rows are dealt whether or not they give examples, and all the examples of one stay together.
    fn split(dataset: &Arc<Dataset>, used_as: &Use, seed: u64, scratch: Option<&Path>) -> Result<Self> {
        // For each row, the number of its first example; and then the count of them all.
        let (mut starts, mut is_truncated) = (vec![0], Vec::new());
        let examples = Pass::new(dataset.clone()).flat_map(|row| match row {
            Ok(kept) => {
                starts.push(starts[starts.len() - 1] + kept.examples.len());
                is_truncated.push(kept.is_truncated);
                kept.examples.into_iter().map(Ok).collect()
            }
            Err(error) => vec![Err(error)],
        });
        let (store, label) = (Arc::new(Store::collect(examples, scratch)?), &dataset.label);
        if dataset.has_document_files() && used_as.shuffle == Some(true) {
            tracing::info!("{label} is not shuffled for its split: text files hold out their end");
        }
        let shuffles = used_as.shuffle.unwrap_or(true) && !dataset.has_document_files();
        let by_tokens = dataset.is_plain_text() && !shuffles;
        let (count, unit) = if by_tokens { (store.counts.tokens, "tokens") } else { (is_truncated.len(), "rows") };
        let (train_size, validation_size) = used_as.fractions.sizes(count);
        if train_size == 0 && used_as.fractions.train > 0.0 {
            let can_cut = dataset.is_plain_text() && shuffles;
            let remedy = if can_cut { "; in a data_config, `shuffle: false` would split it by tokens" } else { "" };
            refuse!("the split of {label} leaves none of its {count} {unit} for training{remedy}");
        }
        let order = shuffles.then(|| Generator::splitting(seed).permutation(count));
        let part = |range: Range<usize>| {
            if by_tokens {
                let source = tokens_in(all_of(store.clone()), range);
                return Portion { source, dataset: dataset.clone(), losses: Some([0, 0]) };
            }
            let rows = || range.clone().map(|at| order.as_ref().map_or(at, |order| order[at]));
            let dropped = rows().filter(|&row| starts[row] == starts[row + 1]).count();
            let losses = Some([dropped, rows().filter(|&row| is_truncated[row]).count()]);
            let (numbers, store): (Arc<[usize]>, _) =
                (rows().flat_map(|row| starts[row]..starts[row + 1]).collect(), store.clone());
            let source: Source = Arc::new(move || {
                let numbers = numbers.clone();
                stored(&store, (0..numbers.len()).map(move |at| numbers[at]))
            });
            Portion { source, dataset: dataset.clone(), losses }
        };
        Ok(Self { training: part(0..train_size), validation: part(train_size..train_size + validation_size) })
    }
}

/// The first whole examples within both caps, of which there must be one. Nothing after them is read.
fn capped(source: Source, examples: Option<usize>, tokens: Option<usize>, what: String) -> Source {
    Arc::new(move || {
        let mut room = tokens.unwrap_or(usize::MAX);
        let within = source().take(examples.unwrap_or(usize::MAX)).take_while(move |example| {
            let left = room.checked_sub(example.as_ref().map_or(0, |example| example.token_count()));
            left.map(|left| room = left).is_some()
        });
        let (mut within, mut is_first, what) = (within.fuse(), true, what.clone());
        Box::new(std::iter::from_fn(move || match (within.next(), std::mem::take(&mut is_first)) {
            (None, true) => Some(Err(mistake!("no example is left of {what}; see its `split` and `max_tokens`"))),
            (example, _) => example,
        }))
    })
}
