//! Reads `generation_config.json`.

use anyhow::Result;
use flashover_files::hub::Repository;
use flashover_files::{from_value, read_document};
use serde_json::{Map, Value};

pub(crate) const GENERATION_FILE: &str = "generation_config.json";

pub(crate) fn read_generation_config(repository: &Repository) -> Result<Option<Map<String, Value>>> {
    let path = repository.fetch(|name| name == GENERATION_FILE)?.pop();
    path.map(|path| from_value(&read_document(&path)?, &path.display().to_string())).transpose()
}

pub(crate) fn eos_ids_of(generation: &Map<String, Value>) -> Vec<u32> {
    let ids = generation.get("eos_token_id").and_then(|ids| from_value(ids, GENERATION_FILE).ok());
    ids.unwrap_or_default()
}
