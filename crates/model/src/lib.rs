//! Flashover's decoder, its model families, and Hugging Face weights in and out.
//!
//! A model is opened in stages, each of which refuses what it can before the next one's slower work:
//! [`ModelSource`] reads the [`Config`], [`Checkpoint`] checks the weight files, and [`Model::load`] loads them.
//!
//! The names that `docs/writing-plugins.md` and its examples show are kept for plugins. The rest is internal.

mod adapter;
mod compute_format;
mod config;
mod decoder;
mod expert_exchange;
mod families;
mod generation;
mod layout;
mod memory;
mod model;
mod openmoe;
mod ops;
mod pass;
mod replicas;
mod sampling;
mod source;
mod spec;
mod tokens;
mod uncertainty;
mod weights;

pub use adapter::{Adapter, LoraOptions, Serving};
pub use config::{AttentionConfig, Config, ExpertsConfig, LayerConfig};
pub use generation::GenerationOptions;
pub use memory::ActivationMemory;
pub use model::{LoadOptions, Model};
pub use ops::check_kernels;
pub use pass::{Batch, PassOptions, PassOutput};
pub use source::ModelSource;
pub use spec::ParameterSpec;
pub use uncertainty::Uncertainty;
pub use weights::{
    Checkpoint, Precision, RECORD_FILE, RawTensor, SaveOptions, fingerprint, hash_samples, is_weights_file,
};
