//! A config as it is saved.

use serde_json::{Map, Value};

use super::Config;

impl Config {
    /// The `config.json` to save: the one that was read, in the spelling that transformers 4 and 5 share.
    pub(crate) fn to_json(&self, dtype: &str) -> Map<String, Value> {
        let mut json = self.keys.as_written();
        json.insert("architectures".into(), [self.family.architecture].into());
        json.insert("model_type".into(), self.family.model_type.into());
        json.insert("vocab_size".into(), self.vocabulary.into());
        json.insert("tie_word_embeddings".into(), self.tied.into());
        json.remove("quantization_config");
        json.insert("dtype".into(), dtype.into());
        json.insert("torch_dtype".into(), dtype.into());
        // With it, transformers computes the balance loss while it generates too, and fails on a padded batch.
        if let Some(flag) = json.get_mut("output_router_logits") {
            *flag = false.into();
        }
        self.blueprint.blocks().for_each(|block| block.respell(&mut json));
        json
    }
}
