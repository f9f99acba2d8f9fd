//! How tokens are drawn, when a text ends, and how much is generated at once.

use anyhow::{Context, Result};
use flashover_files::{from_value, refuse};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::config::Config;
use crate::ops::Sampler;
use crate::source::ModelSource;
use crate::weights::{GENERATION_FILE, eos_ids_of, read_generation_config};

/// What transformers samples among, unless a config says otherwise.
const USUAL_TOP_K: usize = 50;

/// Keys of `generation_config.json` that would change the text, each with the number at which it does not.
const UNFOLLOWED: [(&str, f64); 9] = [
    ("min_length", 0.0),
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_new_tokens", 0.0),
    ("bad_words_ids", 0.0),
    ("suppress_tokens", 0.0),
    ("sequence_bias", 0.0),
    ("stop_strings", 0.0),
];

/// How to choose tokens, and when to stop. The default is greedy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerationOptions {
    /// The most tokens to add.
    pub max_new_tokens: usize,
    /// The most that a text may have with its prompt.
    pub max_length: usize,
    /// Divides the positive logits of the tokens that a text has already, and multiplies the negative ones.
    pub repetition_penalty: f64,
    /// Divides the logits before sampling; 0 always takes the likeliest token.
    pub temperature: f64,
    /// Samples among only this many likeliest tokens; 0 is all.
    pub top_k: usize,
    /// Samples among the fewest likeliest tokens whose probabilities reach this.
    pub top_p: f64,
    /// Samples among the tokens that have at least this share of the likeliest one's probability.
    pub min_p: f64,
    /// The same seed gives the same text.
    pub seed: u64,
    /// Ids that end the text, besides the config's own.
    pub stop_ids: Vec<u32>,
    /// They change only the speed.
    pub limits: GenerationLimits,
}

/// How much is generated at once. The counts are at least 1.
#[derive(Clone, Copy, Debug)]
pub struct GenerationLimits {
    /// The texts in a batch.
    pub batch_size: usize,
    /// The tokens of prompts in one pass.
    pub pass_tokens: usize,
    /// What the caches of a batch may take. One text is always allowed.
    pub cache_bytes: usize,
}

/// What a job or a `generation_config.json` says of [`GenerationOptions`], under transformers' names.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[expect(missing_docs, reason = "the options explain them")]
pub struct SamplingKeys {
    pub do_sample: Option<bool>,
    pub max_new_tokens: Option<usize>,
    pub repetition_penalty: Option<f64>,
    pub temperature: Option<f64>,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
}

impl Default for GenerationOptions {
    fn default() -> Self {
        Self {
            max_new_tokens: 512,
            max_length: usize::MAX,
            repetition_penalty: 1.0,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            stop_ids: Vec::new(),
            limits: GenerationLimits::default(),
        }
    }
}

impl Default for GenerationLimits {
    fn default() -> Self {
        Self { batch_size: 64, pass_tokens: 256, cache_bytes: 1 << 30 }
    }
}

impl SamplingKeys {
    /// These keys, and where they are silent, `others`. Any key of sampling turns it on, unless `do_sample` is false.
    pub fn over(self, others: Self) -> Result<GenerationOptions> {
        let narrows = self.temperature.or(self.top_p).or(self.min_p).is_some() || self.top_k.is_some();
        let samples = self.do_sample.or(narrows.then_some(true)).or(others.do_sample).unwrap_or(false);
        let usual = GenerationOptions::default();
        let options = GenerationOptions {
            max_new_tokens: self.max_new_tokens.or(others.max_new_tokens).unwrap_or(usual.max_new_tokens),
            repetition_penalty: self.repetition_penalty.or(others.repetition_penalty).unwrap_or(1.0),
            temperature: self.temperature.or(others.temperature).unwrap_or(1.0),
            top_k: self.top_k.or(others.top_k).unwrap_or(usual.top_k),
            top_p: self.top_p.or(others.top_p).unwrap_or(usual.top_p),
            min_p: self.min_p.or(others.min_p).unwrap_or(usual.min_p),
            ..usual
        };
        options.check()?;
        Ok(GenerationOptions { temperature: if samples { options.temperature } else { 0.0 }, ..options })
    }
}

impl ModelSource {
    /// What its `generation_config.json` says of sampling.
    pub fn sampling_keys(&self) -> Result<SamplingKeys> {
        let mut config = self.generation_configs()?.pop().unwrap_or_default();
        // vLLM's way to say "all".
        config.entry("top_k").and_modify(|count| *count = if *count == -1 { 0.into() } else { count.take() });
        let mut keys: SamplingKeys = from_value(&Value::Object(config.clone()), GENERATION_FILE)?;
        keys.over(SamplingKeys::default()).context(GENERATION_FILE)?;
        if keys.do_sample == Some(true) && !config.contains_key("top_k") {
            keys.top_k = Some(USUAL_TOP_K);
        }
        for key in unfollowed(&config) {
            tracing::warn!("{GENERATION_FILE} has {key}, which is not followed");
        }
        Ok(keys)
    }

    /// The ids that end a text there.
    pub fn stop_ids(&self) -> Result<Vec<u32>> {
        Ok(self.generation_configs()?.iter().flat_map(eos_ids_of).collect())
    }

    /// A base model's, and then its adapter's.
    fn generation_configs(&self) -> Result<Vec<Map<String, Value>>> {
        self.repositories().filter_map(|repository| read_generation_config(repository).transpose()).collect()
    }
}

fn unfollowed(config: &Map<String, Value>) -> impl Iterator<Item = &'static str> {
    let matters = |value: &Value, neutral| !value.is_null() && *value != Value::Array(Vec::new()) && *value != neutral;
    UNFOLLOWED
        .into_iter()
        .filter(move |&(key, neutral)| config.get(key).is_some_and(|it| matters(it, neutral)))
        .map(|it| it.0)
}

impl GenerationOptions {
    /// Refuses values that have no meaning. Generating checks it too.
    pub fn check(&self) -> Result<()> {
        if self.temperature != 0.0 && !(1e-6..=1e6).contains(&self.temperature) {
            refuse!("temperature is {}; it must be 0, for the likeliest token, or from 1e-6 to 1e6", self.temperature);
        } else if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            refuse!("top_p is {}; it must be above 0 and at most 1", self.top_p);
        } else if !(0.0..=1.0).contains(&self.min_p) {
            refuse!("min_p is {}; it must be from 0 to 1", self.min_p);
        } else if !(1e-3..=1e3).contains(&self.repetition_penalty) {
            refuse!("repetition_penalty is {}; it must be from 0.001 to 1000, and 1 is none", self.repetition_penalty);
        }
        Ok(())
    }

    /// For the products with the head's weight. Greedy choice keeps only the likeliest tokens, and draws the first.
    pub(super) fn sampler(&self, config: &Config) -> Sampler {
        let greedy = Sampler {
            vocabulary: config.vocabulary,
            scale: config.blueprint.logit_scale,
            cap: config.blueprint.soft_cap,
            repetition_penalty: self.repetition_penalty as f32,
            temperature: 1.0,
            top_k: usize::MAX,
            top_p: 1.0,
            min_p: 1.0,
        };
        if self.temperature == 0.0 {
            return greedy;
        }
        let top_k = if self.top_k == 0 { usize::MAX } else { self.top_k };
        Sampler {
            temperature: self.temperature as f32,
            top_k,
            top_p: self.top_p as f32,
            min_p: self.min_p as f32,
            ..greedy
        }
    }
}
