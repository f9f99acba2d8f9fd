//! `dataprocessor.odm`, with fms-hf-tuning's keys and defaults.

use anyhow::Result;
use flashover_core::Job;
use flashover_data::OnlineData;
use flashover_files::{from_value_closed, refuse};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::reward::Reward;

const ORIGIN: &str = "dataprocessor.odm";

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
    /// A key that asks for other categories than ours would be, if a lone data set has to be divided.
    #[serde(skip)]
    pub(crate) unmet_key: Option<String>,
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
            unmet_key: None,
        }
    }
}

impl Settings {
    pub(crate) fn section_of(job: &Job) -> Result<Option<Value>> {
        job.data_config_path.as_deref().map_or(Ok(None), OnlineData::settings_in)
    }

    pub(crate) fn read(section: &Value, update_interval: Option<usize>) -> Result<Self> {
        let mut keys = section.as_object().cloned().unwrap_or_default();
        // These choose upstream's embedding model and its clustering. At its defaults they ask for no more than topics,
        // which tf-idf and balanced k-means find too; the last two only say how to run that model.
        let upstreams = [
            ("model_name", Some(json!("Qwen/Qwen3-Embedding-0.6B"))),
            ("cluster_algo", Some(json!("kmeans"))),
            ("cluster_kwargs", Some(json!({}))),
            ("batch_size", None),
            ("model_kwargs", None),
        ];
        let mut unmet_key = None;
        for (key, default) in upstreams.map(|(key, default)| (format!("auto_categorize_{key}"), default)) {
            if keys.remove(&key).zip(default).is_some_and(|(value, default)| !value.is_null() && value != default) {
                unmet_key = Some(key);
            }
        }
        if let Some(Value::String(reward)) = keys.get_mut("reward_type") {
            reward.make_ascii_lowercase();
        }
        keys.retain(|_, value| !value.is_null());
        let mut settings: Self = from_value_closed(&keys.into(), ORIGIN)?;
        settings.unmet_key = unmet_key;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_choice_of_other_categories_is_unmet() {
        let unmet = |section: Value| Settings::read(&section, None).unwrap().unmet_key;
        assert_eq!(unmet(json!({"auto_categorize_cluster_algo": "kmeans", "auto_categorize_batch_size": 8})), None);
        assert_eq!(unmet(json!({"auto_categorize_model_name": "acme/topics"})).unwrap(), "auto_categorize_model_name");
    }
}
