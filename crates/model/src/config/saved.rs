//! A config as it is saved.

use serde_json::{Map, Value};

use super::{Config, QUANTIZATION_KEY, TEXT_CONFIG, TIE_KEY};

impl Config {
    /// The decoder's settings: those that were read, in the spelling that transformers 4 and 5 share.
    pub(crate) fn decoder_json(&self) -> Map<String, Value> {
        let mut json = self.keys.as_written();
        json.insert("vocab_size".into(), self.vocabulary.into());
        // With it, transformers computes the balance loss while it generates too, and fails on a padded batch.
        if let Some(flag) = json.get_mut("output_router_logits") {
            *flag = false.into();
        }
        json.retain(|key, _| !self.blueprint.unsaved_keys.contains(&key.as_str()));
        self.blueprint.blocks().for_each(|block| block.respell(&mut json));
        json
    }

    /// The `eos_token_id` at the top of a multimodal model's file, which goes before the decoder's.
    pub(crate) fn outer_eos(&self) -> Option<Value> {
        self.outer_keys.as_ref()?.get("eos_token_id").ok()?
    }

    /// The `config.json` to save, around the `decoder`'s settings.
    pub(crate) fn to_json(&self, decoder: Map<String, Value>, dtype: &str) -> Map<String, Value> {
        let with_shared_keys = |mut json: Map<String, Value>| {
            json.retain(|key, _| key != QUANTIZATION_KEY);
            json.insert(TIE_KEY.into(), self.tied.into());
            json.extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.into())));
            json
        };
        let mut json = with_shared_keys(decoder);
        if let Some(outer) = &self.outer_keys {
            let decoder = std::mem::replace(&mut json, with_shared_keys(outer.as_written()));
            json.insert(TEXT_CONFIG.into(), decoder.into());
        }
        json.insert("architectures".into(), [self.family.architecture].into());
        json.insert("model_type".into(), self.family.model_type.into());
        json
    }
}
