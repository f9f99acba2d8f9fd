//! Finds the model that a job has trained, for `eval` and `generate`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_core::Job;
use flashover_files::{read_document, refuse};
use serde_json::Value;
use tracing::info;

use crate::checkpoint::Survey;
use crate::export::SavedModel;
use crate::folder::{COMPLETE_FILE, is_same};
use crate::listing::file_names;
use crate::model_files::{JOB_FILE, is_weights};
use crate::state::TRAINER_STATE_FILE;

const REMEDY: &str = "name the model that you mean with --model_name_or_path";

/// The folder of the final model that `job` trained, or else of its last checkpoint. `None` if it has trained nothing.
pub fn trained_model(job: &Job) -> Result<Option<PathBuf>> {
    let (output, home) = (&job.output_dir, job.save_model_dir.as_ref().unwrap_or(&job.output_dir));
    if is_same(home, Path::new(&job.model_name_or_path)) {
        return Ok(None);
    }
    let survey = if output.is_dir() { Survey::of(output)? } else { Survey::default() };
    let (last, has_ended) = (survey.checkpoints().first(), output.join(COMPLETE_FILE).exists());
    let has_model = job.save_final_model && file_names(home).is_ok_and(|names| names.iter().any(|it| is_weights(it)));
    let record = SavedModel::read(home);
    let is_current = |saved: &SavedModel| {
        last.is_none_or(|last| last.run().lineage.id == saved.run_id && last.step() <= saved.last_step)
    };

    if has_model && (has_ended || record.as_ref().is_some_and(is_current)) {
        // Models were once saved without their job.
        let maker = read_document(&home.join(JOB_FILE)).ok().or(last.map(|last| last.run().job.clone()));
        maker.iter().try_for_each(|maker| refuse_anothers(job, maker, home))?;
        info!("using the model that the job trained, in {}", home.display());
        return Ok(Some(home.clone()));
    }
    match last {
        Some(last) => {
            refuse_anothers(job, &last.run().job, &last.folder)?;
            info!("using the job's last checkpoint, {}, as it has no later model", last.folder.display());
            Ok(Some(last.folder.clone()))
        }
        None if has_model => refuse!("{} holds a model that this job did not save; {REMEDY}", home.display()),
        None if has_ended && output.join(TRAINER_STATE_FILE).exists() => {
            refuse!("the run in {} has ended, but {} holds no model; {REMEDY}", output.display(), home.display())
        }
        None => Ok(None),
    }
}

fn refuse_anothers(job: &Job, maker: &Value, folder: &Path) -> Result<()> {
    if let Some(key) = job.key_apart_from(maker) {
        refuse!("{} holds the model of another job, whose {key} was {}; {REMEDY}", folder.display(), maker[key]);
    }
    Ok(())
}
