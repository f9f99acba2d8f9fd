//! The plugins that are linked in, and the order in which they run.

use anyhow::{Result, bail};
use flashover_backend::Device;
use flashover_backend::check::Finding;
use flashover_files::from_value_closed;
use flashover_model::Config;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{AccelerationPlugin, Job, PluginKey};

/// Makes a plugin available to any binary that links its crate. A job's framework file or flags then select it.
///
/// ```ignore
/// register_plugin!(Registration::new::<FastNorm>("fast_norm").any_of(&["training.fast_norm"]).on_by_default("{}"));
/// ```
///
/// A crate that no code mentions is not linked, so the binary needs `use that_crate as _;`.
#[macro_export]
macro_rules! register_plugin {
    ($registration:expr $(,)?) => {
        $crate::inventory::submit!($registration);
    };
}

/// A plugin's name, when it is active, and what it must run after.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    pub(crate) name: &'static str,
    description: &'static str,
    pub(crate) all_of: &'static [&'static str],
    pub(crate) any_of: &'static [&'static str],
    pub(crate) architectures: &'static [&'static str],
    after: &'static [&'static str],
    pub(crate) default_settings: Option<&'static str>,
    pub(crate) implied_by: Option<fn(&Job) -> bool>,
    pub(crate) needed_by: Option<fn(&Config) -> bool>,
    pub(crate) keys: &'static [PluginKey],
    pub(crate) tracker: Option<&'static str>,
    pub(crate) objective: Option<&'static str>,
    pub(crate) is_acceleration: bool,
    pub(crate) changes_results: bool,
    pub(crate) learns_whole_texts: bool,
    pub(crate) build: fn(&Value, &str) -> Result<Box<dyn AccelerationPlugin>>,
    self_test: fn(Device) -> Result<Vec<Finding>>,
}

inventory::collect!(Registration);

impl Registration {
    /// Registers `P`, which is deserialized from its section. Unknown keys there are refused.
    pub const fn new<P: AccelerationPlugin + DeserializeOwned>(name: &'static str) -> Self {
        Self {
            name,
            description: "",
            all_of: &[],
            any_of: &[],
            architectures: &[],
            after: &[],
            default_settings: None,
            implied_by: None,
            needed_by: None,
            keys: &[],
            tracker: None,
            objective: None,
            is_acceleration: true,
            changes_results: false,
            learns_whole_texts: false,
            build: |settings, origin| Ok(Box::new(from_value_closed::<P>(settings, origin)?)),
            self_test: P::self_test,
        }
    }

    /// One line for `flashover plugins`.
    pub const fn described_as(self, description: &'static str) -> Self {
        Self { description, ..self }
    }

    /// Active when any of these dotted paths is in the framework file. The settings under them are merged.
    pub const fn any_of(self, any_of: &'static [&'static str]) -> Self {
        Self { any_of, ..self }
    }

    /// Active when all of these paths are there. The first holds the settings; the others may be other plugins'.
    pub const fn all_of(self, all_of: &'static [&'static str]) -> Self {
        Self { all_of, ..self }
    }

    /// Accepts only models of these architectures, such as `MixtralForCausalLM`.
    pub const fn restricted_to(self, architectures: &'static [&'static str]) -> Self {
        Self { architectures, ..self }
    }

    /// Runs after the plugins of these names, if they are linked in. Otherwise plugins run in the order of their names.
    pub const fn after(self, after: &'static [&'static str]) -> Self {
        Self { after, ..self }
    }

    /// Active under `acceleration: auto` without being named, with these settings in YAML, such as `"{}"`. An empty
    /// section has them too.
    pub const fn on_by_default(self, settings: &'static str) -> Self {
        Self { default_settings: Some(settings), ..self }
    }

    /// Active without being named whenever `wanted` holds, under `acceleration: listed` too.
    pub const fn implied_by(self, wanted: fn(&Job) -> bool) -> Self {
        Self { implied_by: Some(wanted), ..self }
    }

    /// Counts as named for a model of which `needs` holds, unless the job turns it off.
    pub const fn needed_by(self, needs: fn(&Config) -> bool) -> Self {
        Self { needed_by: Some(needs), ..self }
    }

    /// Adds keys to every job, and so flags to every command that takes one.
    pub const fn with_keys(self, keys: &'static [PluginKey]) -> Self {
        Self { keys, ..self }
    }

    /// Active whenever `trackers` or `report_to` has this name. It is then [no acceleration](Self::not_acceleration).
    pub const fn tracker_named(self, name: &'static str) -> Self {
        Self { tracker: Some(name), ..self.not_acceleration() }
    }

    /// Active whenever the job's `objective` is this name, and then it must call [`Setup::train_on`](crate::Setup::train_on).
    /// Its keys are refused in any other job.
    pub const fn objective_named(self, name: &'static str) -> Self {
        Self { objective: Some(name), ..self.not_acceleration().changing_results() }
    }

    /// For a plugin that watches or steers a run: `acceleration: none` leaves it on.
    pub const fn not_acceleration(self) -> Self {
        Self { is_acceleration: false, ..self }
    }

    /// For a plugin whose purpose is another result, so that it must not be off unnoticed: a null section is refused,
    /// and so is naming it beside `acceleration: none`.
    pub const fn changing_results(self) -> Self {
        Self { changes_results: true, ..self }
    }

    /// A job that names it learns all of a text that has no response marker, as one with `packing` does.
    pub const fn learning_whole_texts(self) -> Self {
        Self { learns_whole_texts: true, ..self }
    }

    /// Every registration that is linked in, in running order. Fails if they contradict each other.
    pub fn all() -> Result<Vec<Self>> {
        in_order(inventory::iter::<Self>.into_iter().copied().collect())
    }

    /// The plugin's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What it does.
    pub fn description(&self) -> &'static str {
        self.description
    }

    /// The job's `objective` that turns it on, if it is one.
    pub fn objective(&self) -> Option<&'static str> {
        self.objective
    }

    /// The paths that hold its settings.
    pub fn paths(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.all_of.first().into_iter().chain(self.any_of).copied()
    }

    /// Whether `acceleration: auto` turns it on in a job of default keys.
    pub fn is_on_by_default(&self) -> bool {
        self.default_settings.is_some() || self.implied_by.is_some_and(|wanted| wanted(&Job::default()))
    }

    /// Runs its [`AccelerationPlugin::self_test`].
    pub fn self_test(&self, device: Device) -> Result<Vec<Finding>> {
        (self.self_test)(device)
    }
}

/// Whether `path` is `parent` or lies under it.
pub(crate) fn is_within(path: &str, parent: &str) -> bool {
    path.strip_prefix(parent).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

pub(crate) fn in_order(mut waiting: Vec<Registration>) -> Result<Vec<Registration>> {
    // `inventory` iterates in no fixed order.
    waiting.sort_by_key(|plugin| plugin.name);
    check_distinct(&waiting)?;
    let mut ordered = Vec::new();
    while !waiting.is_empty() {
        let is_waiting = |name: &&str| waiting.iter().any(|plugin| plugin.name == *name);
        let Some(next) = waiting.iter().position(|plugin| !plugin.after.iter().any(is_waiting)) else {
            let rules: Vec<_> = waiting.iter().map(|it| format!("{} after {}", it.name, it.after.join(", "))).collect();
            bail!("the plugins' order has a cycle ({}); remove one `after` from a registration", rules.join("; "));
        };
        ordered.push(waiting.remove(next));
    }
    Ok(ordered)
}

fn check_distinct(plugins: &[Registration]) -> Result<()> {
    for (index, plugin) in plugins.iter().enumerate() {
        let name = plugin.name;
        if plugin.paths().next().is_none() && plugin.objective.is_none() {
            bail!("the plugin {name} registers no path; give its registration `any_of` or `all_of`");
        }
        for PluginKey { key, section, .. } in plugin.keys {
            let of_plugins = plugins.iter().flat_map(|plugin| plugin.keys).map(|it| it.key.name);
            let names = Job::OWN_KEYS.iter().map(|it| it.name).chain(of_plugins);
            if names.filter(|&other| other == key.name).count() > 1 {
                bail!("the key `{}` of the plugin {name} is taken; give it another name", key.name);
            } else if let Some(section) = section.filter(|section| plugin.paths().all(|own| own != section.path)) {
                bail!("the key `{}` sets `{}`, which is no path of the plugin {name}", key.name, section.path);
            }
        }
        for other in &plugins[..index] {
            if other.name == name {
                bail!("two plugins are named {name}; rename one, or link only one version of its crate");
            }
            let overlaps = |path: &&str| other.paths().any(|theirs| is_within(path, theirs) || is_within(theirs, path));
            if let Some(path) = plugin.paths().find(overlaps) {
                bail!("the plugins {} and {name} both register `{path}`; give one a path of its own", other.name);
            }
        }
    }
    Ok(())
}
