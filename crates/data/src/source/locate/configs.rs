//! The `configs` at the top of a data set's README, which name its subsets and the files of their splits.

use std::path::Path;

use anyhow::Result;
use flashover_files::{did_you_mean, parse_document, printable, printable_path, refuse};
use serde_json::Value;

use super::some_of;

pub(super) const README: &str = "README.md";
/// Keys of a config with which `datasets` would read other rows or columns from the same files.
const UNSUPPORTED: [&str; 5] = ["filters", "skiprows", "nrows", "names", "column_names"];

pub(super) struct Configs(Vec<Config>);

pub(super) struct Config {
    name: String,
    keys: Value,
}

impl Configs {
    /// `None` if there is no such file, or it has no configs.
    pub fn read(readme: &Path) -> Result<Option<Self>> {
        let text = std::fs::read(readme).unwrap_or_default();
        let text = String::from_utf8_lossy(&text).replace("\r\n", "\n");
        let metadata = text.trim_start_matches('\u{feff}').trim_start().strip_prefix("---");
        let metadata = metadata.and_then(|rest| Some(rest.split_once("\n---")?.0));
        let Some(metadata) = metadata.filter(|metadata| metadata.contains("\nconfigs:")) else { return Ok(None) };
        let metadata = parse_document(metadata, &printable_path(readme))?;
        // Older cards list bare names here, which say nothing of files.
        let named = items(&metadata["configs"]).iter().filter(|keys| keys.get("config_name").is_some());
        let configs: Vec<_> =
            named.map(|keys| Config { name: text_of(&keys["config_name"]), keys: keys.clone() }).collect();
        Ok((!configs.is_empty()).then_some(Self(configs)))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|config| config.name == name)
    }

    /// The config called `name`, or the default one if that is empty.
    pub fn get(&self, name: &str, origin: &str) -> Result<&Config> {
        let is_default =
            |config: &Config| self.0.len() == 1 || config.name == "default" || config.keys["default"] == true;
        let is_wanted = |config: &&Config| if name.is_empty() { is_default(config) } else { config.name == name };
        let names = || self.0.iter().map(|config| config.name.as_str());
        let Some(config) = self.0.iter().find(is_wanted) else {
            if name.is_empty() {
                refuse!("{origin} has several subsets ({}); name one, as {origin}/SUBSET", some_of(names()));
            }
            refuse!("{origin} has no subset `{}`{}", printable(name), printable(&did_you_mean(name, names())));
        };
        if let Some(key) = UNSUPPORTED.iter().find(|key| !config.keys[key].is_null()) {
            refuse!("the README of {origin} reads its files with `{key}`, which is not supported; export the data set");
        }
        Ok(config)
    }
}

impl Config {
    /// The folder that its files are in, if it is not the top one.
    pub fn folder(&self) -> &str {
        self.keys["data_dir"].as_str().unwrap_or_default().trim_start_matches("./").trim_end_matches('/')
    }

    /// Each split's name and globs. If there are none, the files' names tell the splits.
    pub fn splits(&self) -> Vec<(String, Vec<String>)> {
        let globs = |listed: &Value| items(listed).iter().map(text_of).collect();
        match &self.keys["data_files"] {
            Value::Null => Vec::new(),
            Value::Object(splits) => splits.iter().map(|(split, listed)| (split.clone(), globs(listed))).collect(),
            Value::Array(splits) if splits.iter().all(Value::is_object) => {
                splits.iter().map(|split| (text_of(&split["split"]), globs(&split["path"]))).collect()
            }
            listed => vec![("train".into(), globs(listed))],
        }
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// YAML reads a name such as `2020` as a number.
fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}
