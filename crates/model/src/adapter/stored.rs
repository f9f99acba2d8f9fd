//! An adapter that PEFT or Flashover saved. As in PEFT, its config says what is adapted, and other factors are left out.

mod idle;
mod token_matrices;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use flashover_files::hub::Repository;
use flashover_files::{read_document, refuse};
use serde_json::json;

use self::idle::exclude;
use super::settings::{Choice, Settings, refuse_variants};
use super::sites::{Site, last_parts, saved_whole, sites_of};
use super::{Adapter, CONFIG_FILE, MAX_RANK, PREFIX, Target, WEIGHTS_FILE, older_forms};
use crate::config::Config;
use crate::keys::Keys;
use crate::spec::ParameterSpec;
use crate::weights::TensorFiles;

/// Where Flashover 0.1 put the embedding and the head under `lora_post_process_for_vllm`.
const TOKEN_MATRICES_FILE: &str = "token_matrices.safetensors";

/// A folder's config and mapped tensors.
pub(crate) struct Stored {
    keys: Keys,
    pub(crate) files: TensorFiles,
}

impl Stored {
    pub(crate) fn open(repository: &Repository) -> Result<Self> {
        let path = repository.fetch(|name| name == CONFIG_FILE)?.pop().unwrap_or(repository.folder().join(CONFIG_FILE));
        let keys = Keys::new(read_document(&path)?, &path.display().to_string())?;
        refuse_variants(&keys)?;
        let has = |name: &&str| repository.files().iter().any(|file| file == name);
        let Some(weights) = [WEIGHTS_FILE, "adapter_model.bin"].into_iter().find(has) else {
            refuse!("{} has {CONFIG_FILE} but no {WEIGHTS_FILE}", repository.folder().display());
        };
        let files = TensorFiles::open(&repository.fetch(|name| name == weights || name == TOKEN_MATRICES_FILE)?)?;
        Ok(Self { keys, files })
    }

    pub(crate) fn in_folder(folder: &Path) -> Result<Self> {
        Self::open(&Repository::local(folder)?)
    }

    /// The base model's name, and its revision if that is pinned.
    pub(crate) fn base(&self) -> Result<(String, Option<String>)> {
        const KEY: &str = "base_model_name_or_path";
        let name = self.keys.get(KEY)?.ok_or_else(|| self.keys.fault(KEY, "is missing; set that key in the job"))?;
        Ok((name, self.keys.get("revision")?))
    }

    /// Puts the adapter on `config`, whose vocabulary and tying follow the saved embedding.
    pub(crate) fn attach(&mut self, config: &mut Config, base_name: &str, revision: Option<&str>) -> Result<()> {
        let (mut settings, names) = (Settings::read(&self.keys)?, config.blueprint.names);
        let root = self.files.names().iter().find_map(|name| names.root_of(name.strip_prefix(PREFIX)?));
        let root = root.unwrap_or(names.root);
        let idle = self.drop_idle_factors(&config.rooted(root))?;
        let rooted_specs = |config: &Config| config.rooted(root).parameters();
        let token_modules = [config.rooted(root).embedding_module(), config.head_module()];
        settings.resolve_targets(&sites_of(&rooted_specs(config)), &token_modules.each_ref().map(String::as_str));
        older_forms::drop_wrapped_copies(&mut self.files);
        let (changes, carried) = self.attach_token_matrices(config, &token_modules[0], &settings)?;

        let specs = rooted_specs(config);
        let mut whole = BTreeMap::new();
        for spec in specs.iter().filter(|spec| !carried.contains_key(&spec.name)) {
            let mut spellings = (0..spec.spellings.len()).map(|spelling| saved_whole(spec, spelling));
            let saved = spellings.find(|spelling| self.files.shape(&spelling.tensors[0].0).is_some());
            whole.extend(saved.map(|saved| (spec.name.clone(), saved)));
        }
        let mut json = self.keys.as_written();
        json.extend([("base_model_name_or_path".into(), json!(base_name)), ("revision".into(), json!(revision))]);
        if settings.is_all_linear() {
            // As PEFT saves it, so that a name can be added.
            let sites = sites_of(&specs);
            let paths =
                sites.iter().flat_map(|it| if it.is_module() { vec![&it.path] } else { it.published.iter().collect() });
            // Towers have modules of the same short names.
            let names = paths.map(|it| if config.is_multimodal() { it.as_str() } else { last_parts(it, 1) });
            json.insert("target_modules".into(), json!(names.collect::<BTreeSet<_>>()));
        }
        exclude(&mut json, &idle);
        let dropout = self.keys.get("lora_dropout")?.unwrap_or(0.0);
        if !(0.0..1.0).contains(&dropout) {
            return Err(self.keys.fault("lora_dropout", "must be at least 0 and below 1"));
        }
        let (targets, usual_scale) = (self.targets(&specs, &settings)?, settings.usual_scale());
        if targets.is_empty() && changes.is_empty() && self.files.names().is_empty() {
            return Err(self.keys.fault("target_modules", "selects none of the adapter's factors"));
        }
        let adapter = Adapter { targets, whole, carried, dropout, usual_scale, start: Default::default(), root, json };
        if adapter.unfit_for_dora().is_some() || (adapter.is_decomposed() && !changes.is_empty()) {
            return Err(self.keys.fault(
                "use_dora",
                "is set for experts, routers, the embedding or the head; merge the adapter in PEFT",
            ));
        }
        (config.adapter, config.token_changes) = (Some(Arc::new(adapter)), changes);
        Ok(())
    }

    fn targets(&mut self, specs: &[ParameterSpec], settings: &Settings) -> Result<BTreeMap<String, Vec<Target>>> {
        let (sites, mut targets) = (sites_of(specs), BTreeMap::<_, Vec<_>>::new());
        let one_by_one = older_forms::stack_experts(&mut self.files, &sites)?;
        for site in &sites {
            let Some((key, rank)) = self.factors_of(site) else { continue };
            let Some(choice) = settings.choice_for(site, rank) else {
                self.files.remove(&format!("{key}.lora_magnitude_vector"));
                ["A", "B"].iter().for_each(|factor| self.files.remove(&format!("{key}.lora_{factor}.weight")));
                continue;
            };
            self.check_rank(&site.path, rank, &choice)?;
            let is_rescaled = |module: &&String| settings.choice(module, 1, true).scale != choice.scale;
            if let Some(module) = site.published.iter().find(is_rescaled).filter(|_| one_by_one.contains(&site.path)) {
                let problem = format!(
                    "or alpha_pattern gives {module} another scale in transformers 5 than it was trained with; merge \
                     the adapter with transformers 4"
                );
                return Err(self.keys.fault("use_rslora", &problem));
            }
            let (rows, scale, takes_dropout) = (site.rows.clone(), choice.scale, choice.is_module);
            let target = Target { saved_key: key.clone(), key, rows, rank, scale, takes_dropout };
            targets.entry(site.spec.name.clone()).or_default().push(target);
        }
        Ok(targets)
    }

    /// The scale is alpha over the config's rank, which PEFT too refuses unless it is the tensors'.
    fn check_rank(&self, target: &str, rank: usize, choice: &Choice) -> Result<()> {
        if rank == choice.rank {
            return Ok(());
        }
        let problem = format!("or rank_pattern gives {target} the rank {}, but its factors have {rank}", choice.rank);
        Err(self.keys.fault("r", &problem))
    }

    /// Their key and rank. A module's two stacks of experts are told apart by their shapes.
    fn factors_of(&self, site: &Site) -> Option<(String, usize)> {
        let (&inputs, matrices) = (site.spec.shape.last()?, if site.spec.is_expert() { site.spec.shape[0] } else { 1 });
        let modules = [site.module().to_owned(), site.served_module()];
        let wrapped = modules.clone().map(|module| module + ".base_layer");
        // PEFT wraps the first of two stacks innermost, which tells even square ones apart.
        let (first, second) = if site.path.ends_with("up_proj") { (&wrapped, &modules) } else { (&modules, &wrapped) };
        first.iter().chain(second).chain(&site.published).map(|module| format!("{PREFIX}{module}")).find_map(|key| {
            let shape = |factor: &str| self.files.shape(&format!("{key}.lora_{factor}.weight"));
            let (&[rows, width], &[outputs, _]) = (shape("A")?, shape("B")?) else { return None };
            let fits = (width, outputs) == (inputs, site.rows.len()) && (1..=MAX_RANK).contains(&(rows / matrices));
            fits.then_some((key, rows / matrices))
        })
    }
}
