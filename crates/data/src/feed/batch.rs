//! What one forward pass reads, and the slot that makes it from a step's examples.

use crate::example::{Example, IGNORED, MicroBatch, Sequence};

/// Padding is told by position, so any id in the vocabulary will do.
const PADDING_ID: u32 = 0;

/// The tokens of one forward pass, flat: `T` rows in all, of which `N` predict a target.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// `[T]` token ids.
    pub ids: Vec<u32>,
    /// The row where each sequence starts, then `T`. Positions restart and attention stops at each.
    pub bounds: Vec<usize>,
    /// `[T]`: whether the row is padding. Padding only ever ends a sequence, so causal attention hides it.
    pub padding: Vec<bool>,
    /// `[N]` rows whose output is scored, ascending. The last token of a sequence is never one.
    pub target_rows: Vec<usize>,
    /// `[N]`: the token that each of `target_rows` should predict.
    pub target_ids: Vec<u32>,
    /// `[N]`: the number of each target's sequence in its step, where an objective has numbered them.
    pub target_sequences: Vec<usize>,
}

impl Batch {
    /// The sequences end to end, with no padding.
    pub fn flattened<'a>(sequences: impl IntoIterator<Item = Sequence<'a>>) -> Self {
        let mut batch = Self::empty();
        sequences.into_iter().for_each(|sequence| batch.push(sequence));
        batch
    }

    /// Each example padded on the right to the longest of them.
    pub fn padded(examples: &[Example]) -> Self {
        let width = examples.iter().map(Example::token_count).max().unwrap_or(0);
        let mut batch = Self::empty();
        for example in examples.iter().filter(|example| example.token_count() > 0) {
            let end = batch.ids.len() + width;
            example.sequences().for_each(|sequence| batch.push(sequence));
            batch.ids.resize(end, PADDING_ID);
            batch.padding.resize(end, true);
            batch.bounds.pop();
            batch.bounds.push(end);
        }
        batch
    }

    /// What one of so many `ranks` that share it takes: as many rows as each other one, with the targets among them. The
    /// bounds stay those of the whole batch, and any rows past the last are padding.
    pub fn part(&self, rank: usize, ranks: usize) -> Self {
        let each = self.ids.len().div_ceil(ranks);
        let rows = rank * each..(rank + 1) * each;
        let [first, end] = [rows.start, rows.end].map(|bound| self.target_rows.partition_point(|&row| row < bound));
        Self {
            ids: rows.clone().map(|row| self.ids.get(row).copied().unwrap_or(PADDING_ID)).collect(),
            bounds: self.bounds.clone(),
            padding: rows.clone().map(|row| self.padding.get(row).copied().unwrap_or(true)).collect(),
            target_rows: self.target_rows[first..end].iter().map(|row| row - rows.start).collect(),
            target_ids: self.target_ids[first..end].to_vec(),
            target_sequences: self.target_sequences[first..end].to_vec(),
        }
    }

    /// How many tokens are not padding.
    pub fn real_tokens(&self) -> usize {
        self.padding.iter().filter(|&&padding| !padding).count()
    }

    fn empty() -> Self {
        let (ids, padding, target_rows, target_ids, target_sequences) = Default::default();
        Self { ids, bounds: vec![0], padding, target_rows, target_ids, target_sequences }
    }

    fn push(&mut self, sequence: Sequence<'_>) {
        if sequence.ids.is_empty() {
            return;
        }
        for (row, &label) in (self.ids.len()..).zip(sequence.labels.iter().skip(1)) {
            if label != IGNORED {
                self.target_rows.push(row);
                self.target_ids.push(label as u32);
                self.target_sequences.push(sequence.number);
            }
        }
        self.ids.extend_from_slice(sequence.ids);
        self.padding.resize(self.ids.len(), false);
        self.bounds.push(self.ids.len());
    }
}

/// What a [`Batching`] has to respect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchLimits {
    /// The most tokens that fit in one forward pass. A longer sequence still gets a batch of its own.
    pub token_budget: usize,
    /// Whether each micro-batch must become exactly one batch, because the loss depends on what shares a batch (the
    /// router's balance loss does). It overrides the budget.
    pub keep_micro_batches: bool,
}

impl BatchLimits {
    /// Limits with these two values.
    pub fn new(token_budget: usize, keep_micro_batches: bool) -> Self {
        Self { token_budget, keep_micro_batches }
    }
}

/// The slot that turns the examples of one optimizer step into forward passes.
pub trait Batching: Send + Sync {
    /// Every sequence of `micro_batches` is in exactly one of the batches returned.
    fn batches(&self, micro_batches: &[MicroBatch], limits: BatchLimits) -> Vec<Batch>;
}

/// The plain batching: one right-padded batch for each micro-batch, as the job states them, whatever the budget.
#[derive(Clone, Copy, Debug, Default)]
pub struct PaddedBatching;

impl Batching for PaddedBatching {
    fn batches(&self, micro_batches: &[MicroBatch], _limits: BatchLimits) -> Vec<Batch> {
        micro_batches.iter().map(|examples| Batch::padded(examples)).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn all_targets(ids: &[u32]) -> Example {
        Example::new(ids.to_vec(), ids.iter().map(|&id| id as i32).collect())
    }

    #[test]
    fn an_end_token_with_the_padding_id_is_still_a_target() {
        let batch = Batch::padded(&[all_targets(&[5, 6, 0]), all_targets(&[5, 0])]);
        assert_eq!(batch.ids, [5, 6, 0, 5, 0, 0]);
        assert_eq!(batch.bounds, [0, 3, 6]);
        assert_eq!(batch.padding, [false, false, false, false, false, true]);
        assert_eq!((batch.target_rows, batch.target_ids), (vec![0, 1, 3], vec![6, 0, 0]));
    }

    #[test]
    fn packed_examples_stay_apart_and_do_not_predict_each_other() {
        let row = Example::packed([all_targets(&[1, 2, 3]), all_targets(&[4, 5, 6, 7])]);
        assert_eq!(row.target_count(), 5);
        for batch in [Batch::flattened(row.sequences()), Batch::padded(std::slice::from_ref(&row))] {
            assert_eq!(batch.bounds, [0, 3, 7]);
            assert_eq!((batch.target_rows, batch.target_ids), (vec![0, 1, 3, 4, 5], vec![2, 3, 5, 6, 7]));
        }
    }

    /// Each target with all the tokens that it may attend to.
    fn predictions(batch: &Batch) -> Vec<(Vec<u32>, u32)> {
        let start = |row| batch.bounds[batch.bounds.partition_point(|&bound| bound <= row) - 1];
        let contexts = batch.target_rows.iter().map(|&row| batch.ids[start(row)..=row].to_vec());
        contexts.zip(batch.target_ids.iter().copied()).collect()
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn padding_and_packing_ask_for_the_same_predictions(
            rows in prop::collection::vec(prop::collection::vec((0u32..9, any::<bool>()), 1..9), 1..9),
            per_pack in 1usize..4,
        ) {
            let mut expected = Vec::new();
            let mut examples = Vec::new();
            for row in &rows {
                let ids: Vec<u32> = row.iter().map(|token| token.0).collect();
                expected.extend((1..row.len()).filter(|&at| row[at].1).map(|at| (ids[..at].to_vec(), ids[at])));
                let labels = row.iter().map(|&(id, target)| if target { id as i32 } else { IGNORED });
                examples.push(Example::new(ids, labels.collect()));
            }
            let packs: Vec<_> = examples.chunks(per_pack).map(|pack| Example::packed(pack.to_vec())).collect();
            let flat = Batch::flattened(packs.iter().flat_map(Example::sequences));
            for batch in [Batch::padded(&examples), Batch::padded(&packs), flat] {
                prop_assert_eq!(&predictions(&batch), &expected);
                prop_assert_eq!(batch.real_tokens(), rows.iter().map(Vec::len).sum::<usize>());
            }
        }
    }
}
