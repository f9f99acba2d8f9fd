//! A sample to tokens and targets: the tokenizer, the chat template, masking, and the check that nothing was lost.

pub(crate) mod chat;
mod document;
pub(crate) mod encoder;
pub(crate) mod length;
pub(crate) mod masking;
mod prompt;
pub(crate) mod sample;
pub(crate) mod tokenizer;
