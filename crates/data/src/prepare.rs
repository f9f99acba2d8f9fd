//! From a job's settings to its training data and validation sets.

use std::sync::Arc;

use anyhow::{Context, Result};
use flashover_files::refuse;
use xxhash_rust::xxh3::xxh3_128;

use crate::config::{DataConfig, Stopping};
use crate::dataset::{Dataset, Examples, Source};
use crate::encoder::Encoder;
use crate::escapes::unescape;
use crate::example::{Example, MicroBatch};
use crate::forms::Forms;
use crate::mixing::{concatenated, interleaved};
use crate::packing::{next_window, packed};
use crate::plan::{Plan, Use};
use crate::random::Generator;
use crate::settings::DataSettings;
use crate::steps::{Origin, STREAM_WINDOW, TrainingData, stored};
use crate::store::{Counts, Store};
use crate::tokenizer::Tokenizer;

/// A stored mixture is written out in full, and a tiny weight would make it fill the disk.
const MAX_MIXED_EXAMPLES: f64 = 1e9;

/// What the data is prepared for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

/// Examples to score. They are never packed, sampled or streamed.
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

    /// All of the examples, in order, `batch_size` at a time.
    pub fn micro_batches(&self, batch_size: usize) -> impl Iterator<Item = Result<MicroBatch>> + Send + use<> {
        let mut examples = self.in_order().peekable();
        std::iter::from_fn(move || {
            examples.peek()?;
            Some(examples.by_ref().take(batch_size.max(1)).collect())
        })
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

    let mut builder = Builder { settings, config: &config, training: Vec::new(), validation: Vec::new() };
    for (dataset, used_as) in plan.0 {
        builder.add(dataset, used_as, purpose)?;
    }
    let training =
        (purpose == Purpose::Training).then(|| builder.training_data(forms.encoder.max_tokens)).transpose()?;
    Ok(PreparedData { training, validation: builder.validation })
}

struct Builder<'a> {
    settings: &'a DataSettings,
    config: &'a DataConfig,
    training: Vec<TrainingPart>,
    validation: Vec<ValidationSet>,
}

struct TrainingPart {
    dataset: Arc<Dataset>,
    source: Source,
    weight: Option<f64>,
}

impl Builder<'_> {
    fn add(&mut self, dataset: Arc<Dataset>, used_as: Use, purpose: Purpose) -> Result<()> {
        let Use { name, fractions, weight, shuffle } = used_as;
        let (mut training, mut validation) = (dataset.source(), dataset.source());
        // Splitting needs a count, and mixing by weight may go through a data set many times.
        if !fractions.is_whole() || (weight.is_some() && !self.config.streaming) {
            let store = Arc::new(self.store(dataset.source()(), [])?);
            let count = store.counts.examples;
            let (train_size, validation_size) = fractions.sizes(count);
            let epoch = weight.filter(|&weight| weight > 0.0).map_or(0.0, |weight| train_size as f64 / weight);
            if self.config.stopping == Stopping::AllExhausted && epoch > MAX_MIXED_EXAMPLES {
                refuse!(
                    "to see all of {}, an epoch would have about {epoch:.0} examples; raise its `sampling`, or set \
                     `sampling_stopping_strategy: first_exhausted` or `streaming: true`",
                    dataset.label
                );
            }
            if train_size == 0 && fractions.train > 0.0 {
                refuse!("the `split` of {} leaves none of its {count} examples for training", dataset.label);
            }
            let order: Option<Arc<Vec<usize>>> = (shuffle && !fractions.is_whole())
                .then(|| Generator::splitting(self.config.seed).permutation(count).into());
            let part = |range: std::ops::Range<usize>| -> Source {
                let (store, order) = (store.clone(), order.clone());
                Arc::new(move || {
                    let order = order.clone();
                    stored(&store, range.clone().map(move |at| order.as_ref().map_or(at, |order| order[at])))
                })
            };
            (training, validation) = (part(0..train_size), part(train_size..train_size + validation_size));
        }
        if fractions.validation > 0.0 {
            let store = self.store(validation(), [&*dataset])?;
            if store.counts.examples == 0 {
                refuse!("the `split` of {} leaves no example for validation", dataset.label);
            }
            log_counts(&format!("Validation data `{name}`"), store.counts);
            self.validation.push(ValidationSet { name, store: Arc::new(store) });
        }
        if fractions.train > 0.0 && purpose == Purpose::Training && weight != Some(0.0) {
            self.training.push(TrainingPart { dataset, source: training, weight });
        }
        Ok(())
    }

    fn training_data(&mut self, max_tokens: usize) -> Result<TrainingData> {
        let (parts, DataConfig { stopping, seed, streaming, .. }) = (std::mem::take(&mut self.training), self.config);
        let weighted: Option<Vec<_>> = parts.iter().map(|part| Some((part.source.clone(), part.weight?))).collect();
        let mut source = match weighted {
            Some(sources) => interleaved(sources, *stopping, *seed),
            None => concatenated(parts.iter().map(|part| part.source.clone()).collect()),
        };
        if self.settings.packing {
            source = packed(source, max_tokens);
        }
        if !streaming {
            let store = self.store(source(), parts.iter().map(|part| &*part.dataset))?;
            log_counts("Training data", store.counts);
            return Ok(TrainingData { fingerprint: store.hash, origin: Origin::Stored(Arc::new(store)) });
        }

        // A mistake in the keys or at the start of any file shows now, and not hours into the run.
        let mut identity = vec![*stopping as u128, u128::from(*seed)];
        for (source, most) in parts.iter().map(|part| (&part.source, 1)).chain([(&source, STREAM_WINDOW)]) {
            let start = next_window(&mut source(), most)?.unwrap_or_default();
            identity.push(self.store(start.into_iter().map(Ok), [])?.hash);
        }
        for part in &parts {
            identity.extend(part.dataset.files.iter().map(|file| u128::from(file.bytes)));
            identity.push(part.weight.map_or(0, f64::to_bits).into());
        }
        tracing::info!("Training data: streamed");
        let max_steps = self.settings.max_steps.context("streaming needs max_steps")?;
        let fingerprint = xxh3_128(bytemuck::cast_slice(&identity));
        Ok(TrainingData { origin: Origin::Streamed { source, max_steps, max_tokens }, fingerprint })
    }

    /// The counts include what was dropped from `datasets`, which `examples` come from.
    fn store<'d>(
        &self,
        examples: impl Iterator<Item = Result<Example>>,
        datasets: impl IntoIterator<Item = &'d Dataset>,
    ) -> Result<Store> {
        let mut store = Store::collect(examples, self.settings.scratch_dir.as_deref())?;
        for tally in datasets.into_iter().filter_map(|dataset| dataset.tally.get()) {
            store.counts.dropped += tally.dropped();
            store.counts.truncated += tally.truncated;
        }
        Ok(store)
    }
}

fn log_counts(what: &str, counts: Counts) {
    let Counts { examples, tokens, targets, longest, .. } = counts;
    tracing::info!("{what}: {examples} examples, {tokens} tokens, {targets} targets; the longest has {longest} tokens");
}
