//! Storing, mixing and packing.

pub(crate) mod assembly;
pub(crate) mod config;
pub(crate) mod dataset;
pub(crate) mod export;
pub(crate) mod handlers;
pub(crate) mod mixing;
pub(crate) mod online;
pub(crate) mod packing;
pub(crate) mod plain_text;
pub(crate) mod plan;
pub(crate) mod portion;
pub(crate) mod prepare;
pub(crate) mod preview;
pub(crate) mod store;
pub(crate) mod training;
