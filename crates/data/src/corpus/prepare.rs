//! From a job's settings to its training data and validation sets.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use flashover_files::refuse;

use crate::corpus::assembly::{Assembly, log_counts, store_of};
use crate::corpus::config::DataConfig;
use crate::corpus::dataset::Examples;
use crate::corpus::online::Pool;
use crate::corpus::plan::Plan;
use crate::corpus::portion::Portions;
use crate::corpus::store::{Counts, Store};
use crate::corpus::training::{TrainingData, stored};
use crate::encode::encoder::Encoder;
use crate::encode::forms::Forms;
use crate::encode::tokenizer::Tokenizer;
use crate::escapes::unescape;
use crate::settings::DataSettings;

/// What the data is prepared for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// Training data is required, and validation data is prepared if there is any.
    Training,
    /// Validation data is required, and training data is left unread.
    Evaluation,
}

/// A job's data, tokenized and checked.
#[derive(Clone)]
#[non_exhaustive]
pub struct PreparedData {
    /// Present exactly when the purpose is [`Purpose::Training`].
    pub training: Option<TrainingData>,
    /// In the order of the `data_config`; `validation_data_path` gives one, named `validation`.
    pub validation: Vec<ValidationSet>,
    /// Every data file that the job reads.
    pub files: Vec<PathBuf>,
}

/// Examples to score. They are never sampled or streamed, and only plain text is packed.
#[derive(Clone)]
pub struct ValidationSet {
    name: String,
    store: Arc<Store>,
}

impl ValidationSet {
    /// The data set's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How much there is.
    pub fn counts(&self) -> Counts {
        self.store.counts
    }

    /// Changes with any token or label, and not with the files' names or formats.
    pub fn fingerprint(&self) -> String {
        format!("v1-{:032x}", self.store.hash)
    }

    /// Its examples, to be read in any order.
    pub fn pool(&self) -> Pool {
        Pool::new(self.name.clone(), self.store.clone())
    }

    pub(crate) fn in_order(&self) -> Examples {
        stored(&self.store, 0..self.store.counts.examples)
    }
}

/// Reads, checks and tokenizes a job's data. Of streamed data only the start is read now.
///
/// Ids must be below `vocabulary`: the model's, after any growth for added tokens. Pretokenized data needs no
/// `tokenizer`. A chat template that the job gives is set in `tokenizer`, so that it is saved with the model.
pub fn prepare(
    settings: &DataSettings,
    mut tokenizer: Option<&mut Tokenizer>,
    vocabulary: usize,
    purpose: Purpose,
) -> Result<PreparedData> {
    if settings.max_seq_length < 2 {
        refuse!("max_seq_length is {}; it must be at least 2, as one token predicts the next", settings.max_seq_length);
    }
    let config = settings.data_config_path.as_deref().map(DataConfig::read).transpose()?.unwrap_or_default();
    let from_job = settings.chat_template.as_deref().filter(|source| !source.is_empty()).map(unescape);
    if from_job.is_some() && config.chat_template.is_some() {
        tracing::warn!("The data_config's chat template is used, and the job's `chat_template` is not");
    }
    let chat_template = config.chat_template.clone().or(from_job);
    let has_own_template = chat_template.is_some() && tokenizer.is_some();
    if let (Some(tokenizer), Some(source)) = (&mut tokenizer, chat_template) {
        tokenizer.set_chat_template(source);
    }
    let encoder = Encoder::new(tokenizer.cloned(), settings.template_date, settings.max_seq_length, vocabulary);
    if has_own_template {
        encoder.chat_template()?;
    }
    let forms = Arc::new(Forms::new(settings, Arc::new(encoder))?);
    let plan = Plan::new(settings, &config, &forms, purpose)?;
    let files = plan.0.iter().flat_map(|(dataset, _)| &dataset.files).map(|file| file.path.clone()).collect();

    let (mut assembly, mut validation) = (Assembly::new(settings, &config, forms.encoder.max_tokens), Vec::new());
    for (dataset, used_as) in plan.0 {
        let scratch = settings.scratch_dir.as_deref();
        let portions = Portions::new(&dataset, &used_as, config.seed, scratch)?;
        if used_as.fractions.validation > 0.0 {
            let store = store_of((portions.validation)(), [&*dataset], scratch)?;
            log_counts(&format!("Validation data `{}`", used_as.name), store.counts);
            validation.push(ValidationSet { name: used_as.name.clone(), store: Arc::new(store) });
        }
        if used_as.fractions.train > 0.0 && purpose == Purpose::Training && used_as.weight != Some(0.0) {
            assembly.add(dataset, used_as, portions.training)?;
        }
    }
    let mut training = (purpose == Purpose::Training).then(|| assembly.finish()).transpose()?;
    if let (Some(training), Some(tokenizer)) = (&mut training, tokenizer) {
        training.find_added_tokens(&tokenizer.added_ids())?;
    }
    Ok(PreparedData { training, validation, files })
}
