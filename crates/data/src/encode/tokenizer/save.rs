//! Writes a tokenizer so that transformers 4 and 5 both read it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use flashover_files::write_atomically;
use serde_json::{Map, Value, json};

use super::{Tokenizer, failure};

impl Tokenizer {
    /// The names of the files that [`save`](Self::save) may write.
    pub const FILES: [&str; 4] =
        ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

    /// Writes the tokenizer, with its added tokens and chat template, into an existing folder.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let [pipeline_file, config_file, tokens_file, template_file] = Self::FILES.map(|name| folder.join(name));
        let mut tokens: Map<String, Value> =
            self.config.named_tokens.iter().map(|(name, token)| (name.clone(), json!(token))).collect();
        tokens.insert("additional_special_tokens".into(), json!(self.config.extra_tokens));

        let mut config = self.config.keys.clone();
        // transformers 4 fails on a list in `extra_special_tokens`, and 5 prefers even an empty one to the older key.
        for key in ["extra_special_tokens", "chat_template", "backend", "is_local", "local_files_only"] {
            config.shift_remove(key);
        }
        if matches!(self.config.class(), None | Some("TokenizersBackend")) {
            config.insert("tokenizer_class".into(), json!("PreTrainedTokenizerFast"));
            config.entry("model_input_names").or_insert(json!(["input_ids", "attention_mask"]));
        }
        config.extend(tokens.clone());
        let added: BTreeMap<_, _> = self.pipeline.get_added_tokens_decoder().into_iter().collect();
        config.insert("added_tokens_decoder".into(), serde_json::to_value(added)?);

        let templates = &self.config.chat_templates;
        if let (1, Some(source)) = (templates.len(), templates.get("default")) {
            config.insert("chat_template".into(), json!(source));
            write_atomically(&template_file, source)?;
        } else if !templates.is_empty() {
            let named = templates.iter().map(|(name, source)| json!({"name": name, "template": source}));
            config.insert("chat_template".into(), named.collect());
        }
        write_atomically(&pipeline_file, self.pipeline.to_string(false).map_err(failure)?)?;
        write_atomically(&tokens_file, serde_json::to_vec_pretty(&tokens)?)?;
        write_atomically(&config_file, serde_json::to_vec_pretty(&config)?)
    }
}
