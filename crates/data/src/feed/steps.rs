//! The training data as optimizer steps.

use std::iter::Peekable;
use std::sync::Arc;

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::Xxh3;

use crate::corpus::packing::next_window;
use crate::corpus::store::stored;
use crate::corpus::training::{Origin, STREAM_WINDOW, TrainingData};
use crate::example::{Example, Examples, MicroBatch};
use crate::feed::sampling::Sampling;

/// How many examples an optimizer step takes.
#[derive(Clone, Copy, Debug)]
pub struct StepSize {
    batch_size: usize,
    accumulation: usize,
}

impl StepSize {
    /// `accumulation` micro-batches of `batch_size` examples, on all ranks together. Zero counts as one.
    pub fn new(batch_size: usize, accumulation: usize) -> Self {
        Self { batch_size: batch_size.max(1), accumulation: accumulation.max(1) }
    }

    /// How many examples that is.
    pub fn examples(self) -> usize {
        self.batch_size.saturating_mul(self.accumulation)
    }
}

/// The examples of one optimizer step. An epoch's last step takes what is left, so it may have fewer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// None is empty.
    pub micro_batches: Vec<MicroBatch>,
    /// Epochs done after this step. A stream's length is unknown, so within a pass it advances by `1 / max_steps`.
    pub epoch: f64,
    /// Whether the next step starts a new epoch.
    pub ends_epoch: bool,
    /// For streamed data, a fingerprint of every example up to here. A run may resume on any files that give the same.
    pub stream_fingerprint: Option<String>,
}

impl Step {
    /// Step `number`, from one, of a run that chooses its own `examples`, of which there is at least one.
    pub fn of(examples: Vec<Example>, size: StepSize, number: usize, steps_per_epoch: usize) -> Self {
        let mut examples = examples.into_iter();
        let micro_batches = std::iter::repeat_with(|| Vec::from_iter(examples.by_ref().take(size.batch_size)));
        Self {
            micro_batches: micro_batches.take_while(|micro_batch| !micro_batch.is_empty()).collect(),
            epoch: number as f64 / steps_per_epoch as f64,
            ends_epoch: number.is_multiple_of(steps_per_epoch),
            stream_fingerprint: None,
        }
    }

    /// How many examples it has, on all ranks together; a packed row is one.
    pub fn example_count(&self) -> usize {
        self.micro_batches.iter().map(Vec::len).sum()
    }

    /// How many tokens they have.
    pub fn token_count(&self) -> usize {
        self.micro_batches.iter().flatten().map(Example::token_count).sum()
    }

    /// How many of those are targets, which is what the step's loss is divided by.
    pub fn target_count(&self) -> usize {
        self.micro_batches.iter().flatten().map(Example::target_count).sum()
    }
}

impl TrainingData {
    /// The last, partial step included. `None` for streamed data.
    pub fn steps_per_epoch(&self, size: StepSize) -> Option<usize> {
        Some(self.examples_in_an_epoch()?.div_ceil(size.examples()))
    }

    /// The steps that follow the first `steps_done`, without end. Stored data starts there at once; a stream reads its
    /// way there when the first step is asked for.
    pub fn steps(&self, size: StepSize, sampling: Arc<dyn Sampling>, steps_done: usize) -> Steps {
        let (epoch, step, to_skip) = match self.steps_per_epoch(size) {
            Some(per_epoch) => (steps_done / per_epoch, steps_done % per_epoch, 0),
            None => (0, 0, steps_done),
        };
        let read = self.counts().is_none().then(Xxh3::new);
        Steps {
            origin: self.origin.clone(),
            repeats: self.repeats,
            in_an_epoch: self.examples_in_an_epoch().unwrap_or(usize::MAX),
            size,
            sampling,
            examples: None,
            epoch,
            step,
            to_skip,
            read,
        }
    }
}

/// Optimizer steps, epoch after epoch. Stop at the first error.
pub struct Steps {
    origin: Origin,
    /// How often each example follows itself.
    repeats: usize,
    /// The examples that an epoch takes.
    in_an_epoch: usize,
    size: StepSize,
    sampling: Arc<dyn Sampling>,
    /// The rest of the current epoch, once it has started.
    examples: Option<Peekable<Examples>>,
    epoch: usize,
    /// Steps done in this epoch.
    step: usize,
    to_skip: usize,
    /// Of a stream's examples so far.
    read: Option<Xxh3>,
}

impl Steps {
    /// Reads a stream's way to the first step, and gives the [`Step::stream_fingerprint`] of the step before it.
    pub fn catch_up(&mut self) -> Result<Option<String>> {
        (0..std::mem::take(&mut self.to_skip)).try_for_each(|_| self.next_step().map(drop))?;
        Ok(self.stream_fingerprint())
    }

    fn stream_fingerprint(&self) -> Option<String> {
        self.read.as_ref().map(|read| format!("stream-{:032x}", read.digest128()))
    }

    fn rest_of_epoch(&self) -> Result<Examples> {
        let (sampling, epoch, repeats) = (self.sampling.clone(), self.epoch as u64, self.repeats);
        let repeated = move |order: Vec<usize>| order.into_iter().flat_map(move |it| std::iter::repeat_n(it, repeats));
        match &self.origin {
            Origin::Stored(store) => {
                let order = checked_order(&*sampling, store.counts.examples, epoch)?;
                Ok(stored(store, repeated(order).take(self.in_an_epoch).skip(self.step * self.size.examples())))
            }
            Origin::Streamed { source, .. } => {
                let mut examples = source().fuse();
                let windows = (epoch << 32..).map_while(move |round| {
                    let ordered = |window: Vec<Example>| {
                        let order = checked_order(&*sampling, window.len(), round)?;
                        Ok(repeated(order).map(|number| Ok(window[number].clone())).collect())
                    };
                    let window = next_window(&mut examples, STREAM_WINDOW).transpose()?;
                    Some(window.and_then(ordered).unwrap_or_else(|error| vec![Err(error)]))
                });
                Ok(Box::new(windows.flatten()))
            }
        }
    }

    fn next_step(&mut self) -> Result<Step> {
        let mut examples = self.examples.take().map_or_else(|| self.rest_of_epoch().map(Iterator::peekable), Ok)?;
        let mut micro_batches: Vec<MicroBatch> = Vec::new();
        while micro_batches.len() < self.size.accumulation && examples.peek().is_some() {
            micro_batches.push(examples.by_ref().take(self.size.batch_size).collect::<Result<_>>()?);
        }
        if let Some(read) = &mut self.read {
            for sequence in micro_batches.iter().flatten().flat_map(Example::sequences) {
                read.update(bytemuck::cast_slice(sequence.ids));
                read.update(bytemuck::cast_slice(sequence.labels));
            }
        }
        let ends_epoch = examples.peek().is_none();
        if ends_epoch {
            (self.epoch, self.step) = (self.epoch + 1, 0);
        } else {
            (self.examples, self.step) = (Some(examples), self.step + 1);
        }
        // As in transformers, the share of an epoch is that of its micro-batches.
        let share = match &self.origin {
            Origin::Stored(_) => {
                (self.step * self.size.accumulation) as f64 / self.in_an_epoch.div_ceil(self.size.batch_size) as f64
            }
            Origin::Streamed { max_steps, .. } => self.step as f64 / *max_steps as f64,
        };
        Ok(Step {
            micro_batches,
            epoch: self.epoch as f64 + share,
            ends_epoch,
            stream_fingerprint: self.stream_fingerprint(),
        })
    }
}

impl Iterator for Steps {
    type Item = Result<Step>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.catch_up().and_then(|_| self.next_step()))
    }
}

fn checked_order(sampling: &dyn Sampling, count: usize, round: u64) -> Result<Vec<usize>> {
    let order = sampling.order(count, round);
    let is_valid = order.len() == count && order.iter().all(|&number| number < count);
    ensure!(is_valid, "the sampling plugin must give {count} indices below {count}");
    Ok(order)
}
