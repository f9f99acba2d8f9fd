//! A job's data keys, as the data crate takes them, and those of generation as the model does.

use flashover_data::DataSettings;
use flashover_model::SamplingKeys;

use super::{Job, PeftMethod};

impl Job {
    /// The `objective` of supervised tuning.
    pub const SUPERVISED: &str = "sft";

    /// Whether its `objective` is `name`, in any letter case.
    pub fn has_objective(&self, name: &str) -> bool {
        self.objective.eq_ignore_ascii_case(name)
    }

    /// Its keys of generation.
    pub fn sampling_keys(&self) -> SamplingKeys {
        let Self { do_sample, max_new_tokens, repetition_penalty, temperature, top_k, top_p, min_p, .. } = *self;
        SamplingKeys { do_sample, max_new_tokens, repetition_penalty, temperature, top_k, top_p, min_p }
    }

    /// The keys that describe the data, except for what depends on the plugins.
    pub(crate) fn data_settings(&self) -> DataSettings {
        let mut settings = DataSettings::default();
        settings.training_data_path = self.training_data_path.clone();
        settings.validation_data_path = self.validation_data_path.clone();
        settings.data_config_path = self.data_config_path.clone();
        settings.dataset_text_field = self.dataset_text_field.clone();
        settings.default_text_field = self.default_text_field.clone();
        settings.dataset_conversation_field = self.dataset_conversation_field.clone();
        settings.data_formatter_template = self.data_formatter_template.clone();
        settings.response_template = self.response_template.clone();
        settings.instruction_template = self.instruction_template.clone();
        settings.chat_template = self.chat_template.clone();
        (settings.chat, settings.system_prompt) = (self.chat, self.system_prompt.clone());
        settings.splits = [self.dataset_train_split.clone(), self.dataset_test_split.clone()];
        settings.whole_batches = self.dataloader_drop_last.then_some(self.per_device_train_batch_size);
        settings.max_seq_length = self.max_seq_length;
        settings.max_skipped_rows = self.max_skipped_rows;
        settings.validation_split = self.validation_split;
        settings.assistant_only_loss = self.assistant_only_loss;
        settings.completion_only_loss = self.completion_only_loss;
        settings.packing = self.packing;
        settings.trains_adapter = self.peft_method == PeftMethod::Lora;
        settings.max_steps = self.step_limit();
        settings.cache_dir = self.cache_dir.clone();
        settings.outputs =
            [&self.output_dir].into_iter().chain(&self.save_model_dir).chain(&self.logging_dir).cloned().collect();
        settings.outputs.push(self.output_dir.join(&self.training_logs_filename));
        settings.outputs.extend(self.input_files().into_iter().map(|(_, path)| path));
        settings.show_progress = !self.disable_tqdm;
        settings
    }
}
