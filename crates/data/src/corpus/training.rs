//! A job's training examples.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use flashover_files::refuse;

use super::online::OnlineData;
use super::store::{Counts, Store, stored};
use crate::example::{Examples, Source};

/// Streamed examples are shuffled among this many neighbours.
pub(crate) const STREAM_WINDOW: usize = 4096;

/// The training examples, stored or streamed. Clones share them.
#[derive(Clone)]
pub struct TrainingData {
    pub(crate) origin: Origin,
    pub(crate) fingerprint: u128,
    pub(crate) sources: Vec<(String, Counts)>,
    pub(crate) online: Option<OnlineData>,
    pub(crate) repeats: usize,
    /// An epoch has a multiple of so many examples, and leaves out the rest.
    pub(crate) epoch_multiple: usize,
    pub(crate) longest_allowed: usize,
    pub(crate) added_tokens: BTreeSet<u32>,
}

#[derive(Clone)]
pub(crate) enum Origin {
    Stored(Arc<Store>),
    Streamed { source: Source, max_steps: usize, max_tokens: usize },
}

impl TrainingData {
    /// `None` for streamed data, which is not read ahead.
    pub fn counts(&self) -> Option<Counts> {
        match &self.origin {
            Origin::Stored(store) => Some(store.counts),
            Origin::Streamed { .. } => None,
        }
    }

    /// How many examples an epoch has, if it is stored. A prompt counts once for each of its answers.
    pub fn examples_in_an_epoch(&self) -> Option<usize> {
        Some(self.counts()?.examples.saturating_mul(self.repeats) / self.epoch_multiple * self.epoch_multiple)
    }

    /// Each data set's name, and what it gives to an epoch before `packing`. The counts of streamed data are zero.
    pub fn sources(&self) -> &[(String, Counts)] {
        &self.sources
    }

    /// The data sets apart, if a plugin is to mix them. All else here then describes them end to end.
    pub fn online(&self) -> Option<&OnlineData> {
        self.online.as_ref()
    }

    /// The tokens of the longest example; for streamed data, `max_seq_length`, or else a guess from its start that a
    /// later example may exceed.
    pub fn longest(&self) -> usize {
        match &self.origin {
            Origin::Stored(store) => store.counts.longest,
            Origin::Streamed { max_tokens, .. } => *max_tokens,
        }
    }

    /// The most tokens that an example may have.
    pub fn longest_allowed(&self) -> usize {
        self.longest_allowed
    }

    /// Changes with any token, label or order, and not with the files' names or formats. For streamed data it covers
    /// the first examples, the files' sizes and how they are mixed.
    pub fn fingerprint(&self) -> String {
        format!("v1-{:032x}", self.fingerprint)
    }

    /// The tokenizer's added tokens that occur in it, such as those of a chat template; for streamed data, in its start.
    pub fn added_tokens(&self) -> &BTreeSet<u32> {
        &self.added_tokens
    }

    /// Ends each epoch with its last full batch that parts no prompt's answers.
    pub(crate) fn keep_whole_batches(&mut self, batch_size: usize) -> anyhow::Result<()> {
        self.epoch_multiple =
            (1..=self.repeats).map(|it| it * batch_size).find(|it| it % self.repeats == 0).unwrap_or(1);
        match self.examples_in_an_epoch().filter(|_| self.online.is_none()) {
            None => refuse!(
                "dataloader_drop_last needs epochs of a known length, which streams and online mixing lack; remove it"
            ),
            Some(0) => {
                refuse!("dataloader_drop_last leaves nothing of data with less than a batch; lower the batch size")
            }
            Some(_) => Ok(()),
        }
    }

    /// Notes which of `candidates`, which ascend, it has.
    pub(crate) fn find_added_tokens(&mut self, candidates: &[u32]) -> anyhow::Result<()> {
        let mut is_used = vec![false; candidates.last().map_or(0, |&highest| highest as usize + 1)];
        for example in self.in_order().take(self.counts().map_or(STREAM_WINDOW, |counts| counts.examples)) {
            for &id in example?.ids() {
                is_used.get_mut(id as usize).into_iter().for_each(|is_used| *is_used = true);
            }
        }
        self.added_tokens.extend(candidates.iter().filter(|&&id| is_used[id as usize]));
        Ok(())
    }

    /// The last target that is not `blank`, if nearly all of the first examples have the same one.
    pub(crate) fn closing_token(&self, is_blank: impl Fn(u32) -> bool) -> anyhow::Result<Option<u32>> {
        let (mut counts, mut all) = (BTreeMap::<u32, usize>::new(), 0);
        for example in self.in_order().take(STREAM_WINDOW) {
            let example = example?;
            let targets = example.labels().iter().filter_map(|&label| u32::try_from(label).ok());
            let mut from_the_end = targets.rev().filter(|&id| !is_blank(id));
            // A lone target is the answer itself.
            if let (Some(last), Some(_)) = (from_the_end.next(), from_the_end.next()) {
                *counts.entry(last).or_default() += 1;
            }
            all += 1;
        }
        // A length limit may have cut a few.
        Ok(counts.into_iter().find(|&(_, count)| 4 * count >= 3 * all).map(|(id, _)| id))
    }

    /// One pass, in the order of the files.
    pub(crate) fn in_order(&self) -> Examples {
        match &self.origin {
            Origin::Stored(store) => stored(store, 0..store.counts.examples),
            Origin::Streamed { source, .. } => source(),
        }
    }
}
