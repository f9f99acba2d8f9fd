//! What a checkpoint holds beside the Hugging Face model, and the way back from it.
//!
//! It lies in a folder of its own, because servers load every safetensors file beside a config.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use flashover_backend::{AdamW, Moment, Parameter};
use flashover_files::write_atomically;
use flashover_model::{Model, SaveOptions};
use serde::{Deserialize, Serialize};

use crate::state::RunState;

pub(super) const STATE_FILE: &str = "resume/state.json";
const EXACT_WEIGHTS_FILE: &str = "resume/exact_weights.safetensors";
const MOMENTS_FILES: [(Moment, &str); 2] =
    [(Moment::First, "resume/first_moments.safetensors"), (Moment::Second, "resume/second_moments.safetensors")];

/// `resume/state.json`.
#[derive(Serialize, Deserialize)]
struct Saved<State> {
    /// The parameters that the saved model rounds, and `exact_weights.safetensors` holds.
    exact_weights: Vec<String>,
    run: State,
}

pub(super) fn write(
    folder: &Path,
    model: &Model,
    options: &SaveOptions,
    optimizer: &AdamW,
    run: &RunState,
) -> Result<()> {
    let world = model.mesh().world();
    world.on_leader(|| {
        fs::create_dir(folder.join("resume")).with_context(|| format!("cannot write in {}", folder.display()))
    })?;
    let rounded = model.rounded_by_saving(options)?;
    if !rounded.is_empty() {
        model.write_tensor_shards(&folder.join(EXACT_WEIGHTS_FILE), &rounded, |at| rounded[at].exact())?;
    }
    for (moment, name) in MOMENTS_FILES {
        model.write_tensor_shards(&folder.join(name), &trained(optimizer), |at| optimizer.moments()[at].get(moment))?;
    }
    let exact_weights = rounded.iter().map(|parameter| parameter.name().to_owned()).collect();
    world.on_leader(|| write_atomically(&folder.join(STATE_FILE), serde_json::to_vec(&Saved { exact_weights, run })?))
}

/// Takes `model`, which was loaded from `folder`, and a new `optimizer` back to where they were. Any number of ranks may
/// have written it. Afterwards the ranks must share their updates.
pub(crate) fn restore(folder: &Path, model: &Model, optimizer: &mut AdamW) -> Result<RunState> {
    let path = folder.join(STATE_FILE);
    let read = || anyhow::Ok(serde_json::from_slice::<Saved<RunState>>(&fs::read(&path)?)?);
    let mut saved = read().with_context(|| format!("cannot read {}", path.display()))?;
    let was_rounded = |parameter: &&Parameter| saved.exact_weights.iter().any(|name| name == parameter.name());
    let rounded: Vec<_> = model.updated_parameters().filter(was_rounded).collect();
    if !rounded.is_empty() {
        model.read_tensors(&folder.join(EXACT_WEIGHTS_FILE), &rounded, |at, exact| {
            rounded[at].exact()?.assign(&exact)
        })?;
        rounded.iter().try_for_each(|parameter| parameter.refresh())?;
    }
    for (moment, name) in MOMENTS_FILES {
        model.read_tensors(&folder.join(name), &trained(optimizer), |at, read| {
            optimizer.moments()[at].set(moment, &read)
        })?;
    }
    optimizer.set_steps(saved.run.trainer.global_step as u64);
    // The folder that holds the checkpoints may have moved since.
    let trainer = &mut saved.run.trainer;
    trainer.best_model_checkpoint =
        trainer.best_global_step.zip(folder.parent()).map(|(step, home)| super::folder_of(home, step));
    Ok(saved.run)
}

fn trained(optimizer: &AdamW) -> Vec<&Parameter> {
    optimizer.moments().iter().map(|moments| &moments.parameter).collect()
}
