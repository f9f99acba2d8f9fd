//! What a job's keys must satisfy, alone and together. The data crate checks the keys that describe the data.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use flashover_files::refuse;

use super::{Interval, Job, Steps, TorchDtype};

/// Far above any real size, and low enough that a product of two cannot overflow.
const MAX_COUNT: usize = 1 << 30;

impl Job {
    pub(super) fn validate(&self) -> Result<()> {
        if self.model_name_or_path.trim().is_empty() {
            refuse!("model_name_or_path is required: a model folder, or a name on the Hugging Face Hub");
        }
        self.validate_numbers()?;
        self.validate_evaluation()?;
        for (key, name) in [
            ("training_logs_filename", &self.training_logs_filename),
            ("scanner_output_filename", &self.scanner_output_filename),
        ] {
            if Path::new(name).file_name().is_none() {
                refuse!("{key} must name a file, but is `{name}`");
            }
        }
        Ok(())
    }

    fn validate_numbers(&self) -> Result<()> {
        for (key, count) in [
            ("per_device_train_batch_size", Some(self.per_device_train_batch_size)),
            ("per_device_eval_batch_size", Some(self.per_device_eval_batch_size)),
            ("gradient_accumulation_steps", Some(self.gradient_accumulation_steps)),
            ("max_seq_length", self.max_seq_length),
            ("token_budget", self.token_budget),
            ("early_stopping_patience", self.early_stopping_patience),
        ] {
            count.map_or(Ok(()), |count| within(key, count, 1..=MAX_COUNT))?;
        }
        within("embedding_size_multiple_of", self.embedding_size_multiple_of, 1..=1 << 16)?;
        within("zero_stage", self.zero_stage, 0..=2)?;
        within("ddp_timeout", self.ddp_timeout, 1..=MAX_COUNT as u64)?;
        self.num_processes.map_or(Ok(()), |count| within("num_processes", count, 1..=1 << 16))?;
        within("warmup_ratio", self.warmup_ratio, 0.0..=1.0)?;
        for (key, number) in
            [("num_train_epochs", Some(self.num_train_epochs)), ("memory_limit_gib", self.memory_limit_gib)]
        {
            if let Some(number) = number.filter(|&number| number <= 0.0 || number > MAX_COUNT as f64) {
                refuse!("{key} must be above 0 and at most {MAX_COUNT}, but is {number:?}");
            }
        }
        for (key, number) in [
            ("learning_rate", self.learning_rate),
            ("weight_decay", self.weight_decay),
            ("adam_epsilon", self.adam_epsilon),
            ("max_grad_norm", self.max_grad_norm),
            ("early_stopping_threshold", self.early_stopping_threshold),
        ] {
            if number < 0.0 {
                refuse!("{key} must not be negative, but is {number:?}");
            }
        }
        for (key, beta) in
            [("adam_beta1", self.adam_beta1), ("adam_beta2", self.adam_beta2), ("lora_dropout", self.lora_dropout)]
        {
            if !(0.0..1.0).contains(&beta) {
                refuse!("{key} must be at least 0 and below 1, but is {beta:?}");
            }
        }
        for (prefix, strategy, steps) in self.intervals() {
            if strategy == Interval::Steps && steps.0 == 0.0 {
                refuse!("{prefix}_steps must be above 0 when {prefix}_strategy is steps");
            }
        }
        Ok(())
    }

    fn validate_evaluation(&self) -> Result<()> {
        let evaluates = self.eval_strategy != Interval::No;
        if (evaluates || self.eval_on_start) && self.validation_data_path.is_none() && self.data_config_path.is_none() {
            let key = if evaluates { "eval_strategy" } else { "eval_on_start" };
            refuse!("{key} asks for evaluation, but there is no validation data; set validation_data_path");
        }
        if self.early_stopping_patience.is_some() && !evaluates {
            refuse!("early_stopping_patience needs evaluations; set eval_strategy to steps or epoch");
        }
        if !self.load_best_model_at_end {
            return Ok(());
        }
        if !evaluates || self.eval_strategy != self.save_strategy {
            refuse!(
                "load_best_model_at_end needs eval_strategy and save_strategy to be both steps or both epoch, but they \
                 are {} and {}",
                self.eval_strategy,
                self.save_strategy
            );
        }
        let (save, evaluate) = (self.save_steps.0, self.steps_between_evaluations().0);
        let ratio = save / evaluate;
        let aligned = (save < 1.0) == (evaluate < 1.0) && (ratio - ratio.round()).abs() < 1e-9 * ratio;
        if self.eval_strategy == Interval::Steps && !aligned {
            refuse!("load_best_model_at_end needs save_steps ({save}) to be a multiple of eval_steps ({evaluate})");
        }
        Ok(())
    }

    /// What the job will do that its author may not expect. `is_given` tells a written key from a default.
    pub(super) fn surprises(&self, is_given: impl Fn(&str) -> bool) -> Vec<String> {
        let mut notices = Vec::new();
        if self.fp16 || self.torch_dtype == Some(TorchDtype::Float16) {
            notices.push("fp16 is not used for arithmetic: a GPU computes in bf16, and the CPU in float32".to_owned());
        }
        let mut of_lora = Self::KEYS.iter().filter(|key| key.group == "LoRA" && key.name != "peft_method");
        if let Some(key) =
            of_lora.find(|key| is_given(key.name)).filter(|_| self.peft_method == super::PeftMethod::None)
        {
            notices.push(format!("{} is set, but there is no new adapter without `peft_method: lora`", key.name));
        }
        for (prefix, strategy, _) in self.intervals() {
            if is_given(&format!("{prefix}_steps")) && !is_given(&format!("{prefix}_strategy")) {
                notices.push(format!(
                    "{prefix}_steps is set, but {prefix}_strategy is `{strategy}` by default; set it to `steps` to use it"
                ));
            }
        }
        notices
    }

    fn intervals(&self) -> [(&'static str, Interval, Steps); 3] {
        [
            ("logging", self.logging_strategy, self.logging_steps),
            ("eval", self.eval_strategy, self.steps_between_evaluations()),
            ("save", self.save_strategy, self.save_steps),
        ]
    }
}

fn within<T: PartialOrd + Debug>(key: &str, value: T, range: RangeInclusive<T>) -> Result<()> {
    if !range.contains(&value) {
        refuse!("{key} must be from {:?} to {:?}, but is {value:?}", range.start(), range.end());
    }
    Ok(())
}
