//! A new adapter, from a job's settings.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use flashover_files::{did_you_mean, refuse};
use serde_json::{Map, Value, json};

use super::sites::{Pattern, Site, is_named, last_parts, saved_whole, sites_of, within_layer};
use super::{ALL_LINEAR, Adapter, MAX_RANK, PREFIX, Start, Target, scale_of};
use crate::config::Config;
use crate::spec::{Kind, ParameterSpec, Spelling, module_of};

const NEVER_TARGETS: [&str; 5] = ["lm_head", "embed_tokens", "embeddings", "embed_in", "embed_out"];

/// PEFT's settings, by its names.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoraOptions {
    /// The rank.
    pub r: usize,
    /// The product of the factors is scaled by this over the rank.
    pub lora_alpha: f64,
    /// Over the root of the rank instead.
    pub use_rslora: bool,
    /// Whether it is DoRA.
    pub use_dora: bool,
    /// The chance of dropping an input of a module's factors.
    pub lora_dropout: f64,
    /// Without these and `target_parameters`, attention and the recurrent blocks are adapted.
    pub target_modules: Vec<String>,
    /// Modules that `target_modules` leaves out.
    pub exclude_modules: Vec<String>,
    /// The layers to adapt; all, if it is empty.
    pub layers_to_transform: Vec<usize>,
    /// The router's and the experts'.
    pub target_parameters: Vec<String>,
    /// What is trained whole.
    pub modules_to_save: Vec<String>,
    /// Other ranks for some targets.
    pub rank_pattern: Map<String, Value>,
    /// Other alphas for some targets.
    pub alpha_pattern: Map<String, Value>,
    /// The only layers that train, and so get factors.
    pub layers: Option<BTreeSet<usize>>,
    /// Whether the embedding and the head train, as they must for new tokens.
    pub trains_tokens: bool,
    /// Whether `A` starts normal with a deviation of one over the rank, and not uniform.
    pub gaussian: bool,
    /// Of `A`'s first values.
    pub seed: u64,
}

impl LoraOptions {
    pub(super) fn has_layer(&self, layer: Option<usize>) -> bool {
        let is_listed = |layer| self.layers_to_transform.is_empty() || self.layers_to_transform.contains(&layer);
        layer.is_some_and(|layer| is_listed(layer) && self.layers.as_ref().is_none_or(|all| all.contains(&layer)))
    }

    pub(super) fn excludes(&self, site: &Site) -> bool {
        self.exclude_modules.iter().any(|name| site.names().any(|own| is_named(own, name)))
    }
}

impl Adapter {
    /// For a model that has none yet, and that `base_name` loads at `revision`.
    pub(crate) fn fresh(
        config: &Config,
        base_name: &str,
        revision: Option<&str>,
        options: &LoraOptions,
    ) -> Result<Self> {
        let root = *config.blueprint.names.roots.last().expect("there is a root");
        let specs = config.rooted(root).parameters();
        let (whole, modules_to_save) = trained_whole(&specs, config, options)?;
        let count = config.layer_count();
        if let Some(layer) = options.layers_to_transform.iter().find(|&&layer| layer >= count) {
            refuse!("layers_to_transform has layer {layer}, but the model's layers are 0 to {}", count - 1);
        }
        let sites = sites_of(&specs);
        let mut chosen = choose(&sites, options)?;
        chosen.retain(|site| !whole.contains_key(&site.spec.name));
        if chosen.is_empty() {
            refuse!(
                "no matrix is left to adapt; none of the targets is in the layers of layers_to_transform and \
                 trainable_layers, and outside exclude_modules and modules_to_save"
            );
        }
        let ranks = Pattern::<usize>::new(&options.rank_pattern, "rank_pattern")?;
        let alphas = Pattern::<f64>::new(&options.alpha_pattern, "alpha_pattern")?;
        let paths = chosen.iter().map(|site| site.path.as_str());
        for (key, entries, unused) in [
            ("rank_pattern", &options.rank_pattern, ranks.unused(paths.clone())),
            ("alpha_pattern", &options.alpha_pattern, alphas.unused(paths)),
        ] {
            if let Some(name) = unused.and_then(|at| entries.keys().nth(at)) {
                refuse!("{key}: `{name}` matches none of the targets");
            }
        }

        let mut targets = BTreeMap::<_, Vec<_>>::new();
        for (at, site) in chosen.iter().enumerate() {
            let rank = ranks.of(&site.path).unwrap_or(options.r);
            if !(1..=MAX_RANK).contains(&rank) {
                refuse!("r is {rank} for {}; it must be from 1 to {MAX_RANK}", site.path);
            }
            // PEFT wraps a module once for each of its parameters, the first innermost.
            let wrappers = chosen[at + 1..].iter().take_while(|later| later.module() == site.module()).count();
            let key_of = |module: &str| format!("{PREFIX}{module}{}", ".base_layer".repeat(wrappers));
            targets.entry(site.spec.name.clone()).or_default().push(Target {
                key: key_of(site.module()),
                saved_key: key_of(&site.served_module()),
                rows: site.rows.clone(),
                rank,
                scale: scale_of(alphas.of(&site.path).unwrap_or(options.lora_alpha), rank, options.use_rslora),
                takes_dropout: site.is_module(),
            });
        }
        let [modules, parameters] = [true, false].map(|is_module| {
            let own = chosen.iter().filter(|site| site.is_module() == is_module);
            Vec::from_iter(own.map(|site| saved_name(site, &sites, config, options)).collect::<BTreeSet<_>>())
        });
        let json = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_name,
            "revision": revision, "inference_mode": true,
            "r": options.r, "lora_alpha": whole_if_it_is(options.lora_alpha), "use_rslora": options.use_rslora, "bias": "none",
            "use_dora": options.use_dora,
            // With any, PEFT refuses to load an adapter that has `target_parameters`.
            "lora_dropout": if parameters.is_empty() { options.lora_dropout } else { 0.0 },
            "target_modules": modules, "target_parameters": Some(parameters).filter(|all| !all.is_empty()),
            "modules_to_save": Some(modules_to_save).filter(|all| !all.is_empty()),
            "rank_pattern": numbers_of(&options.rank_pattern), "alpha_pattern": numbers_of(&options.alpha_pattern),
            "ensure_weight_tying": config.tied && whole.contains_key(&specs[0].name),
        });
        let (dropout, start) = (options.lora_dropout as f32, Start { gaussian: options.gaussian, seed: options.seed });
        let (carried, usual_scale) =
            (BTreeMap::new(), scale_of(options.lora_alpha, options.r.max(1), options.use_rslora));
        let adapter =
            Self { targets, whole, carried, dropout, usual_scale, start, root, json: serde_json::from_value(json)? };
        if let Some(module) = adapter.unfit_for_dora() {
            refuse!(
                "use_dora takes no experts or routers, such as {module}; name other target_modules, or remove the key"
            );
        } else if options.use_dora && config.quantization.is_some() {
            refuse!(
                "use_dora starts from the exact weights, and these are quantized; use the model in full precision, with bnb_qlora"
            );
        }
        Ok(adapter)
    }
}

/// The command line gives a pattern's values as text.
pub(super) fn numbers_of(pattern: &Map<String, Value>) -> Map<String, Value> {
    let number = |value: &Value| value.as_str().and_then(|text| text.trim().parse().ok()).unwrap_or(value.clone());
    pattern.iter().map(|(key, value)| (key.clone(), number(value))).collect()
}

fn whole_if_it_is(number: f64) -> Value {
    if number.fract() == 0.0 && number.abs() < 1e15 { (number as i64).into() } else { number.into() }
}

/// In the model's order. Modules may go by their names in the published checkpoint too.
pub(super) fn choose<'a>(sites: &'a [Site<'a>], options: &LoraOptions) -> Result<Vec<&'a Site<'a>>> {
    let LoraOptions { target_modules: modules, target_parameters: parameters, .. } = options;
    let as_module = |site: &Site, name: &str| match name {
        ALL_LINEAR => site.spec.kind != Kind::Router && site.spec.is_adaptable,
        _ => site.names().any(|it| is_named(it, name)),
    };
    let as_parameter =
        |site: &Site, name: &str| is_named(&site.path, name) || is_named(&format!("{}.weight", site.path), name);
    for (key, names, matches) in [
        ("target_modules", modules, &as_module as &dyn Fn(&Site, &str) -> bool),
        ("target_parameters", parameters, &as_parameter),
        ("exclude_modules", &options.exclude_modules, &as_module),
    ] {
        // Jobs written for PEFT exclude the head, which is never a target here.
        let mut names = names.iter().filter(|name| key != "exclude_modules" || !NEVER_TARGETS.contains(&name.as_str()));
        if let Some(name) = names.find(|name| !sites.iter().any(|site| matches(site, name))) {
            let known: BTreeSet<_> = sites.iter().map(|site| last_parts(&site.path, name.split('.').count())).collect();
            refuse!(
                "{key}: `{name}` matches no matrix of a layer{} (the embedding, the head and norms go in modules_to_save)",
                did_you_mean(name, known.into_iter().chain([ALL_LINEAR]))
            );
        }
    }
    let is_chosen = |site: &&Site| {
        let by_default = modules.is_empty() && parameters.is_empty() && site.spec.kind == Kind::Attention;
        let is_target = by_default
            || modules.iter().any(|name| as_module(site, name))
            || parameters.iter().any(|name| as_parameter(site, name));
        is_target && options.has_layer(site.spec.layer) && !options.excludes(site)
    };
    if let Some(Site { path, .. }) = sites.iter().filter(is_chosen).find(|site| !site.spec.is_adaptable) {
        refuse!("PEFT would not load an adapter with factors on {path}; remove that from target_modules");
    }
    let lists = [("target_modules", modules), ("exclude_modules", &options.exclude_modules)];
    for (site, (key, names)) in sites.iter().flat_map(|site| lists.map(|list| (site, list))) {
        let (named, others): (Vec<_>, Vec<_>) =
            site.of_one_expert.iter().partition(|it| names.iter().any(|name| is_named(it, name)));
        if let Some((named, other)) = named.first().zip(others.first()) {
            let [named, other] = [named, other].map(|path| last_parts(path, 1));
            refuse!("{key} has the experts' `{named}` without `{other}`; they are one matrix, so list both");
        }
    }
    Ok(sites.iter().filter(is_chosen).collect())
}

/// As short as selects nothing else, since servers know only the usual names.
fn saved_name(site: &Site, all: &[Site], config: &Config, options: &LoraOptions) -> String {
    let is_in_some_layers = |name: &String| name.split('.').any(|part| part.parse::<usize>().is_ok());
    let lists = options.target_modules.iter().chain(&options.target_parameters).chain(&options.modules_to_save);
    let has_some_layers = options.layers.is_some() || !options.layers_to_transform.is_empty();
    let (short, within) = (last_parts(&site.path, 1), within_layer(&site.path, site.spec));
    let is_namesake = |other: &Site| is_named(&other.path, short) && !is_named(&other.path, within);
    match site.spec.kind {
        _ if has_some_layers || lists.chain(&options.exclude_modules).any(is_in_some_layers) => &site.path,
        // The towers have modules of the same names.
        _ if site.is_module() && config.is_multimodal() => &site.path,
        Kind::Attention if !all.iter().any(is_namesake) => short,
        _ => within,
    }
    .to_owned()
}

/// The parameters by name, and the modules that PEFT is told of.
pub(super) fn trained_whole(
    specs: &[ParameterSpec],
    config: &Config,
    options: &LoraOptions,
) -> Result<(BTreeMap<String, Spelling>, BTreeSet<String>)> {
    let holds = |spec: &ParameterSpec, name: &str| {
        let mut spellings = spec
            .spellings
            .iter()
            .filter(|_| !matches!(spec.kind, Kind::Experts | Kind::Router) && !spec.stays_float32());
        // PEFT restores modules, and no bare parameter.
        let is_of_module = |tensor: &str| module_of(tensor) != tensor && is_named(module_of(tensor), name);
        spellings.any(|spelling| spelling.tensors.iter().all(|(tensor, _)| is_of_module(tensor)))
    };
    let routers = || specs.iter().filter(|spec| spec.kind == Kind::Router).flat_map(|spec| &spec.spellings);
    let is_router = |name: &&String| routers().any(|it| is_named(module_of(&it.tensors[0].0), name));
    if let Some(name) = options.modules_to_save.iter().find(is_router) {
        refuse!("modules_to_save: `{name}` is a router, which an adapter cannot hold whole; move it to target_modules");
    }
    let (mut whole, mut modules) = (BTreeMap::new(), BTreeSet::new());
    if let Some(name) = options.modules_to_save.iter().find(|name| !specs.iter().any(|spec| holds(spec, name))) {
        let [embedding, head] = [config.embedding_module(), config.head_module()];
        refuse!(
            "modules_to_save: `{name}` is not the embedding ({}), the head ({head}), a norm or a projection that \
             stands alone",
            last_parts(&embedding, 1)
        );
    }
    for spec in specs {
        let name = options.modules_to_save.iter().find(|name| holds(spec, name));
        if spec.has_a_row_per_token() && (name.is_some() || options.trains_tokens) {
            let spelling = if config.tied { 0 } else { spec.spellings.len() - 1 };
            modules.insert(last_parts(module_of(&spec.spellings[spelling].tensors[0].0), 1).to_owned());
            whole.insert(spec.name.clone(), saved_whole(spec, spelling));
        } else if let Some(name) = name {
            // A short name could match the vision tower's modules too.
            let tensors = spec.spellings[0].tensors.iter().map(|(tensor, _)| module_of(tensor).to_owned());
            modules.extend(if config.is_multimodal() { tensors.collect() } else { vec![name.clone()] });
            whole.insert(spec.name.clone(), saved_whole(spec, 0));
        }
    }
    Ok((whole, modules))
}
