//! The job keys that plugins bring.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use flashover_files::{from_value, parse_document, refuse};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::declare::KeyType;
use super::{Job, Key};
use crate::Registration;

/// The heading of the keys that choose plugins. The plugins' own follow them.
const GROUP: &str = "Acceleration";

/// A key of the job, and so a flag, that a plugin declares with [`Registration::with_keys`].
#[derive(Clone, Copy, Debug)]
pub struct PluginKey {
    pub(crate) key: Key,
    default: &'static str,
    /// Checks a value, and gives it the one spelling in which it is saved.
    normalize: fn(&Value, &str) -> Result<Value>,
    pub(crate) section: Option<Section>,
}

/// The section of the framework file that a key stands for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Section {
    pub(crate) path: &'static str,
    pub(crate) settings_of: fn(&Value) -> Result<Value>,
}

impl PluginKey {
    /// A key whose values are of type `T`: a boolean, number, `String` or `PathBuf`, a list of one of those, or
    /// [`Values`](super::Values). `help` is its line in `--help`.
    pub const fn new<T: KeyType + Serialize + DeserializeOwned>(name: &'static str, help: &'static str) -> Self {
        Self {
            key: Key { name, group: GROUP, shape: T::SHAPE, help, describe: T::describe },
            default: "null",
            normalize: |value, origin| Ok(json!(from_value::<T>(value, origin)?)),
            section: None,
        }
    }

    /// Its value, in YAML, in a job that does not set it.
    pub const fn defaulting_to(self, default: &'static str) -> Self {
        Self { default, ..self }
    }

    /// Lists it with the keys of training, which a model's card records.
    pub const fn shaping_training(self) -> Self {
        Self { key: Key { group: "Training", ..self.key }, ..self }
    }

    /// Lists it with the keys of logging, as a tracker's.
    pub const fn about_logging(self) -> Self {
        Self { key: Key { group: "Logging", ..self.key }, ..self }
    }

    /// Makes it stand for the section at `path`, one of the plugin's own, and take that section's place in the framework
    /// file. `settings_of` turns its value into the settings, or into `false` to keep the plugin off, or says what the
    /// key takes.
    pub const fn sets(self, path: &'static str, settings_of: fn(&Value) -> Result<Value>) -> Self {
        Self { section: Some(Section { path, settings_of }), ..self }
    }

    fn default_value(&self) -> Value {
        parse_document(self.default, self.key.name).expect("a plugin key's default is YAML")
    }
}

/// Those of all plugins that are linked in, in the order of the plugins' names.
pub(super) fn linked() -> &'static [&'static PluginKey] {
    static LINKED: LazyLock<Vec<&PluginKey>> = LazyLock::new(|| {
        let mut plugins: Vec<_> = inventory::iter::<Registration>().collect();
        plugins.sort_by_key(|plugin| plugin.name);
        plugins.iter().flat_map(|plugin| plugin.keys).collect()
    });
    &LINKED
}

fn find(name: &str) -> Option<&'static PluginKey> {
    linked().iter().copied().find(|it| it.key.name == name)
}

/// Whether a plugin has this key, which it may also take from those that are otherwise refused or ignored.
pub(super) fn is_taken(name: &str) -> bool {
    find(name).is_some()
}

pub(super) fn defaults() -> Map<String, Value> {
    linked().iter().map(|it| (it.key.name.to_owned(), it.default_value())).collect()
}

pub(super) fn default_of(name: &str) -> Option<Value> {
    find(name).map(PluginKey::default_value)
}

impl Job {
    /// Every key, the plugins' included, in the order of the reference page.
    pub fn keys() -> &'static [Key] {
        static KEYS: LazyLock<Vec<Key>> = LazyLock::new(|| {
            let mut keys = Job::OWN_KEYS.to_vec();
            // A name that is taken is reported when the plugins are checked.
            for PluginKey { key: added, .. } in linked() {
                if keys.iter().all(|key| key.name != added.name) {
                    keys.insert(
                        keys.iter().rposition(|key| key.group == added.group).map_or(0, |last| last + 1),
                        *added,
                    );
                }
            }
            keys
        });
        &KEYS
    }

    /// The value of a [`PluginKey`], unless it is unset or of another type.
    pub fn plugin_key<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        self.plugin_keys.get(name).filter(|value| !value.is_null()).and_then(|value| T::deserialize(value).ok())
    }

    /// Gives a [`PluginKey`] a value, as a job's file would. Null is its default.
    pub fn set_plugin_key(&mut self, name: &str, value: &Value) -> Result<()> {
        let Some(key) = find(name) else { refuse!("`{name}` needs a plugin that is not linked into this program") };
        let value = if value.is_null() { key.default_value() } else { (key.normalize)(value, name)? };
        self.plugin_keys.insert(name.to_owned(), value);
        Ok(())
    }

    /// The settings of all objectives, which mean nothing outside training.
    pub fn objective_keys() -> impl Iterator<Item = &'static str> {
        let objectives = inventory::iter::<Registration>().filter(|plugin| plugin.objective.is_some());
        objectives.flat_map(|plugin| plugin.keys).map(|it| it.key.name).chain([
            "beta",
            "loss_type",
            "ref_model_name_or_path",
        ])
    }

    pub(crate) fn ignored_framework_file(&self) -> Option<&Path> {
        self.origin.ignored_framework_file.as_deref()
    }

    /// Whether a key names an accelerating plugin, as a section of the framework file would.
    pub(super) fn has_acceleration_flag(&self) -> bool {
        let accelerating = inventory::iter::<Registration>().filter(|plugin| plugin.is_acceleration);
        accelerating.flat_map(|plugin| plugin.keys).any(|it| it.section.is_some() && self.is_changed(it.key.name))
    }
}
