//! A job: every key that a run takes, from a JSON or YAML file, the environment and flags.

mod data;
mod declare;
mod keys;
mod launchers;
mod layers;
mod lora;
mod origin;
mod pairs;
#[cfg(test)]
mod reference;
mod sources;
#[cfg(test)]
mod tests;
pub(crate) mod upstream;
mod validate;
mod values;

pub use declare::{Key, Shape};
pub use keys::Job;
pub use layers::LayerSet;
pub use values::{
    Acceleration, DeviceChoice, Interval, LogLevel, LoraStart, PeftMethod, PluginFlag, Resume, SamplingStrategy,
    Scheduler, Steps, TorchDtype, Tracker,
};

impl Job {
    /// How many processes to start on a node with `gpus` GPUs.
    pub fn process_count(&self, gpus: usize) -> usize {
        self.num_processes.unwrap_or(if self.origin.wants_every_gpu { gpus.max(1) } else { 1 })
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

    /// Whether it names rows to evaluate on, or a `data_config`, which may.
    fn may_have_validation_data(&self) -> bool {
        self.validation_data_path.is_some() || self.validation_split.is_some() || self.data_config_path.is_some()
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
}
