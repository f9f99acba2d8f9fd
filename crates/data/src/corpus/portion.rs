//! One data set's training and validation examples: its split, its rows if it is plain text, and its caps.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use flashover_files::{mistake, refuse};

use crate::corpus::config::Limits;
use crate::corpus::dataset::{Dataset, Source};
use crate::corpus::plain_text::{rows, tokens_in};
use crate::corpus::plan::Use;
use crate::corpus::store::Store;
use crate::corpus::training::stored;
use crate::random::Generator;

/// Either is to be read only if its fraction is above zero.
pub(crate) struct Portions {
    pub training: Source,
    pub validation: Source,
}

impl Portions {
    /// The split comes first, so that what is held out depends on neither the caps nor `max_seq_length`.
    pub fn new(dataset: &Arc<Dataset>, used_as: &Use, seed: u64, scratch: Option<&Path>) -> Result<Self> {
        let Self { mut training, mut validation } = match used_as.fractions.is_whole() {
            true => Self { training: dataset.source(), validation: dataset.source() },
            false => Self::split(dataset, used_as, seed, scratch)?,
        };
        let Limits { examples, mut tokens, validation_examples, .. } = used_as.limits;
        if dataset.recipe.plain_text.is_some() {
            let (width, eos) = (dataset.forms.encoder.max_tokens, dataset.forms.encoder.eos_id()?);
            if let Some(tokens) = tokens.take() {
                training = tokens_in(training, 0..tokens);
            }
            (training, validation) = (rows(training, width, eos), rows(validation, width, eos));
        }
        Ok(Self {
            training: capped(training, examples, tokens, format!("{} for training", dataset.label)),
            validation: capped(validation, validation_examples, None, format!("{} for validation", dataset.label)),
        })
    }

    fn split(dataset: &Arc<Dataset>, used_as: &Use, seed: u64, scratch: Option<&Path>) -> Result<Self> {
        let store = Arc::new(Store::collect(dataset.source()(), scratch)?);
        let (label, is_plain_text) = (&dataset.label, dataset.recipe.plain_text.is_some());
        if dataset.has_document_files() && used_as.shuffle == Some(true) {
            tracing::warn!("{label} is not shuffled for its split: text files hold out their end");
        }
        let shuffles = used_as.shuffle.unwrap_or(true) && !dataset.has_document_files();
        let by_tokens = is_plain_text && !shuffles;
        let (count, unit) =
            if by_tokens { (store.counts.tokens, "tokens") } else { (store.counts.examples, "examples") };
        let (train_size, validation_size) = used_as.fractions.sizes(count);
        if train_size == 0 && used_as.fractions.train > 0.0 {
            let remedy = if is_plain_text && shuffles { "; `shuffle: false` would split it by tokens" } else { "" };
            refuse!("the `split` of {label} leaves none of its {count} {unit} for training{remedy}");
        }
        let order: Option<Arc<[usize]>> = shuffles.then(|| Generator::splitting(seed).permutation(count).into());
        let part = |range: Range<usize>| -> Source {
            if by_tokens {
                return tokens_in(all_of(store.clone()), range);
            }
            let (store, order) = (store.clone(), order.clone());
            Arc::new(move || {
                let order = order.clone();
                stored(&store, range.clone().map(move |at| order.as_ref().map_or(at, |order| order[at])))
            })
        };
        Ok(Self { training: part(0..train_size), validation: part(train_size..train_size + validation_size) })
    }
}

pub(crate) fn all_of(store: Arc<Store>) -> Source {
    Arc::new(move || stored(&store, 0..store.counts.examples))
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
