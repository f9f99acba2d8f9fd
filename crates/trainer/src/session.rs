//! What every command opens before any weight loads: the device, the model's config, its tokenizer and the plugins.

use std::ops::Range;

use anyhow::Result;
use flashover_core::{Framework, Job, Setup, TorchDtype};
use flashover_data::{DataSettings, PreparedData, Purpose, Tokenizer};
use flashover_distributed::{Group, Sharding};
use flashover_files::hub::Hub;
use flashover_files::{mistake, refuse};
use flashover_model::{LoadOptions, Model, ModelSource};
use tracing::info;

use crate::Rank;

/// A job whose model and plugins have been checked against each other.
pub struct Session {
    pub(crate) source: ModelSource,
    pub(crate) tokenizer: Option<Tokenizer>,
    /// The ids that the job adds to the tokenizer.
    pub(crate) new_tokens: Range<usize>,
    pub(crate) framework: Framework,
    pub(crate) world: Group,
}

impl Session {
    /// Fetches only the model's config and tokenizer, and logs the active plugins.
    pub fn open(job: &Job, rank: &Rank) -> Result<Self> {
        let mut job = job.clone();
        job.disable_tqdm |= !rank.leads();
        rank.world.agree(Self::open_own(&job, rank))
    }

    fn open_own(job: &Job, rank: &Rank) -> Result<Self> {
        let hub = Hub::from_env(job.cache_dir.as_deref())?;
        let mut source = ModelSource::open_on(&hub, &job.model_name_or_path, job.base_model_name_or_path.as_deref())?;
        let mut tokenizer = match &job.tokenizer_name_or_path {
            Some(name) => {
                let found = Tokenizer::load(hub.model(name)?.fetch_tokenizer()?)?;
                Some(found.ok_or_else(|| mistake!("tokenizer_name_or_path: {name} has no tokenizer.json"))?)
            }
            None => Tokenizer::load(source.fetch_tokenizer()?)?,
        };
        let new_tokens = fit_vocabulary(job, tokenizer.as_mut(), &mut source)?;
        adapt(job, &mut source, !new_tokens.is_empty())?;

        let config = source.config();
        let millions = config.parameter_count() as f64 / 1e6;
        info!("model: {}, {} layers, {millions:.1} million parameters", config.architecture(), config.layers.len());
        let framework = Framework::new(job, config, rank.device, rank.planned)?;
        Ok(Self { source, tokenizer, new_tokens, framework, world: rank.world.clone() })
    }

    /// The tokenizer, with the job's special tokens. A model that lacks one is the user's mistake.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| {
            let model = &self.setup().job.model_name_or_path;
            mistake!("{model} has no tokenizer.json; name a folder that has with tokenizer_name_or_path")
        })
    }

    /// Loads the model for evaluation or generation.
    pub fn load_frozen(&self) -> Result<Model> {
        let checkpoint = self.world.agree(self.source.checkpoint())?;
        self.world.agree(self.framework.load_model(&checkpoint, &self.frozen_options()?))
    }

    pub(crate) fn frozen_options(&self) -> Result<LoadOptions> {
        let Setup { ref job, device, ranks, ep_degree, .. } = *self.setup();
        let mut options = LoadOptions::frozen(device);
        (options.sharding, options.world) = (Sharding::new(ranks, ep_degree, job.zero_stage)?, self.world.clone());
        Ok(options)
    }

    pub(crate) fn setup(&self) -> &Setup {
        self.framework.setup()
    }

    /// How to load the model for training.
    pub(crate) fn load_options(&self) -> Result<LoadOptions> {
        let (Setup { job, config, .. }, mut options) = (self.setup(), self.frozen_options()?);
        options.trainable_layers = None;
        options.master_weights = job.torch_dtype == Some(TorchDtype::Float32);
        if let Some(layers) = &job.trainable_layers {
            options.trainable_layers = Some((0..config.layers.len()).filter(|&layer| layers.contains(layer)).collect());
        }
        options.check(config)?;
        let specs = config.parameters();
        if config.adapter.is_none() && specs.iter().any(|spec| self.setup().packed_bits(spec).is_some()) {
            refuse!("quantized weights cannot train; set peft_method to lora, to train an adapter on them");
        }
        let trained = specs.iter().filter(|spec| spec.is_trainable(options.trainable_layers.as_ref()));
        match trained.map(|spec| spec.count()).sum::<usize>() {
            0 => refuse!("trainable_layers leaves nothing of the adapter to train"),
            count if count < config.parameter_count() => info!("{:.2} million parameters train", count as f64 / 1e6),
            _ => {}
        }
        Ok(options)
    }

    pub(crate) fn prepare_data(&mut self, settings: &DataSettings, purpose: Purpose) -> Result<PreparedData> {
        self.world.agree(flashover_data::prepare(
            settings,
            self.tokenizer.as_mut(),
            self.source.config().vocabulary,
            purpose,
        ))
    }
}

/// Only tokens that the job adds grow the embeddings. A tokenizer that was too large before is likely the wrong one,
/// and its ids are refused when they turn up.
fn fit_vocabulary(job: &Job, tokenizer: Option<&mut Tokenizer>, source: &mut ModelSource) -> Result<Range<usize>> {
    let new_tokens = match tokenizer {
        Some(tokenizer) => {
            let count = tokenizer.add_special_tokens(&job.add_special_tokens)? + tokenizer.ensure_eos()?;
            tokenizer.vocabulary_size() - count..tokenizer.vocabulary_size()
        }
        None if job.add_special_tokens.is_empty() => 0..0,
        None => refuse!("add_special_tokens needs a tokenizer, and {} has no tokenizer.json", job.model_name_or_path),
    };
    source.grow_vocabulary(if new_tokens.is_empty() { 0 } else { new_tokens.end }, job.embedding_size_multiple_of)?;
    Ok(new_tokens)
}

fn adapt(job: &Job, source: &mut ModelSource, has_new_tokens: bool) -> Result<()> {
    let layer_count = source.config().layers.len();
    job.trainable_layers.iter().try_for_each(|layers| layers.check(layer_count))?;
    match job.lora_options(layer_count) {
        Some(_) if source.config().adapter.is_some() => {
            info!("the model is an adapter, and keeps its own LoRA settings")
        }
        Some(mut options) => {
            options.trains_tokens = has_new_tokens;
            source.adapt(&options)?;
        }
        None => {}
    }
    Ok(())
}
