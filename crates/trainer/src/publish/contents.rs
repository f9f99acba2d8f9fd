//! Which files of a folder are its model's, and what they may say in public.

use std::path::Path;

use anyhow::Result;
use flashover_files::card::{self, ModelCard};
use flashover_files::hub::{is_name, is_tokenizer_file};
use flashover_files::{read_document, read_text};
use flashover_model::{PROCESSOR_FILES, RECORD_FILE, is_weights_file};
use serde_json::Value;

use crate::model_files::{ADDED_TOKENS_FILE, GENERATION_FILE, JOB_FILE, MERGE_FILE, SPARE_CARD_FILE};

pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
const EXPERTS_FOLDER: &str = "cbtm_experts/";

/// The small files that describe a model, its tokenizer or an adapter. Other tools leave paths in them.
const DESCRIPTIONS: [&str; 9] = [
    "config.json",
    GENERATION_FILE,
    "quantize_config.json",
    "tokenizer_config.json",
    ADDED_TOKENS_FILE,
    "cbtm.json",
    "cbtm_router.json",
    RECORD_FILE,
    ADAPTER_CONFIG,
];
/// Each form of a whole model's weights, in the order in which transformers looks for them.
const WEIGHTS: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
const ADAPTER_TOKENS: [&str; 2] = ["new_embeddings.safetensors", "token_matrices.safetensors"];

/// Those of `all`, the files under `folder`, that load its model, with the card and licence.
pub(super) fn model_files(folder: &Path, all: &[String]) -> Result<Vec<String>> {
    let has = |name: &&str| all.iter().any(|file| file == name);
    let is_adapter = has(&ADAPTER_CONFIG);
    let forms = if is_adapter { &ADAPTER_WEIGHTS[..] } else { &WEIGHTS[..] };
    let mut weights: Vec<String> = forms.iter().copied().find(has).map(str::to_owned).into_iter().collect();
    if let Some(index) = weights.first().filter(|name| name.ends_with(".json")) {
        let index = read_document(&folder.join(index))?;
        let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        weights.extend(shards.filter_map(Value::as_str).map(str::to_owned));
    }
    let belongs = |name: &str| match name {
        "config.json" => !is_adapter,
        _ if ADAPTER_TOKENS.contains(&name) => is_adapter,
        _ if name.starts_with("LICENSE") => !name.contains('/'),
        _ if PROCESSOR_FILES.contains(&name) => true,
        _ => DESCRIPTIONS.contains(&name) || is_tokenizer_file(name) || name == card::FILE,
    };
    let mut names: Vec<_> = all.iter().filter(|name| belongs(name) || weights.contains(name)).cloned().collect();
    let experts = all.iter().filter_map(|name| name.strip_suffix("config.json"));
    for expert in experts.filter(|it| has(&"cbtm.json") && it.starts_with(EXPERTS_FOLDER) && it.ends_with('/')) {
        let own: Vec<_> = all.iter().filter_map(|name| name.strip_prefix(expert)).map(str::to_owned).collect();
        names.extend(model_files(&folder.join(expert), &own)?.iter().map(|name| format!("{expert}{name}")));
    }
    Ok(names)
}

/// Whether a repository's file is a whole model's weights.
pub(super) fn is_model_weights(name: &str) -> bool {
    is_weights_file(name) || name.starts_with("pytorch_model") || name.starts_with(EXPERTS_FOLDER)
}

/// Whether a repository's file is an adapter's weights.
pub(super) fn is_adapter_weights(name: &str) -> bool {
    ADAPTER_WEIGHTS.contains(&name) || ADAPTER_TOKENS.contains(&name)
}

/// Whether a repository's file is part of a model, and must not stay beside another.
pub(super) fn is_superseded(name: &str) -> bool {
    is_model_weights(name) || is_adapter_weights(name) || is_tokenizer_file(name) || DESCRIPTIONS.contains(&name)
}

/// The text to send in place of a file that says too much of this machine, or is out of date.
pub(super) fn public_text(path: &Path) -> Result<Option<String>> {
    let spare = path.with_file_name(SPARE_CARD_FILE);
    if path.ends_with(card::FILE) && spare.exists() && ModelCard::read_edited(path).is_some() {
        tracing::info!(
            "sending {SPARE_CARD_FILE} as the card, since {} describes earlier weights; once you have brought that up \
             to date, remove the other",
            path.display()
        );
        return read_text(&spare).map(Some);
    }
    if path.ends_with(card::FILE) && ![JOB_FILE, MERGE_FILE].iter().any(|name| path.with_file_name(name).exists()) {
        return Ok(std::fs::read_to_string(path).ok().and_then(|text| card::without_private_details(&text)));
    }
    if !DESCRIPTIONS.iter().any(|name| path.ends_with(name)) {
        return Ok(None);
    }
    let written = read_document(path)?;
    let mut public = written.clone();
    remove_paths(&mut public);
    Ok((public != written).then(|| format!("{public:#}\n")))
}

fn remove_paths(value: &mut Value) {
    let Value::Object(map) = value else { return };
    map.retain(|key, value| {
        let Some(text) = value.as_str().filter(|text| !text.is_empty()) else {
            remove_paths(value);
            return true;
        };
        if key == "base_model_name_or_path" && is_local(text) {
            // A stranger's tools would look for a relative path on the Hub, and might find someone else's model.
            *value = cached_name(text).into();
            return true;
        }
        let names_a_place = ["_path", "_file", "_dir"].iter().any(|end| key.ends_with(end));
        !(names_a_place && is_local(text))
    });
}

fn is_local(name_or_path: &str) -> bool {
    !is_name(name_or_path) || Path::new(name_or_path).is_dir()
}

/// The Hub name of a folder in the Hub's cache.
fn cached_name(path: &str) -> Option<String> {
    let (repository, _) = path.rsplit_once("/snapshots/")?;
    Some(Path::new(repository).file_name()?.to_str()?.strip_prefix("models--")?.replacen("--", "/", 1))
}
