//! Which files a job reads and what each is for. Everything here is quick, so mistakes show before tokenizing starts.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use flashover_files::refuse;

use crate::config::{DataConfig, Fractions};
use crate::dataset::Dataset;
use crate::forms::Forms;
use crate::handlers::Handlers;
use crate::locate::{Split, locate};
use crate::prepare::Purpose;
use crate::read::{DataFile, Format};
use crate::settings::DataSettings;

const ALL_TRAINING: Fractions = Fractions { train: 1.0, validation: 0.0 };
const ALL_VALIDATION: Fractions = Fractions { train: 0.0, validation: 1.0 };

/// What a data set is for.
pub(crate) struct Use {
    pub name: String,
    pub fractions: Fractions,
    pub weight: Option<f64>,
    /// Whether it is shuffled before it is split.
    pub shuffle: bool,
}

impl Use {
    fn whole(name: &str, fractions: Fractions) -> Self {
        Self { name: name.into(), fractions, weight: None, shuffle: false }
    }
}

pub(crate) struct Plan(pub Vec<(Arc<Dataset>, Use)>);

impl Plan {
    pub fn new(settings: &DataSettings, config: &DataConfig, forms: &Arc<Forms>, purpose: Purpose) -> Result<Self> {
        let planner = Planner { settings, forms, purpose };
        let plan = if settings.data_config_path.is_some() { planner.by_config(config)? } else { planner.by_paths()? };
        match purpose {
            Purpose::Training if !plan.iter().any(|(_, used_as)| used_as.fractions.train > 0.0) => {
                refuse!("there is no training data; set `training_data_path`, or list some in a `data_config_path`")
            }
            Purpose::Evaluation if plan.is_empty() => {
                refuse!(
                    "there is no validation data; set `validation_data_path`, or give a data set a validation `split`"
                )
            }
            _ => Ok(Self(plan)),
        }
    }
}

struct Planner<'a> {
    settings: &'a DataSettings,
    forms: &'a Arc<Forms>,
    purpose: Purpose,
}

impl Planner<'_> {
    fn by_paths(&self) -> Result<Vec<(Arc<Dataset>, Use)>> {
        let training = self.settings.training_data_path.as_ref().filter(|_| self.purpose == Purpose::Training);
        let paths = [
            ("training", training, Split::Train, ALL_TRAINING),
            ("validation", self.settings.validation_data_path.as_ref(), Split::Validation, ALL_VALIDATION),
        ];
        let (mut plan, mut training_is_tokenized) = (Vec::new(), false);
        for (name, path, split, fractions) in paths {
            let Some(path) = path else { continue };
            let files = locate(path, split, None, self.settings.cache_dir.as_deref());
            let dataset =
                self.dataset(path.clone(), files.with_context(|| format!("{name}_data_path"))?, Arc::default(), false);
            let Some(row) = dataset.first_row()? else { refuse!("{path} has no rows") };
            if training_is_tokenized && !Forms::is_pretokenized(&row) {
                refuse!("the training data is pretokenized and {path} is not; tokenize both in the same way");
            }
            training_is_tokenized = Forms::is_pretokenized(&row);
            if ["instruction", "input", "output"].iter().all(|column| row.has(column)) && self.forms.has_no_keys() {
                tracing::warn!("{path}: `instruction` is not used; a `data_formatter_template` can put it in the text");
            }
            plan.push((dataset, Use::whole(name, fractions)));
        }
        Ok(plan)
    }

    fn by_config(&self, config: &DataConfig) -> Result<Vec<(Arc<Dataset>, Use)>> {
        let settings = self.settings;
        if settings.training_data_path.is_some() || settings.validation_data_path.is_some() {
            refuse!("`data_config_path` names all of the data; remove `training_data_path` and `validation_data_path`");
        }
        if config.streaming && self.purpose == Purpose::Training && settings.max_steps.is_none_or(|steps| steps == 0) {
            refuse!("streamed data has no known length; set `max_steps`");
        }
        let mut plan = Vec::new();
        for entry in &config.datasets {
            let label = format!("data set `{}`", entry.name);
            let handlers = entry.data_handlers.as_deref().unwrap_or_default();
            let handlers = Arc::new(Handlers::new(handlers, &self.forms.encoder, &label)?);
            let files = |split| -> Result<Vec<DataFile>> {
                let (format, cache) = (entry.builder.as_deref().and_then(Format::named), settings.cache_dir.as_deref());
                let found = entry.data_paths.iter().map(|path| locate(path, split, format, cache));
                Ok(found.collect::<Result<Vec<_>>>().context(label.clone())?.concat())
            };
            let fractions = entry.fractions();
            if self.purpose == Purpose::Training || fractions.validation > 0.0 {
                let unnamed = if fractions.validation == 1.0 { Split::Validation } else { Split::Train };
                let files = files(entry.dataset_split_name.as_deref().map_or(unnamed, Split::Named))?;
                let dataset =
                    self.dataset(label.clone(), files, handlers.clone(), config.streaming && fractions.train > 0.0);
                let (weight, shuffle) = (entry.sampling, entry.shuffle.unwrap_or(true));
                plan.push((dataset, Use { name: entry.name.clone(), fractions, weight, shuffle }));
            }
            if entry.split.is_none() && entry.dataset_split_name.is_none() {
                let test = files(Split::TestIfAny)?;
                if !test.is_empty() {
                    let dataset = self.dataset(format!("the test split of {label}"), test, handlers, false);
                    plan.push((dataset, Use::whole(&entry.name, ALL_VALIDATION)));
                }
            }
        }
        Ok(plan)
    }

    fn dataset(&self, label: String, files: Vec<DataFile>, handlers: Arc<Handlers>, streamed: bool) -> Arc<Dataset> {
        let show_progress = self.settings.show_progress && !streamed;
        Arc::new(Dataset { label, files, handlers, forms: self.forms.clone(), show_progress, tally: OnceLock::new() })
    }
}
