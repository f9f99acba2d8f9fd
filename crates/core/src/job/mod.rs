//! A job: every key that a run takes, from a JSON or YAML file, the environment and flags.

mod declare;
mod keys;
mod layers;
#[cfg(test)]
mod reference;
mod sources;
#[cfg(test)]
mod tests;
pub(crate) mod upstream;
mod validate;
mod values;

use flashover_data::DataSettings;
use flashover_model::LoraOptions;

pub use declare::{Key, Shape};
pub use keys::Job;
pub use layers::LayerSet;
pub use values::{
    Acceleration, DeviceChoice, Interval, LogLevel, LoraStart, PeftMethod, PluginFlag, Resume, SamplingStrategy,
    Scheduler, Steps, TorchDtype, Tracker,
};

impl Job {
    /// What reading the job found worth saying, such as keys that are ignored. The caller logs them.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// How many processes to start on a node with `gpus` GPUs.
    pub fn process_count(&self, gpus: usize) -> usize {
        self.num_processes.unwrap_or(if self.wants_every_gpu { gpus.max(1) } else { 1 })
    }

    /// `acceleration`, with its default applied.
    pub fn acceleration_mode(&self) -> Acceleration {
        let has_file = self.acceleration_framework_config_file.is_some();
        self.acceleration.unwrap_or(if has_file { Acceleration::Listed } else { Acceleration::Auto })
    }

    /// `max_steps`, if it is positive.
    pub fn step_limit(&self) -> Option<usize> {
        usize::try_from(self.max_steps).ok().filter(|&steps| steps > 0)
    }

    /// The warm-up steps in a run of `total`, from `warmup_steps` or else `warmup_ratio`.
    pub fn warmup(&self, total: usize) -> usize {
        match self.warmup_steps.of(total) {
            0 => (self.warmup_ratio * total as f64).ceil() as usize,
            steps => steps,
        }
    }

    /// `eval_steps`, or else `logging_steps`.
    pub fn steps_between_evaluations(&self) -> Steps {
        self.eval_steps.unwrap_or(self.logging_steps)
    }

    /// Whether metrics go to `tracker`, by `trackers` or `report_to`.
    pub fn tracks(&self, tracker: Tracker) -> bool {
        tracker == Tracker::FileLogger || self.trackers.contains(&tracker) || self.report_to.contains(&tracker)
    }

    /// Whether `optim` names AdamW with moments of one byte.
    pub fn has_eight_bit_moments(&self) -> bool {
        upstream::EIGHT_BIT_NAMES.iter().any(|name| self.optim.eq_ignore_ascii_case(name))
    }

    /// The adapter that it asks for on a model of `layer_count` layers, if any.
    pub fn lora_options(&self, layer_count: usize) -> Option<LoraOptions> {
        let mut options = LoraOptions::default();
        (options.r, options.lora_alpha, options.use_rslora) = (self.r, self.lora_alpha, self.use_rslora);
        (options.lora_dropout, options.seed) = (self.lora_dropout, self.seed);
        options.target_modules = self.target_modules.clone();
        options.target_parameters = self.target_parameters.clone();
        options.modules_to_save = self.modules_to_save.clone();
        (options.rank_pattern, options.alpha_pattern) = (self.rank_pattern.clone(), self.alpha_pattern.clone());
        options.gaussian = self.init_lora_weights == LoraStart::Gaussian;
        options.layers =
            self.trainable_layers.as_ref().map(|set| (0..layer_count).filter(|&it| set.contains(it)).collect());
        (self.peft_method == PeftMethod::Lora).then_some(options)
    }

    /// The keys that describe the data, except for what depends on the plugins.
    pub(crate) fn data_settings(&self) -> DataSettings {
        let mut settings = DataSettings::default();
        settings.training_data_path = self.training_data_path.clone();
        settings.validation_data_path = self.validation_data_path.clone();
        settings.data_config_path = self.data_config_path.clone();
        settings.dataset_text_field = self.dataset_text_field.clone();
        settings.dataset_conversation_field = self.dataset_conversation_field.clone();
        settings.data_formatter_template = self.data_formatter_template.clone();
        settings.response_template = self.response_template.clone();
        settings.instruction_template = self.instruction_template.clone();
        settings.chat_template = self.chat_template.clone();
        settings.max_seq_length = self.max_seq_length;
        settings.packing = self.packing;
        settings.max_steps = self.step_limit();
        settings.cache_dir = self.cache_dir.clone();
        settings.show_progress = !self.disable_tqdm;
        settings
    }
}
