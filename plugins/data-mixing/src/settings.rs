//! `dataprocessor.odm`, with fms-hf-tuning's keys and defaults.

use anyhow::Result;
use flashover_core::Job;
use flashover_data::OnlineData;
use flashover_files::{from_value_closed, refuse};
use serde::Deserialize;
use serde_json::Value;

use crate::reward::Reward;

const ORIGIN: &str = "dataprocessor.odm";
/// These choose upstream's embedding model and its clustering. Ours is tf-idf and balanced k-means.
const IGNORED: [&str; 5] = ["model_name", "batch_size", "cluster_algo", "model_kwargs", "cluster_kwargs"];

#[derive(Clone, Deserialize)]
#[serde(default)]
pub(crate) struct Settings {
    /// Steps between updates of the weights.
    pub(crate) update_interval: Option<usize>,
    /// Examples in a row from one category.
    pub(crate) sampling_interval: usize,
    /// The share of draws that are uniform.
    pub(crate) gamma: f64,
    /// The weights' learning rate.
    pub(crate) eta: f64,
    pub(crate) reward_type: Reward,
    /// The data crate reads it.
    auto_categorize_input_column: Option<String>,
    pub(crate) auto_categorize_num_categories: Option<usize>,
    pub(crate) auto_categorize_min_categories: usize,
    pub(crate) auto_categorize_max_categories: usize,
    pub(crate) auto_categorize_category_prefix: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            update_interval: None,
            sampling_interval: 1,
            gamma: 0.1,
            eta: 0.3,
            reward_type: Reward::Entropy,
            auto_categorize_input_column: None,
            auto_categorize_num_categories: None,
            auto_categorize_min_categories: 2,
            auto_categorize_max_categories: 15,
            auto_categorize_category_prefix: "auto_category".to_owned(),
        }
    }
}

impl Settings {
    pub(crate) fn section_of(job: &Job) -> Result<Option<Value>> {
        job.data_config_path.as_deref().map_or(Ok(None), OnlineData::settings_in)
    }

    pub(crate) fn read(section: &Value, update_interval: Option<usize>) -> Result<Self> {
        let mut keys = section.as_object().cloned().unwrap_or_default();
        for key in IGNORED.map(|key| format!("auto_categorize_{key}")) {
            if keys.remove(&key).is_some() {
                tracing::warn!("{ORIGIN}: {key} is ignored; categories come from tf-idf and balanced k-means");
            }
        }
        if let Some(Value::String(reward)) = keys.get_mut("reward_type") {
            reward.make_ascii_lowercase();
        }
        keys.retain(|_, value| !value.is_null());
        let mut settings: Self = from_value_closed(&keys.into(), ORIGIN)?;
        settings.update_interval = settings.update_interval.or(update_interval);
        let counts = [
            ("update_interval", settings.update_interval),
            ("sampling_interval", Some(settings.sampling_interval)),
            ("auto_categorize_num_categories", settings.auto_categorize_num_categories),
            ("auto_categorize_max_categories", Some(settings.auto_categorize_max_categories)),
        ];
        if let Some((key, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            refuse!("{ORIGIN}: {key} must be above 0");
        }
        if !(settings.gamma > 0.0 && settings.gamma <= 1.0 && settings.eta >= 0.0 && settings.eta.is_finite()) {
            refuse!("{ORIGIN}: gamma must be above 0 and at most 1, and eta must not be negative");
        }
        Ok(settings)
    }

    pub(crate) fn topic_column(&self) -> Option<&str> {
        self.auto_categorize_input_column.as_deref()
    }
}
