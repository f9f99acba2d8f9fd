//! The registry of model families.

use anyhow::Result;
use flashover_files::refuse;

use crate::blueprint::Blueprint;
use crate::keys::Keys;

/// One architecture of transformers: how to turn its config into a [`Blueprint`].
#[derive(Debug)]
pub struct Family {
    pub(crate) architecture: &'static str,
    pub(crate) model_type: &'static str,
    pub(crate) describe: fn(&Keys) -> Result<Blueprint>,
    pub(crate) defaults: &'static str,
    /// Whether its decoder's settings are under `text_config`, beside those of a vision tower.
    pub(crate) is_multimodal: bool,
    /// False if a config with only that `model_type` means another family.
    owns_model_type: bool,
    /// Of models that bring their own code for this architecture, and that are saved as `model_type`.
    other_model_types: &'static [&'static str],
}

inventory::collect!(Family);

/// Makes a [`Family`] known to every program that links this crate.
#[macro_export]
macro_rules! register_family {
    ($family:expr $(,)?) => {
        $crate::inventory::submit!($family);
    };
}

impl Family {
    /// For the configs that have this class in `architectures`, and this `model_type`.
    pub const fn new(
        architecture: &'static str,
        model_type: &'static str,
        describe: fn(&Keys) -> Result<Blueprint>,
    ) -> Self {
        Self {
            architecture,
            model_type,
            describe,
            defaults: "{}",
            is_multimodal: false,
            owns_model_type: true,
            other_model_types: &[],
        }
    }

    /// A JSON object: what transformers assumes for a key that `config.json` lacks, where that is not null or false.
    pub const fn with_defaults(self, defaults: &'static str) -> Self {
        Self { defaults, ..self }
    }

    pub(crate) const fn multimodal(self) -> Self {
        Self { is_multimodal: true, ..self }
    }

    pub(crate) const fn borrowing_its_model_type(self) -> Self {
        Self { owns_model_type: false, ..self }
    }

    pub(crate) const fn also_typed(self, other_model_types: &'static [&'static str]) -> Self {
        Self { other_model_types, ..self }
    }

    /// By architecture.
    pub(crate) fn all() -> Vec<&'static Self> {
        let mut all: Vec<_> = inventory::iter::<Self>().collect();
        all.sort_by_key(|family| family.architecture.to_lowercase());
        all
    }

    /// By `architectures` or, without that, by `model_type`.
    pub(crate) fn identify(keys: &Keys) -> Result<&'static Self> {
        let architecture = keys.get::<Vec<String>>("architectures")?.unwrap_or_default().into_iter().next();
        let (model_type, mut found) = (keys.get::<String>("model_type")?, Self::all());
        let (key, name) = match (&architecture, &model_type) {
            (Some(name), _) => ("architectures", name),
            (None, Some(name)) => ("model_type", name),
            (None, None) => return Err(keys.fault("architectures", "is missing, and so is model_type")),
        };
        found.retain(|it| {
            if architecture.is_some() { it.architecture == name } else { it.owns_model_type && it.model_type == name }
        });
        let family = match found[..] {
            [family] => family,
            [] => {
                let known = Vec::from_iter(Self::all().iter().map(|family| family.architecture)).join(", ");
                let problem = format!(
                    "is {name}, which Flashover lacks; docs/models.md lists the models that it trains and says how a \
                     family is added. It has {known}"
                );
                return Err(keys.fault(key, &problem));
            }
            _ => refuse!("two families are registered for {name}; link only one of them"),
        };
        // transformers goes by the type and vLLM by the architecture, so a model that mixes them has no one meaning.
        match &model_type {
            Some(other) if other != family.model_type && !family.other_model_types.contains(&other.as_str()) => {
                Err(keys.fault("model_type", &format!("is {other}, but that of {name} is {}", family.model_type)))
            }
            _ => Ok(family),
        }
    }
}
