//! The model that a study starts from, and that all of its results are measured against.

use std::path::Path;

use anyhow::Result;
use flashover_core::Job;
use flashover_files::hub::Hub;
use flashover_files::{mistake, refuse};
use flashover_model::{ModelSource, fingerprint};

pub(super) struct Base {
    job: Job,
    /// Of its config and weights, wherever they are.
    pub(super) fingerprint: String,
    /// The plain model under the study's adapters, if that is a folder. They name a Hub model's commit themselves.
    pub(super) folder: Option<String>,
}

impl Base {
    /// Fetches its weights.
    pub(super) fn open(job: Job) -> Result<Self> {
        let hub = Hub::from_env(job.cache_dir.as_deref())?;
        let source = ModelSource::open_at(
            &hub,
            &job.model_name_or_path,
            job.model_revision.as_deref(),
            job.base_model_name_or_path.as_deref(),
        )?;
        source.checkpoint()?;
        let fingerprint = source.repositories().map(fingerprint).collect::<Result<_>>()?;
        let folder = Some(source.base_name().to_owned()).filter(|name| Path::new(name).is_dir());
        Ok(Self { job, fingerprint, folder })
    }

    /// Each job, and then the scoring, loads it anew.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        if Self::open(self.job.clone())?.fingerprint != self.fingerprint {
            let name = &self.job.model_name_or_path;
            refuse!("the base model {name} has changed while the study ran; put it back, and run the plan again");
        }
        Ok(())
    }
}

/// The refusal of a finished run in `folder`.
pub(super) fn changed_since(folder: &Path) -> anyhow::Error {
    mistake!(
        "the base model's weights or config have changed since {} was trained from them; name the old ones with \
         model_name_or_path or model_revision, or choose another output_dir",
        folder.display()
    )
}
