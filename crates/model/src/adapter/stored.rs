//! An adapter that PEFT or Flashover saved. Its tensors say what it adapts and at which ranks; its config gives the scales.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use flashover_files::hub::Repository;
use flashover_files::{read_document, refuse};
use serde_json::{Map, Value};

use super::sites::{Pattern, Site, saved_whole, sites_of};
use super::{Adapter, CONFIG_FILE, MAX_RANK, PREFIX, TOKEN_MATRICES_FILE, Target, WEIGHTS_FILE, scale_of};
use crate::Config;
use crate::config::Keys;
use crate::weights::TensorFiles;

/// A folder's config and mapped tensors.
pub(crate) struct Stored {
    keys: Keys,
    pub(crate) files: Arc<TensorFiles>,
}

impl Stored {
    pub(crate) fn open(repository: &Repository) -> Result<Self> {
        let path = repository.fetch(|name| name == CONFIG_FILE)?.pop().unwrap_or(repository.folder().join(CONFIG_FILE));
        let keys = Keys::new(read_document(&path)?, &path.display().to_string())?;
        keys.require("peft_type", &["LORA".into()])?;
        keys.require("bias", &["none".into()])?;
        for key in ["use_dora", "lora_bias", "fan_in_fan_out", "use_qalora"] {
            keys.require(key, &[false.into()])?;
        }
        for key in ["alora_invocation_tokens", "layer_replication", "trainable_token_indices", "arrow_config"] {
            keys.require(key, &[])?;
        }
        // The other ways to start also change the base model's weights.
        keys.require(
            "init_lora_weights",
            &[true.into(), false.into(), "gaussian".into(), "eva".into(), "orthogonal".into()],
        )?;
        let has = |name: &&str| repository.files().iter().any(|file| file == name);
        let Some(weights) = [WEIGHTS_FILE, "adapter_model.bin"].into_iter().find(has) else {
            refuse!("{} has {CONFIG_FILE} but no {WEIGHTS_FILE}", repository.folder().display());
        };
        let files = TensorFiles::open(&repository.fetch(|name| name == weights || name == TOKEN_MATRICES_FILE)?)?;
        Ok(Self { keys, files: Arc::new(files) })
    }

    pub(crate) fn in_folder(folder: &Path) -> Result<Self> {
        Self::open(&Repository::local(folder)?)
    }

    pub(crate) fn base_name(&self) -> Result<String> {
        const KEY: &str = "base_model_name_or_path";
        self.keys.get(KEY)?.ok_or_else(|| self.keys.fault(KEY, "is missing; set that key in the job"))
    }

    /// Puts the adapter on `config`, whose vocabulary and tying follow the saved embedding.
    pub(crate) fn attach(&self, config: &mut Config, base_name: &str) -> Result<()> {
        let names = config.family.dialect;
        let [embedding, head] =
            [names.embedding, names.head[names.head.len() - 1]].map(|name| format!("{PREFIX}{name}"));
        if let Some(&[rows, _]) = self.files.shape(&embedding).or(self.files.shape(&head)) {
            config.set_vocabulary(rows)?;
        }
        // Unless it is told otherwise, PEFT trains a copy of the one that is listed.
        let (saved_embedding, saved_head) = (self.files.get(&embedding), self.files.get(&head));
        config.tied &=
            saved_embedding == saved_head || (saved_head.is_none() && self.keys.flag("ensure_weight_tying")?);

        let specs = config.parameters();
        let mut whole = BTreeMap::new();
        for spec in &specs {
            let mut spellings = (0..spec.spellings.len()).map(|spelling| saved_whole(spec, spelling));
            let saved = spellings.find(|spelling| self.files.shape(&spelling.tensors[0].0).is_some());
            whole.extend(saved.map(|saved| (spec.name.clone(), saved)));
        }
        let alphas =
            Pattern::<f64>::new(&self.keys.get::<Map<_, _>>("alpha_pattern")?.unwrap_or_default(), CONFIG_FILE)?;
        let (alpha, is_stabilized) = (self.keys.get("lora_alpha")?.unwrap_or(8.0), self.keys.flag("use_rslora")?);
        let mut targets = BTreeMap::<_, Vec<_>>::new();
        for site in sites_of(&specs) {
            let Some((key, rank)) = self.factors_of(&site) else { continue };
            let (scale, takes_dropout) =
                (scale_of(alphas.of(&site.path).unwrap_or(alpha), rank, is_stabilized), site.is_module());
            targets.entry(site.spec.name.clone()).or_default().push(Target {
                key,
                rows: site.rows,
                rank,
                scale,
                takes_dropout,
            });
        }
        let dropout = self.keys.get("lora_dropout")?.unwrap_or(0.0);
        if !(0.0..1.0).contains(&dropout) {
            return Err(self.keys.fault("lora_dropout", "must be at least 0 and below 1"));
        }
        let mut json = self.keys.as_written();
        json.insert("base_model_name_or_path".into(), Value::from(base_name));
        config.adapter = Some(Arc::new(Adapter { targets, whole, dropout, start: Default::default(), json }));
        Ok(())
    }

    /// Their key and rank. A module's two stacks of experts are told apart by their shapes.
    fn factors_of(&self, site: &Site) -> Option<(String, usize)> {
        let (&inputs, matrices) = (site.spec.shape.last()?, if site.spec.expert { site.spec.shape[0] } else { 1 });
        let modules = [site.module().to_owned(), format!("{}.base_layer", site.module())];
        modules.iter().chain(&site.published).map(|module| format!("{PREFIX}{module}")).find_map(|key| {
            let shape = |factor: &str| self.files.shape(&format!("{key}.lora_{factor}.weight"));
            let (&[rows, width], &[outputs, _]) = (shape("A")?, shape("B")?) else { return None };
            let fits = (width, outputs) == (inputs, site.rows.len()) && (1..=MAX_RANK).contains(&(rows / matrices));
            fits.then_some((key, rows / matrices))
        })
    }
}
