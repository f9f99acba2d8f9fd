//! The chat template that a job gives, in place of the tokenizer's.

use std::path::Path;

use anyhow::{Context, Result};
use flashover_files::{expand_home, read_document, read_text, refuse};

use super::config::DataConfig;
use crate::forms::unescape_line_breaks;
use crate::settings::DataSettings;

/// From its `chat_template` or from its `data_config`.
pub(super) fn given_template(settings: &DataSettings, config: &DataConfig) -> Result<Option<String>> {
    let from_job = settings.chat_template.as_deref().filter(|text| !text.is_empty()).map(source_of).transpose()?;
    match (from_job, config.chat_template.clone()) {
        (Some(one), Some(other)) if one.trim() != other.trim() => {
            refuse!("the job's `chat_template` and its data_config give different chat templates; remove one")
        }
        (from_job, from_config) => Ok(from_config.or(from_job)),
    }
}

/// Text with no Jinja in it can print no message, so it is taken for a path.
fn source_of(text: &str) -> Result<String> {
    if text.contains("{{") || text.contains("{%") {
        return Ok(unescape_line_breaks(text));
    }
    let path = expand_home(text);
    let path = Path::new(&path);
    if !path.is_file() {
        refuse!(
            "chat_template `{text:.80}` is no file, and as a Jinja template it prints no message; give a template's \
             text, or the path of a file that holds one, or name a model in chat_template_path"
        );
    } else if path.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("json")) {
        return read_text(path).context("chat_template");
    }
    match read_document(path)?["chat_template"].as_str() {
        Some(source) => Ok(source.into()),
        None => refuse!("{} has no text under the key `chat_template`", path.display()),
    }
}
