//! A saved `adapter_config.json`, with the meaning that PEFT gives each field: which matrices have factors, and at what
//! rank and scale. A field that changes the mathematics otherwise is refused.

use anyhow::Result;
use fancy_regex::Regex;
use serde_json::{Map, Value};

use super::sites::{Pattern, Site, is_named, last_parts};
use super::{ALL_LINEAR, CONFIG_FILE, scale_of};
use crate::keys::Keys;

/// The fields that are read, here or with the tensors.
const HONOURED: &str = "peft_type task_type base_model_name_or_path revision r lora_alpha use_rslora use_dora lora_dropout bias \
    target_modules exclude_modules target_parameters layers_to_transform layers_pattern rank_pattern alpha_pattern \
    modules_to_save ensure_weight_tying init_lora_weights";
/// These describe the file, or count only with a value of another field that is refused.
const INERT: &str = "peft_version auto_mapping inference_mode runtime_config megatron_core qalora_group_size \
    loftq_config eva_config corda_config astra_config lora_ga_config";
/// What PEFT adapts in our families if `target_modules` is null.
pub(super) const USUAL_MODULES: [&str; 3] = ["q_proj", "v_proj", "query_key_value"];

pub(super) struct Settings {
    modules: Names,
    excluded: Names,
    parameters: Vec<String>,
    layers: Vec<usize>,
    /// Whether `layers_pattern` finds a layer's index.
    finds_layers: bool,
    rank: usize,
    alpha: f64,
    is_stabilized: bool,
    ranks: Pattern<usize>,
    alphas: Pattern<f64>,
}

/// A list names modules by their ends. A string is a regular expression for a whole name.
enum Names {
    Listed(Vec<String>),
    Matching(Box<Regex>),
    AllLinear,
}

/// How PEFT adapts one matrix.
pub(super) struct Choice {
    pub(super) rank: usize,
    pub(super) scale: f32,
    /// And not as a bare parameter, which takes no dropout.
    pub(super) is_module: bool,
}

/// Every other field of PEFT's turns on a variant of LoRA, as one from a later version is likely to.
pub(super) fn refuse_variants(keys: &Keys) -> Result<()> {
    keys.require("peft_type", &["LORA".into()])?;
    keys.require("task_type", &["CAUSAL_LM".into()])?;
    keys.require("bias", &["none".into()])?;
    // The other ways to start also change the base model's weights, or freeze a factor.
    let starts = [true.into(), false.into(), "gaussian".into(), "eva".into(), "orthogonal".into()];
    keys.require("init_lora_weights", &starts)?;
    let is_known = |key: &str| HONOURED.split_whitespace().chain(INERT.split_whitespace()).any(|known| known == key);
    let is_off = |value: &Value| {
        // An empty mapping is a variant with its default settings.
        value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty)
    };
    match keys.as_written().into_iter().find(|(key, value)| !is_known(key) && !is_off(value)) {
        Some((key, _)) => Err(keys.fault(
            &key,
            "is set, and Flashover does not implement it; merge the adapter in PEFT, with merge_and_unload, and name \
             the result",
        )),
        None => Ok(()),
    }
}

impl Settings {
    pub(super) fn read(keys: &Keys) -> Result<Self> {
        let pattern = |key| anyhow::Ok(keys.get::<Map<_, _>>(key)?.unwrap_or_default());
        let layer_lists: Vec<String> = keys.get("layers_pattern")?.unwrap_or_default();
        let is_list_of_layers = |list: &String| {
            Regex::new(&format!(r"^(.*\.)?({list})$")).is_ok_and(|list| list.is_match("model.layers").unwrap_or(false))
        };
        Ok(Self {
            modules: Names::read(keys, "target_modules", &USUAL_MODULES)?,
            excluded: Names::read(keys, "exclude_modules", &[])?,
            parameters: keys.get("target_parameters")?.unwrap_or_default(),
            layers: keys.get("layers_to_transform")?.unwrap_or_default(),
            finds_layers: layer_lists.is_empty() || layer_lists.iter().any(is_list_of_layers),
            rank: keys.get("r")?.unwrap_or(8),
            alpha: keys.get("lora_alpha")?.unwrap_or(8.0),
            is_stabilized: keys.flag("use_rslora")?,
            ranks: Pattern::new(&pattern("rank_pattern")?, &format!("{CONFIG_FILE}: rank_pattern"))?,
            alphas: Pattern::new(&pattern("alpha_pattern")?, &format!("{CONFIG_FILE}: alpha_pattern"))?,
        })
    }

    /// In a family whose experts transformers 4 had as modules, PEFT takes a regular expression for the last parts of
    /// the names that it matches, in whichever layer.
    pub(super) fn resolve_targets(&mut self, sites: &[Site], token_modules: &[&str]) {
        if matches!(self.modules, Names::Matching(_)) && sites.iter().any(Site::has_a_module_per_expert) {
            let old_names = sites.iter().flat_map(|site| site.published.iter().map(|old| site.beside(old)));
            let paths = sites.iter().flat_map(Site::names).chain(token_modules.iter().copied()).map(str::to_owned);
            let matched = paths.chain(old_names).filter(|path| self.modules.has(path));
            self.modules = Names::Listed(matched.map(|path| last_parts(&path, 1).to_owned()).collect());
        }
    }

    /// Of a target that no pattern matches.
    pub(super) fn usual_scale(&self) -> f32 {
        scale_of(self.alpha, self.rank.max(1), self.is_stabilized)
    }

    pub(super) fn is_all_linear(&self) -> bool {
        matches!(self.modules, Names::AllLinear)
    }

    /// For a site whose factors have this `rank`. `None` if it is not a target.
    pub(super) fn choice_for(&self, site: &Site, rank: usize) -> Option<Choice> {
        let is_parameter = |path: &str| self.parameters.iter().any(|name| is_named(path, name));
        if site.is_module() {
            let weight = format!("{}.weight", site.path);
            return match self.targets(&site.path, site.spec.layer) {
                true => Some(self.choice(&site.path, 1, true)),
                false => is_parameter(&weight).then(|| self.choice(&weight, 1, false)),
            };
        }
        // transformers 4 had modules here. PEFT takes their names for the parameter's, in all layers, and gives a
        // matrix that joins two of them twice the rank and alpha.
        let is_listed = |old: &String| self.modules.has(old) || self.modules.has(&site.beside(old));
        let as_parameter = is_parameter(&site.path).then(|| self.choice(&site.path, 1, false));
        // In families that PEFT does not convert, such a name means only the dense layers' modules.
        match site.published.iter().all(is_listed) && as_parameter.as_ref().is_none_or(|it| it.rank != rank) {
            true => Some(self.choice(&site.path, site.published.len(), false)),
            false => as_parameter,
        }
    }

    /// Whether a module is a target. The embedding and the head are in no `layer`.
    pub(super) fn targets(&self, module: &str, layer: Option<usize>) -> bool {
        let is_in_layers = || self.finds_layers && layer.is_some_and(|layer| self.layers.contains(&layer));
        let is_narrowed_away = match &self.modules {
            Names::Listed(names) => !(self.layers.is_empty() || is_in_layers() || names.iter().any(|it| it == module)),
            Names::AllLinear => layer.is_none(),
            Names::Matching(_) => false,
        };
        self.modules.has(module) && !self.excluded.has(module) && !is_narrowed_away
    }

    /// For the target that PEFT knows by `name`, which joins that many `modules` of transformers 4.
    pub(super) fn choice(&self, name: &str, modules: usize, is_module: bool) -> Choice {
        let rank = self.ranks.of(name).unwrap_or(self.rank.saturating_mul(modules));
        let alpha = self.alphas.of(name).unwrap_or(self.alpha * modules as f64);
        Choice { rank, scale: scale_of(alpha, rank, self.is_stabilized), is_module }
    }
}

impl Names {
    fn read(keys: &Keys, key: &str, usual: &[&str]) -> Result<Self> {
        Ok(match keys.get::<Value>(key)? {
            None => Self::Listed(usual.iter().map(|&name| name.to_owned()).collect()),
            Some(Value::String(text)) if text.eq_ignore_ascii_case(ALL_LINEAR) => Self::AllLinear,
            Some(Value::String(text)) => {
                let unread = |_| keys.fault(key, "is not a regular expression that Flashover reads; list the modules");
                Self::Matching(Box::new(Regex::new(&format!("^(?:{text})$")).map_err(unread)?))
            }
            Some(_) => Self::Listed(keys.get(key)?.unwrap_or_default()),
        })
    }

    fn has(&self, module: &str) -> bool {
        match self {
            Self::Listed(names) => names.iter().any(|name| is_named(module, name)),
            Self::Matching(regex) => regex.is_match(module).unwrap_or(false),
            Self::AllLinear => true,
        }
    }
}
