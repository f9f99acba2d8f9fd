//! Works out what a checkpoint of format 1 did not record.

use std::path::Path;

use anyhow::{Context, Result};
use flashover_files::read_document;
use serde_json::Value;

use super::{Checkpoint, Identity, Lineage, Manifest};
use crate::listing::checkpoint_step;
use crate::stages::{self, Lora, Settings, Stage};
use crate::state::{RunState, TRAINER_STATE_FILE};

/// What its jobs have for a `max_seq_length` that was not written.
const UNSET_LENGTH: u64 = 4096;

/// Its runs are told apart by when they started.
pub(super) fn complete_manifest(manifest: &mut Manifest, folder: &Path) -> Result<()> {
    manifest.run.lineage = Lineage::new(manifest.run.started.into());
    let by_state = || Some(read_document(&folder.join(TRAINER_STATE_FILE)).ok()?["global_step"].as_u64()? as usize);
    let step = folder.file_name().and_then(|name| checkpoint_step(name.to_str()?)).or_else(by_state);
    manifest.place.step = step.with_context(|| format!("cannot read its {TRAINER_STATE_FILE}"))?;
    Ok(())
}

/// `then` is its job, and `now` the one that resumes it.
pub(super) fn complete_state(state: &mut RunState, then: &Value, now: &Value) {
    let since_log = &state.losses[state.losses.len().saturating_sub(state.since_log.steps)..];
    state.since_log.loss = since_log.iter().sum();
    (state.first_loss, state.loss_sum) = (state.losses.first().copied(), state.losses.iter().sum());
    // A score of this very step lets the run test the validation data itself. Without one, only its name can tell.
    let is_renamed = ["validation_data_path", "data_config_path"].iter().any(|&key| then[key] != now[key]);
    if is_renamed && state.scores.at(state.trainer.global_step).is_none() {
        state.forget_scores();
    }
}

/// With the format of its 4-bit weights. If a framework file gave that, any is taken for the same.
pub(super) fn identity(checkpoint: &Checkpoint, now: &Identity) -> Identity {
    let run = checkpoint.run();
    let has = |name: &str| run.plugins.as_array().into_iter().flatten().any(|plugin| plugin["name"] == name);
    let packing = match now.get(Identity::PACKING) {
        _ if has("auto_gptq") => "gptq",
        _ if !has("bitsandbytes") => "none",
        "none" => run.job["bnb_qlora"][0].as_str().unwrap_or("bitsandbytes"),
        own => run.job["bnb_qlora"][0].as_str().unwrap_or(own),
    };
    run.identity.with(Identity::PACKING, packing)
}

/// From the jobs of a run's `checkpoints`, oldest first. `now` is the job that resumes it, after `total_steps`.
pub(super) fn stages(checkpoints: &[&Checkpoint], total_steps: usize, now: &Value, lora: &Lora) -> Vec<Stage> {
    let (mut stages, mut first_step) = (Vec::new(), 1);
    for checkpoint in checkpoints {
        let mut job = checkpoint.run().job.clone();
        if job["max_seq_length"] == UNSET_LENGTH && now["max_seq_length"].is_null() {
            job["max_seq_length"] = Value::Null;
        }
        stages::extend(&mut stages, Stage { first_step, total_steps, settings: Settings::of(&job, lora) });
        first_step = checkpoint.step() + 1;
    }
    stages
}
