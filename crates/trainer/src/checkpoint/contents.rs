//! What a checkpoint holds beside the Hugging Face model, and the way back from it.
//!
//! It lies in a folder of its own, because servers load every safetensors file beside a config.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use flashover_backend::{AdamW, Moment, Parameter};
use flashover_files::write_atomically;
use flashover_model::{Model, SaveOptions, TensorWriter};
use serde::{Deserialize, Serialize};

use super::journal::Mark;
use crate::state::RunState;

pub(super) const STATE_FILE: &str = "resume/state.json";
const EXACT_WEIGHTS_FILE: &str = "resume/exact_weights.safetensors";
pub(super) const MOMENTS_FILES: [(Moment, &str); 2] =
    [(Moment::First, "resume/first_moments.safetensors"), (Moment::Second, "resume/second_moments.safetensors")];

/// `resume/state.json`.
#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    /// The parameters that the saved model rounds, and `exact_weights.safetensors` holds.
    pub(super) exact_weights: Vec<String>,
    /// With only the end of its log.
    pub(super) run: RunState,
    /// The part of the journal that has the rest.
    pub(super) journal: Option<Mark>,
}

impl Saved {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(STATE_FILE);
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        write_atomically(&folder.join(STATE_FILE), serde_json::to_vec(self)?)
    }
}

/// Returns the names for [`Saved::exact_weights`].
pub(super) fn write_tensors(
    writer: &mut TensorWriter,
    folder: &Path,
    model: &Model,
    options: &SaveOptions,
    optimizer: &AdamW,
) -> Result<Vec<String>> {
    model.mesh().world().on_leader(|| crate::folder::create(&folder.join("resume")))?;
    let rounded = model.rounded_by_saving(options);
    if !rounded.is_empty() {
        model.write_tensor_shards(writer, &folder.join(EXACT_WEIGHTS_FILE), &rounded, |at| rounded[at].exact())?;
    }
    for (moment, name) in MOMENTS_FILES {
        model.write_tensor_shards(writer, &folder.join(name), &trained(optimizer), |at| {
            optimizer.moments()[at].get(moment)
        })?;
    }
    Ok(rounded.iter().map(|parameter| parameter.name().to_owned()).collect())
}

/// Reads them back. Any number of ranks may have written them.
pub(super) fn read_tensors(folder: &Path, exact_weights: &[String], model: &Model, optimizer: &AdamW) -> Result<()> {
    let was_rounded = |parameter: &&Parameter| exact_weights.iter().any(|name| name == parameter.name());
    let rounded: Vec<_> = model.updated_parameters().filter(was_rounded).collect();
    if !rounded.is_empty() {
        model.read_tensors(&folder.join(EXACT_WEIGHTS_FILE), &rounded, |at, exact| {
            rounded[at].edit(|weight| weight.assign(&exact))
        })?;
    }
    for (moment, name) in MOMENTS_FILES {
        model.read_tensors(&folder.join(name), &trained(optimizer), |at, read| {
            optimizer.moments()[at].set(moment, &read)
        })?;
    }
    Ok(())
}

fn trained(optimizer: &AdamW) -> Vec<&Parameter> {
    optimizer.moments().iter().map(|moments| &moments.parameter).collect()
}
