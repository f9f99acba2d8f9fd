//! Files to text to tokens and labels to batches, for Flashover. It knows nothing of tensors.
//!
//! [`prepare`] takes a job's [`DataSettings`] through these stages:
//!
//! 1. `plan` and `locate` find the files, and `read` cuts them into rows;
//! 2. `filter`, `handlers` and `forms` turn each row into an [`Example`], on all cores (`dataset`);
//! 3. `portion` splits and caps each data set, and has `plain_text` cut into rows;
//! 4. `assembly` combines them by `mixing` and `packing`, and `store` keeps them, unless they are streamed.
//!
//! [`TrainingData::steps`] then orders them with a [`Sampling`], a [`Dealing`] shares each step out among the ranks,
//! and a [`Batching`] makes each share's [`Batch`]es.

mod assembly;
mod batch;
mod chat;
mod config;
mod dataset;
mod dealing;
mod encoder;
mod escapes;
mod example;
mod export;
mod filter;
mod forms;
mod handlers;
mod locate;
mod masking;
mod mixing;
mod online;
mod packing;
mod plain_text;
mod plan;
mod portion;
mod prepare;
mod preview;
mod random;
mod read;
mod row;
mod sampling;
mod settings;
mod steps;
mod store;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use batch::{Batch, BatchLimits, Batching, PaddedBatching};
pub use dealing::{Dealing, RoundRobinDealing, Share};
pub use example::{Example, IGNORED, MicroBatch, Sequence};
pub use online::{OnlineData, Pool};
pub use prepare::{PreparedData, Purpose, ValidationSet, prepare};
pub use sampling::{RandomSampling, Sampling, SequentialSampling};
pub use settings::{DataSettings, TemplateDate};
pub use steps::{Step, StepSize, Steps, TrainingData};
pub use store::Counts;
pub use tokenizer::Tokenizer;
