//! Which of a folder's files make up a saved model.

use std::path::Path;

use anyhow::Result;
use flashover_data::Tokenizer;
use flashover_model::{PROCESSOR_FILES, RECORD_FILE, hash_samples, is_weights_file};
use xxhash_rust::xxh3::Xxh3;

use crate::hashing::hash_file;
use crate::listing::file_names;

/// A model's, an adapter's and an ensemble's. A folder loads only if it has one of them.
pub(crate) const CONFIG_FILES: [&str; 3] = ["config.json", "adapter_config.json", "cbtm.json"];
pub(crate) const ADDED_TOKENS_FILE: &str = "added_tokens_info.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";
/// The job that trained the model.
pub(crate) const JOB_FILE: &str = "flashover_job.json";
/// Marks the model as the result of a merge.
pub(crate) const MERGE_FILE: &str = "flashover_merge.json";
/// Where the card goes when `README.md` is the user's.
pub(crate) const SPARE_CARD_FILE: &str = "README.flashover.md";

const ADAPTER_WEIGHTS_FILES: [&str; 3] =
    ["adapter_model.safetensors", "new_embeddings.safetensors", "token_matrices.safetensors"];
const OTHER_FILES: [&str; 5] = [GENERATION_FILE, ADDED_TOKENS_FILE, RECORD_FILE, "cbtm_router.json", "cbtm_experts"];

/// Whether a file of this name holds a model's or an adapter's tensors, or their index.
pub(crate) fn is_weights(name: &str) -> bool {
    is_weights_file(name) || ADAPTER_WEIGHTS_FILES.contains(&name)
}

/// Whether a file or folder of this name is part of a model, its tokenizer and card aside.
pub(crate) fn is_model_file(name: &str) -> bool {
    is_weights(name) || CONFIG_FILES.contains(&name) || OTHER_FILES.contains(&name) || PROCESSOR_FILES.contains(&name)
}

/// Whether it is one of the tokenizer's files that are saved with a model.
pub(crate) fn is_saved_tokenizer_file(name: &str) -> bool {
    Tokenizer::FILES.contains(&name) || name == "tokenizer.model"
}

/// Whether it says where the model came from, and so must leave with it.
pub(crate) fn is_record(name: &str) -> bool {
    [JOB_FILE, MERGE_FILE, SPARE_CARD_FILE].contains(&name)
}

/// Changes with any edit to the configs, the tokenizer or the chat template of the model in `folder`.
pub(crate) fn companions_fingerprint(folder: &Path) -> Result<String> {
    let is_companion = |name: &String| (is_model_file(name) || is_saved_tokenizer_file(name)) && !is_weights(name);
    let mut hash = Xxh3::new();
    for path in
        file_names(folder)?.into_iter().filter(is_companion).map(|name| folder.join(name)).filter(|it| it.is_file())
    {
        hash_file(&path, &mut hash)?;
    }
    Ok(format!("{:016x}", hash.digest()))
}

/// Tells the weights in `folder` from any others, whatever becomes of the files beside them. `None` if it has none.
pub(crate) fn weights_fingerprint(folder: &Path) -> Result<Option<String>> {
    let (mut hash, mut names) = (Xxh3::new(), file_names(folder)?);
    names.retain(|name| is_weights(name));
    names.iter().try_for_each(|name| hash_samples(&folder.join(name), &mut hash))?;
    Ok((!names.is_empty()).then(|| format!("{:016x}", hash.digest())))
}
