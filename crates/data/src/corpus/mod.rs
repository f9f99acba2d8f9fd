//! A job's data sets as examples: planned, read, split, mixed, packed and stored.

mod assembly;
mod chat_template;
mod config;
mod dataset;
mod export;
mod handlers;
mod mixing;
pub(crate) mod online;
mod overlap;
pub(crate) mod packing;
mod pass;
mod plain_text;
mod plan;
mod portion;
pub(crate) mod prepare;
pub(crate) mod preview;
pub(crate) mod skipped;
pub(crate) mod store;
mod tally;
pub(crate) mod training;
