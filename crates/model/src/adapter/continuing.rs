//! An adapter that exists trains on with its own settings, so a job that asks for others is refused.

use std::collections::BTreeSet;

use anyhow::Result;
use flashover_files::refuse;
use serde_json::{Map, Value};

use super::fresh::{choose, numbers_of, trained_whole};
use super::sites::{Site, is_named, sites_of};
use super::{Adapter, LoraOptions};
use crate::config::Config;

impl Adapter {
    /// Refuses a key that `is_given` and that differs from the settings of this adapter, which `config` has.
    pub(crate) fn check_against(
        &self,
        config: &Config,
        options: &LoraOptions,
        is_given: &dyn Fn(&str) -> bool,
    ) -> Result<()> {
        let number = |key: &str, usual: f64| self.json.get(key).and_then(Value::as_f64).unwrap_or(usual);
        let token_modules: Vec<_> = config.listed_token_changes().into_iter().map(|(_, it)| it.module).collect();
        let has_pattern = |key: &str, pattern: &Map<String, Value>| {
            let entries = |all: Map<String, Value>| {
                let of_layers = all.into_iter().filter(|(name, _)| !token_modules.contains(name));
                BTreeSet::from_iter(of_layers.map(|(name, value)| (name, value.as_f64().map(f64::to_bits))))
            };
            entries(self.json.get(key).and_then(Value::as_object).cloned().unwrap_or_default())
                == entries(numbers_of(pattern))
        };
        let mut plain = config.rooted(self.root);
        (plain.adapter, plain.token_changes) = Default::default();
        let specs = plain.parameters();
        let sites = sites_of(&specs);
        let own: Vec<_> = sites.iter().filter(|site| self.adapts(site)).collect();
        let mut options = options.clone();
        options.target_modules.retain(|name| !token_modules.iter().any(|module| is_named(module, name)));
        let wanted = choose(&sites, &options)?;
        let (whole, _) = trained_whole(&specs, config, &options)?;

        // The job need not repeat the other key of targets, nor the adapter's layers.
        let layers: BTreeSet<_> = own.iter().filter_map(|site| site.spec.layer).collect();
        let has = |sites: &[&Site], site: &Site| sites.iter().any(|other| other.path == site.path);
        let is_extra = |site: &&Site| {
            site.spec.layer.is_some_and(|layer| layers.contains(&layer))
                && !self.whole.contains_key(&site.spec.name)
                && !has(&own, site)
        };
        let has_targets = |of_modules: bool| {
            let is_lacking = |site: &&Site| site.is_module() == of_modules && !has(&wanted, site);
            let is_in_layers = |site: &&&Site| options.has_layer(site.spec.layer);
            !wanted.iter().any(is_extra) && !own.iter().filter(is_in_layers).any(is_lacking)
        };
        // New tokens add the embedding and the head.
        let is_saved_whole = |name: &String| whole.contains_key(name) || ["embedding", "head"].contains(&name.as_str());
        let keeps_dropout = own.iter().all(|site| site.is_module());
        let agreements = [
            ("r", number("r", 8.0) == options.r as f64),
            ("lora_alpha", number("lora_alpha", 8.0) == options.lora_alpha),
            ("use_rslora", (self.json.get("use_rslora") == Some(&true.into())) == options.use_rslora),
            ("use_dora", self.is_decomposed() == options.use_dora),
            ("lora_dropout", !keeps_dropout || number("lora_dropout", 0.0) == options.lora_dropout),
            ("rank_pattern", has_pattern("rank_pattern", &options.rank_pattern)),
            ("alpha_pattern", has_pattern("alpha_pattern", &options.alpha_pattern)),
            ("exclude_modules", !own.iter().any(|site| options.excludes(site))),
            ("layers_to_transform", layers == options.layers_to_transform.iter().copied().collect()),
            ("target_modules", options.target_modules.is_empty() || has_targets(true)),
            ("target_parameters", options.target_parameters.is_empty() || has_targets(false)),
            (
                "modules_to_save",
                whole.keys().all(|it| self.whole.contains_key(it)) && self.whole.keys().all(is_saved_whole),
            ),
        ];
        let is_empty = |key: &str| key == "layers_to_transform" && options.layers_to_transform.is_empty();
        if let Some((key, _)) = agreements.into_iter().find(|&(key, agrees)| is_given(key) && !agrees && !is_empty(key))
        {
            let own = self.json.get(key).filter(|value| !value.is_null());
            refuse!(
                "the model is an adapter, whose {key}{} differs from the job's; remove that key to train it further, or \
                 start a new adapter on its base model or on the result of `flashover merge --adapter`",
                own.map(|value| format!(" ({value})")).unwrap_or_default()
            );
        }
        Ok(())
    }

    pub(super) fn adapts(&self, site: &Site) -> bool {
        self.targets.get(&site.spec.name).is_some_and(|targets| targets.iter().any(|target| target.rows == site.rows))
    }
}
