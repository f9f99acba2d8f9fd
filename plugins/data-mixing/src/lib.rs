//! Flashover plugin: online data mixing. A bandit learns during training how much to draw from each data set.

mod bandit;
mod categories;
mod mixer;
mod reward;
mod settings;

use std::sync::Arc;

use anyhow::Result;
use flashover_core::{AccelerationPlugin, Job, Mixer, Mixing, Registration, Setup, register_plugin};
use flashover_data::{OnlineData, ValidationSet};
use flashover_files::{Blame, refuse};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::mixer::OnlineMixer;
use crate::settings::Settings;

register_plugin!(
    Registration::new::<OnlineDataMixing>("odm")
        .described_as("online data mixing, for a data_config of type odm")
        .any_of(&["training.odm.odm"])
        .implied_by(|job| Settings::section_of(job).is_ok_and(|section| section.is_some()))
);

#[derive(Clone, Deserialize)]
struct OnlineDataMixing {
    /// The `data_config`'s own goes first.
    update_interval: Option<usize>,
    /// The mixer resumes whenever the run does.
    #[serde(default, rename = "resume_from_checkpoint")]
    _resume_from_checkpoint: IgnoredAny,
}

impl OnlineDataMixing {
    fn settings(&self, job: &Job) -> Result<Settings> {
        let Some(section) = Settings::section_of(job)? else {
            refuse!("it needs a data_config_path whose `dataprocessor.type` is `odm`");
        };
        Settings::read(&section, self.update_interval)
    }
}

impl AccelerationPlugin for OnlineDataMixing {
    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.mixing = Some(Arc::new(self.settings(&setup.job).users_mistake()?));
        Ok(())
    }
}

impl Mixing for Settings {
    fn start(&self, setup: &Setup, training: &OnlineData, validation: &[ValidationSet]) -> Result<Box<dyn Mixer>> {
        if setup.context_size > 1 && self.reward_type.scores_each_sequence() {
            refuse!(
                "the reward_type of dataprocessor.odm scores whole sequences, which context_parallel_size divides; choose \
                 validation_loss, train_loss or gradnorm"
            );
        }
        let categories = categories::of(self, training, validation)?;
        Ok(Box::new(OnlineMixer::new(self.clone(), &setup.job, categories, training.seed)))
    }
}
