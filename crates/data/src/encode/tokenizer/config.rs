//! What the files beside `tokenizer.json` say, as transformers 4 or 5 wrote them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use flashover_files::{read_document, read_text, refuse};
use serde_json::{Map, Value};
use tokenizers::AddedToken;

#[derive(Clone)]
pub(super) struct TokenizerConfig {
    /// All of `tokenizer_config.json`, so that saving keeps the keys that we do not read.
    pub keys: Map<String, Value>,
    pub named_tokens: BTreeMap<String, String>,
    /// Special tokens without a name.
    pub extra_tokens: Vec<String>,
    pub chat_templates: BTreeMap<String, String>,
    pub model_max_length: usize,
    pub model_type: String,
    pub model_eos_ids: Vec<u32>,
}

impl TokenizerConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let keys = read_object(&folder.join("tokenizer_config.json"))?;
        let mut tokens = keys.clone();
        let older = read_object(&folder.join("special_tokens_map.json"))?;
        if !keys.contains_key("added_tokens_decoder") {
            tokens.extend(older);
        }
        let named_extras = tokens.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let named = tokens.iter().filter(|(key, _)| key.ends_with("_token")).chain(named_extras);
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| tokens.get(key)?.as_array());

        let model = read_object(&folder.join("config.json"))?;
        let generation = read_object(&folder.join("generation_config.json"))?;
        let files = [&generation, &model].into_iter().chain(model.get("text_config").and_then(Value::as_object));
        let eos = files.into_iter().find_map(|file| file.get("eos_token_id").filter(|id| !id.is_null()));
        let eos = eos.map_or(&[][..], |ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let longest = keys.get("model_max_length").and_then(Value::as_f64).filter(|&length| length >= 1.0);
        Ok(Self {
            named_tokens: named.filter_map(|(name, token)| Some((name.clone(), content(token)?))).collect(),
            extra_tokens: lists.into_iter().flatten().flatten().filter_map(content).collect(),
            chat_templates: chat_templates(folder, &keys)?,
            model_max_length: longest.map_or(usize::MAX, |length| length as usize),
            model_type: model.get("model_type").and_then(Value::as_str).unwrap_or_default().into(),
            model_eos_ids: eos.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect(),
            keys,
        })
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.keys.get(key)?.as_bool()
    }

    pub fn class(&self) -> Option<&str> {
        self.keys.get("tokenizer_class")?.as_str()
    }

    /// Every token that these files add to the vocabulary, in the order in which they get their ids.
    pub fn added_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let listed = self.keys.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
        let by_id: BTreeMap<u32, AddedToken> = listed
            .filter_map(|(id, token)| Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?)))
            .collect();
        let listed: Vec<String> = by_id.values().map(|token| token.content.clone()).collect();
        let special = self.named_tokens.values().chain(&self.extra_tokens).filter(move |token| !listed.contains(token));
        by_id.into_values().chain(special.map(|token| AddedToken::from(token, true)))
    }
}

/// A missing file is empty.
fn read_object(path: &Path) -> Result<Map<String, Value>> {
    if !path.exists() {
        return Ok(Map::new());
    }
    match read_document(path)? {
        Value::Object(keys) => Ok(keys),
        _ => refuse!("{} should hold a JSON object", path.display()),
    }
}

/// A token is written as its text, or as an object with the text in `content`.
fn content(token: &Value) -> Option<String> {
    token.get("content").unwrap_or(token).as_str().filter(|text| !text.is_empty()).map(String::from)
}

/// Templates in files of their own displace those in the configuration.
fn chat_templates(folder: &Path, keys: &Map<String, Value>) -> Result<BTreeMap<String, String>> {
    let mut templates = BTreeMap::new();
    for (name, file) in [("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja")] {
        if folder.join(file).exists() {
            templates.insert(name.into(), read_text(&folder.join(file))?);
        }
    }
    if !templates.is_empty() {
        return Ok(templates);
    }
    let named = |entry: &Value| Some((entry["name"].as_str()?.into(), entry["template"].as_str()?.into()));
    // An older multimodal model has its template only in its processor's file.
    let of_processor = || read_object(&folder.join("chat_template.json")).map(|mut file| file.remove("chat_template"));
    let source = keys
        .get("chat_template")
        .filter(|source| !source.is_null())
        .map_or_else(of_processor, |it| Ok(Some(it.clone())))?;
    Ok(match &source {
        Some(Value::String(source)) => BTreeMap::from([("default".into(), source.clone())]),
        Some(Value::Array(entries)) => entries.iter().filter_map(named).collect(),
        _ => templates,
    })
}
