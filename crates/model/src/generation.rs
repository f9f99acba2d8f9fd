//! Continues a prompt one token at a time, keeping every layer's keys and values.

use anyhow::{Result, ensure};
use flashover_backend::Tensor;
use flashover_files::refuse;
use flashover_slots::{AttentionOptions, Heads, Projection, Sequences};

use crate::config::Config;
use crate::decoder::Decoder;
use crate::model::Model;
use crate::ops;
use crate::sampling::Sampler;
use crate::weights::eos_ids_of;

/// A prompt is read this many tokens at a time, so that attention's memory is linear in its length.
const PROMPT_CHUNK: usize = 256;

/// How to choose tokens, and when to stop. The default is greedy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerationOptions {
    /// The most tokens to add.
    pub max_new_tokens: usize,
    /// Divides the logits before sampling; 0 always takes the likeliest token.
    pub temperature: f64,
    /// Samples among only this many likeliest tokens.
    pub top_k: Option<usize>,
    /// Samples among the fewest likeliest tokens whose probabilities reach this.
    pub top_p: f64,
    /// The same seed gives the same text.
    pub seed: u64,
    /// Ids that end the text, besides the config's own.
    pub stop_ids: Vec<u32>,
}

impl Default for GenerationOptions {
    fn default() -> Self {
        Self { max_new_tokens: 128, temperature: 0.0, top_k: None, top_p: 1.0, seed: 0, stop_ids: Vec::new() }
    }
}

impl GenerationOptions {
    /// Refuses values that have no meaning. Generating checks it too.
    pub fn check(&self) -> Result<()> {
        if !(self.temperature >= 0.0 && self.temperature.is_finite()) {
            refuse!("temperature is {}; it must be 0, for the likeliest token, or more", self.temperature);
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            refuse!("top_p is {}; it must be above 0 and at most 1", self.top_p);
        }
        if self.top_k == Some(0) {
            refuse!("top_k is 0; it must be 1 or more, or left out");
        }
        Ok(())
    }

    /// [`Model::generate`] with the logits of `predict`, which may stand for several models of one `config`.
    pub fn continue_with(
        &self,
        config: &Config,
        prompt: &[u32],
        mut predict: impl FnMut(&[u32]) -> Result<Vec<f32>>,
        mut on_token: impl FnMut(u32) -> Result<()>,
    ) -> Result<Vec<u32>> {
        self.check()?;
        let limit = config.max_positions;
        if prompt.is_empty() || prompt.len() > limit {
            refuse!("the prompt has {} tokens; this model takes from 1 to {limit}", prompt.len());
        }
        let (mut sampler, mut ids) = (Sampler::new(self), prompt.to_vec());
        while ids.len() - prompt.len() < self.max_new_tokens {
            if ids.len() > limit {
                tracing::warn!("stopping at the model's limit of {limit} positions");
                break;
            }
            let id = sampler.pick(&predict(&ids)?);
            if self.stop_ids.contains(&id) || config.eos_token_ids.contains(&id) {
                break;
            }
            on_token(id)?;
            ids.push(id);
        }
        Ok(ids.split_off(prompt.len()))
    }
}

impl Model {
    /// Returns the tokens that follow `prompt`, without the one that ends the text, and passes each to `on_token` as
    /// it is chosen.
    pub fn generate(
        &self,
        prompt: &[u32],
        options: &GenerationOptions,
        on_token: impl FnMut(u32) -> Result<()>,
    ) -> Result<Vec<u32>> {
        self.check_ids(prompt)?;
        let mut options = options.clone();
        options.stop_ids.extend(self.generation_config.iter().flat_map(eos_ids_of));
        options.continue_with(self.config(), prompt, self.predictor(), on_token)
    }

    /// A function from a text so far to the `[vocabulary]` logits of its next token. Each text must be a longer version
    /// of the one before, since only the new tokens are run.
    pub fn predictor(&self) -> impl FnMut(&[u32]) -> Result<Vec<f32>> {
        let mut caches: Vec<_> = self.config().layers.iter().map(|_| LayerCache::default()).collect();
        move |ids| {
            ensure!(ids.len() > caches[0].tokens, "the text has not grown since the last prediction");
            self.check_ids(&ids[caches[0].tokens..])?;
            self.next_logits(ids, &mut caches)
        }
    }

    /// Runs the `ids` that the caches lack, of which there is at least one.
    fn next_logits(&self, ids: &[u32], caches: &mut [LayerCache]) -> Result<Vec<f32>> {
        let last = loop {
            let past = caches[0].tokens;
            let new = &ids[past..ids.len().min(past + PROMPT_CHUNK)];
            let decoder = Decoder::new(self, Sequences::continuing(self.device(), past, new.len())?, &[])?;
            let [_, hidden] = decoder.infer(new, caches.len(), caches)?;
            if past + new.len() == ids.len() {
                break hidden.rows(new.len() - 1..new.len());
            }
        };
        let head = Projection::new(self.head().clone(), None).with_float32_output();
        let [logits] = self.slots.linear.forward(last, &head)?.outputs;
        let mut logits = logits.to_vec::<f32>()?;
        logits.truncate(self.config().vocabulary);
        logits.iter_mut().for_each(|logit| *logit *= self.config().logit_scale);
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the model's logits are not finite");
        Ok(logits)
    }
}

/// One layer's keys and values so far.
#[derive(Default)]
pub(crate) struct LayerCache {
    /// `[capacity, keys and values]`, of which `tokens` rows are filled.
    rows: Option<Tensor>,
    tokens: usize,
}

impl LayerCache {
    /// Appends the keys and values of `qkv`, and attends to all so far.
    pub(crate) fn attend(&mut self, qkv: &Tensor, heads: &Heads, options: &AttentionOptions) -> Result<Tensor> {
        let (past, total) = (self.tokens, self.tokens + qkv.shape()[0]);
        let rows = match self.rows.take() {
            Some(rows) if rows.shape()[0] >= total => rows,
            outgrown => {
                let rows =
                    Tensor::empty(qkv.device(), &[total.next_power_of_two(), 2 * heads.key_width()], qkv.dtype())?;
                outgrown.iter().try_for_each(|outgrown| rows.rows(0..past).copy_from(&outgrown.rows(0..past)))?;
                rows
            }
        };
        rows.rows(past..total).copy_columns(0, qkv, heads.query_width()..heads.qkv_width())?;
        self.tokens = total;
        ops::attend_cached(qkv, &self.rows.insert(rows).rows(0..total), heads, options)
    }
}
