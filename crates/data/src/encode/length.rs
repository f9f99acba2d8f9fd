//! How long an example may be, and what becomes of one that is longer.

use anyhow::Result;
use flashover_files::refuse;

use crate::example::{Example, IGNORED};
use crate::forms::Labelled;
use crate::settings::DataSettings;
use crate::unusable::{Cause, Unusable};

/// The rows of packed examples and of plain text, unless the job or the model says otherwise.
const USUAL_WIDTH: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) struct Length {
    /// The job's `max_seq_length`, to which longer sequences are cut.
    written: Option<usize>,
    positions: usize,
    /// The tokens of a row of packed examples or of plain text.
    pub width: usize,
}

/// What one row of a file gives.
#[derive(Default)]
pub(crate) struct Kept {
    pub examples: Vec<Example>,
    pub is_truncated: bool,
}

/// The tokens of a row's longest sequence, or as many as were counted.
pub(crate) struct Measured {
    pub tokens: usize,
    pub is_exact: bool,
}

impl Length {
    /// `tokenizer_length` is its `model_max_length`.
    pub fn new(settings: &DataSettings, tokenizer_length: usize) -> Result<Self> {
        let (written, positions) = (settings.max_seq_length, settings.model_positions);
        if let Some(length) = written.filter(|&length| length < 2) {
            refuse!("max_seq_length is {length}; it must be at least 2, as one token predicts the next");
        }
        Ok(Self { written, positions, width: written.unwrap_or(USUAL_WIDTH.min(positions).min(tokenizer_length)) })
    }

    /// The most tokens that a sequence may have.
    pub fn limit(self) -> usize {
        self.written.map_or(self.positions, |written| written.min(self.positions))
    }

    /// The most that an example, which may be packed, may have.
    pub fn longest_example(self) -> usize {
        self.limit().max(self.width)
    }

    /// Refuses a sequence that `max_seq_length` lets through and the model has no positions for.
    pub fn check_positions(self, tokens: usize) -> Result<()> {
        match self.written.filter(|&written| written.min(tokens) > self.positions) {
            Some(written) => refuse!(
                "max_seq_length is {written}, and the data needs more than the model's {0} positions \
                 (max_position_embeddings); lower it to {0}, or leave it unset",
                self.positions
            ),
            None => Ok(()),
        }
    }

    /// One example of `sequences`, or one of each if they do not fit in `room` tokens together. `measure` tells their whole length,
    /// since a long one may have been tokenized only as far as needed.
    pub fn fit(
        self,
        sequences: Vec<Labelled>,
        room: usize,
        measure: impl FnOnce() -> Result<Measured>,
    ) -> Result<Kept> {
        let limit = self.limit();
        let longest = sequences.iter().map(|sequence| sequence.ids.len()).max().unwrap_or(0);
        self.check_positions(longest)?;
        let is_truncated = longest > limit;
        let too_long = |cause, but: String| {
            let (tokens, bound) = measure().map(|it| (it.tokens, if it.is_exact { "" } else { "at least " }))?;
            Err(Unusable { cause, detail: format!("it has {bound}{tokens} tokens, and {but}"), tokens }.into())
        };
        if is_truncated && self.written.is_none() {
            return too_long(Cause::LongerThanModel, format!("the model has {limit} positions"));
        }
        let cut = |Labelled { ids, labels }: Labelled| {
            let ids = ids.iter().take(limit).map(|&id| id as u32).collect();
            Example::new(ids, labels.iter().take(limit).map(|&label| label as i32).collect())
        };
        let mut examples: Vec<_> = sequences.into_iter().filter(|it| !it.ids.is_empty()).map(cut).collect();
        if examples.len() > 1 && examples.iter().map(Example::token_count).sum::<usize>() <= room {
            examples = vec![Example::packed(examples)];
        }
        examples.retain(|example| example.labels().iter().any(|&label| label != IGNORED));
        match (examples.is_empty(), is_truncated) {
            (false, _) => Ok(Kept { examples, is_truncated }),
            (true, true) => too_long(Cause::CutBeforeTargets, format!("no target in the first {limit}")),
            (true, false) => Err(Cause::NoTargets.because("none of its tokens is a target")),
        }
    }
}
