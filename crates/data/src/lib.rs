//! Files to text to tokens and labels to batches, for Flashover. It knows nothing of tensors.
//!
//! Each folder imports only those above it:
//!
//! | Folder | Its job |
//! |---|---|
//! | `source` | Finds files, on disk or on the Hub, and cuts them into rows |
//! | `forms` | Reads a row as a typed sample, such as a chat. It knows no tokenizer |
//! | `encode` | Turns a sample into tokens and targets, and checks that nothing of it was lost |
//! | `corpus` | Splits, mixes, packs and stores the examples; [`prepare`] is its entry |
//! | `feed` | Orders them with a [`Sampling`], shares each step out with a [`Dealing`], and makes [`Batch`]es |
//!
//! The names that `docs/writing-plugins.md` and its examples show are kept for plugins. The rest is internal.

mod corpus;
mod encode;
mod example;
mod feed;
mod forms;
mod grading;
mod jinja;
mod random;
mod settings;
mod source;
#[cfg(test)]
mod tests;
mod unusable;

pub use corpus::online::{OnlineData, Pool};
pub use corpus::prepare::{PreparedData, ValidationSet, prepare};
pub use corpus::skipped::SkippedRows;
pub use corpus::store::Counts;
pub use corpus::training::TrainingData;
pub use encode::tokenizer::Tokenizer;
pub use example::{Example, IGNORED, MicroBatch, Prompt, Sequence};
pub use feed::batch::{Batch, BatchLimits, Batching, PaddedBatching};
pub use feed::dealing::{Dealing, RoundRobinDealing, Share};
pub use feed::sampling::{RandomSampling, Sampling, SequentialSampling};
pub use feed::steps::{Step, StepSize, Steps};
pub use grading::{Grading, leaves_reasoning_open};
pub use settings::{Answers, DataSettings, Prompting, Purpose, TemplateDate};
