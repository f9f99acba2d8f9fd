//! Files to text to tokens and labels to batches, for Flashover.

mod batch;
mod example;
mod random;
mod sampling;
mod settings;
#[cfg(test)]
mod testing;

pub use batch::{Batch, BatchLimits, Batching, PaddedBatching};
pub use example::{Example, IGNORED, MicroBatch, Sequence};
pub use sampling::{RandomSampling, Sampling, SequentialSampling};
pub use settings::{DataSettings, TemplateDate};
