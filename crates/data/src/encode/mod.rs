//! A sample to tokens and targets.

pub(crate) mod chat;
pub(crate) mod encoder;
pub(crate) mod forms;
pub(crate) mod masking;
pub(crate) mod tokenizer;
