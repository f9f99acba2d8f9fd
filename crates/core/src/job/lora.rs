//! A job's LoRA keys, as the model takes them.

use flashover_model::LoraOptions;

use super::{Job, LoraStart};

impl Job {
    /// Its LoRA keys, for a model of `layer_count` layers.
    pub fn lora_options(&self, layer_count: usize) -> LoraOptions {
        let mut options = LoraOptions::default();
        (options.r, options.lora_alpha, options.use_rslora) = (self.r, self.lora_alpha, self.use_rslora);
        (options.lora_dropout, options.seed) = (self.lora_dropout, self.seed);
        options.use_dora = self.use_dora;
        options.target_modules = self.target_modules.clone();
        options.exclude_modules = self.exclude_modules.clone();
        options.layers_to_transform = self.layers_to_transform.clone();
        options.target_parameters = self.target_parameters.clone();
        options.modules_to_save = self.modules_to_save.clone();
        (options.rank_pattern, options.alpha_pattern) = (self.rank_pattern.clone(), self.alpha_pattern.clone());
        options.gaussian = self.init_lora_weights == LoraStart::Gaussian;
        options.layers =
            self.trainable_layers.as_ref().map(|set| (0..layer_count).filter(|&it| set.contains(it)).collect());
        options
    }
}
