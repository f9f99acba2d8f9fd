//! What a model has beside its decoder, such as a vision tower. It is saved as it was read.

use std::sync::Arc;

use anyhow::Result;
use flashover_files::hub::Repository;
use flashover_files::read_document;
use serde_json::{Map, Value};

use super::{TensorFiles, read_generation_config};
use crate::config::Config;

/// A server does not load a multimodal model without these.
pub const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];

#[derive(Clone)]
pub(crate) struct Carried {
    pub(crate) files: Arc<TensorFiles>,
    /// The names of those in `files`.
    pub(crate) tensors: Vec<String>,
    pub(crate) processor_files: Vec<(&'static str, Value)>,
    pub(crate) generation_config: Option<Map<String, Value>>,
}

impl Carried {
    pub(super) fn read(repository: &Repository, config: &Config, files: Arc<TensorFiles>) -> Result<Self> {
        let (mut tensors, mut processor_files) = (files.names(), Vec::new());
        tensors.retain(|name| config.blueprint.carries(name));
        for name in PROCESSOR_FILES.into_iter().filter(|_| config.is_multimodal()) {
            for path in repository.fetch(|file| file == name)? {
                processor_files.push((name, read_document(&path)?));
            }
        }
        Ok(Self { files, tensors, processor_files, generation_config: read_generation_config(repository)? })
    }
}
