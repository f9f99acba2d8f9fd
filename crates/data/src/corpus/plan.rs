//! Which files a job reads and what each is for. Everything here is quick, so mistakes show before tokenizing starts.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use flashover_files::{parse_bool, refuse};
use serde_json::Value;

use crate::corpus::config::{DataConfig, Fractions, Limits};
use crate::corpus::dataset::{Dataset, Recipe};
use crate::corpus::handlers::Handlers;
use crate::corpus::prepare::Purpose;
use crate::encode::forms::Forms;
use crate::settings::DataSettings;
use crate::source::filter::Filter;
use crate::source::locate::{Split, locate};
use crate::source::read::{DataFile, Format};
use crate::source::row::TEXT_COLUMN;

const ALL_TRAINING: Fractions = Fractions { train: 1.0, validation: 0.0 };
const ALL_VALIDATION: Fractions = Fractions { train: 0.0, validation: 1.0 };

/// What a data set is for.
pub(crate) struct Use {
    pub name: String,
    pub fractions: Fractions,
    pub weight: Option<f64>,
    /// Whether it is shuffled before it is split, if the file says.
    pub shuffle: Option<bool>,
    pub limits: Limits,
}

impl Use {
    fn whole(name: &str, fractions: Fractions) -> Self {
        Self { name: name.into(), fractions, weight: None, shuffle: None, limits: Limits::default() }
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
            let files = locate(path, split, None, self.settings);
            let files = files.with_context(|| format!("{name}_data_path"))?;
            let dataset = self.dataset(path.clone(), files, Recipe::default(), None, false)?;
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
            let filter = Arc::new(Filter::new(entry.wanted.as_ref(), entry.unwanted.as_ref()).context(label.clone())?);
            let recipe =
                Recipe { filter, handlers, plain_text: None, topic_column: config.topic_column().map(Into::into) };
            let (plain_text, limits) = (entry.plain_text.as_ref(), entry.limits());
            let files = |split| -> Result<Vec<DataFile>> {
                let format = entry.builder.as_deref().and_then(Format::named);
                let found = entry.data_paths.iter().map(|path| locate(path, split, format, settings));
                Ok(found.collect::<Result<Vec<_>>>().context(label.clone())?.concat())
            };
            let fractions = entry.fractions();
            if self.purpose == Purpose::Training || fractions.validation > 0.0 {
                let unnamed = if fractions.validation == 1.0 { Split::Validation } else { Split::Train };
                let files = files(entry.dataset_split_name.as_deref().map_or(unnamed, Split::Named))?;
                let is_streamed = config.streaming && fractions.train > 0.0;
                let dataset = self.dataset(label.clone(), files, recipe.clone(), plain_text, is_streamed)?;
                let (weight, shuffle) = (entry.sampling, entry.shuffle);
                plan.push((dataset, Use { name: entry.name.clone(), fractions, weight, shuffle, limits }));
            }
            if entry.split.is_none() && entry.dataset_split_name.is_none() {
                let test = files(Split::TestIfAny)?;
                if !test.is_empty() {
                    let dataset =
                        self.dataset(format!("the test split of {label}"), test, recipe, plain_text, false)?;
                    plan.push((dataset, Use { limits, ..Use::whole(&entry.name, ALL_VALIDATION) }));
                }
            }
        }
        Ok(plan)
    }

    /// `plain_text` is as the `data_config` has it. Unset, the first row decides.
    fn dataset(
        &self,
        label: String,
        files: Vec<DataFile>,
        recipe: Recipe,
        plain_text: Option<&Value>,
        is_streamed: bool,
    ) -> Result<Arc<Dataset>> {
        let (forms, show_progress) = (self.forms.clone(), self.settings.show_progress && !is_streamed);
        let mut dataset = Dataset { label, files, recipe, forms, is_streamed, show_progress, tally: OnceLock::new() };
        let is_bare = dataset.recipe.handlers.is_empty() && dataset.recipe.filter.is_empty();
        let is_text = is_bare && dataset.files.iter().all(|file| file.format == Format::Text);
        let column = match plain_text {
            None => (self.forms.has_no_keys() && (is_text || dataset.looks_like_plain_text())).then_some(TEXT_COLUMN),
            Some(Value::Bool(is_on)) => is_on.then_some(TEXT_COLUMN),
            Some(Value::String(text)) => {
                parse_bool(text).map_or(Some(text.as_str()), |is_on| is_on.then_some(TEXT_COLUMN))
            }
            Some(other) => refuse!("{}: `plain_text` is {other}; it must be true, false or a column", dataset.label),
        };
        dataset.recipe.plain_text = column.map(Into::into);
        if column.is_some() && is_bare {
            let text_files = dataset.files.iter_mut().filter(|file| file.format == Format::Text);
            text_files.for_each(|file| file.format = Format::Document);
        } else if is_text && self.forms.cuts_whole_texts() {
            tracing::info!("Each line of {} is an example; as `plain_text` it would be one document", dataset.label);
        }
        Ok(Arc::new(dataset))
    }
}
