//! Weights in and out of files.

mod adapter;
mod average;
mod checkpoint;
mod companions;
mod pickled;
mod precision;
mod reader;
mod record;
mod rounding;
mod save;
mod together;
mod writer;

pub use checkpoint::Checkpoint;
pub(crate) use companions::{eos_ids_of, read_generation_config};
pub use precision::Precision;
pub use reader::RawTensor;
pub(crate) use reader::TensorFiles;
pub(crate) use record::Record;
pub use record::{RECORD_FILE, fingerprint, hash_samples};
pub use save::{SaveOptions, is_weights_file};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";

/// How many values move at a time, which bounds the memory that a conversion takes.
const CHUNK: usize = 1 << 24;

/// Cuts a range of values into chunks.
fn chunks(range: std::ops::Range<usize>) -> impl Iterator<Item = std::ops::Range<usize>> {
    range.clone().step_by(CHUNK).map(move |start| start..range.end.min(start + CHUNK))
}

/// `values` of these sizes with their axes in the reverse order.
pub(crate) fn reverse_axes(values: &[f32], [first, middle, last]: [usize; 3]) -> Vec<f32> {
    (0..values.len())
        .map(|at| values[(at % first * middle + at / first % middle) * last + at / (first * middle)])
        .collect()
}
