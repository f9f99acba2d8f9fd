//! Continues a prompt one token at a time, with each block's cache of the text so far.

use anyhow::{Result, ensure};
use flashover_files::refuse;
use flashover_slots::{Projection, Sequences};

use crate::blocks::{Cache, Mode};
use crate::blueprint::Blueprint;
use crate::config::Config;
use crate::decoder::Decoder;
use crate::model::Model;
use crate::ops::soft_capped;
use crate::sampling::{GenerationOptions, Sampler};
use crate::weights::eos_ids_of;

/// A prompt is read this many tokens at a time, so that attention's memory is linear in its length.
const PROMPT_CHUNK: usize = 256;

impl GenerationOptions {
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
        options.stop_ids.extend(self.carried.generation_config.iter().flat_map(eos_ids_of));
        options.continue_with(self.config(), prompt, self.predictor(), on_token)
    }

    /// A function from a text so far to the `[vocabulary]` logits of its next token. Each text must be a longer version
    /// of the one before, since only the new tokens are run.
    pub fn predictor(&self) -> impl FnMut(&[u32]) -> Result<Vec<f32>> {
        let layers = self.config().blueprint.layers.iter();
        let mut caches: Vec<_> = layers.map(|layer| layer.0.iter().map(|_| Cache::new()).collect()).collect();
        let mut past = 0;
        move |ids| {
            ensure!(ids.len() > past, "the text has not grown since the last prediction");
            self.check_ids(&ids[past..])?;
            self.next_logits(ids, std::mem::replace(&mut past, ids.len()), &mut caches)
        }
    }

    /// Runs the `ids` after the `past` ones that the caches have, of which there is at least one.
    fn next_logits(&self, ids: &[u32], mut past: usize, caches: &mut [Vec<Cache>]) -> Result<Vec<f32>> {
        let last = loop {
            let new = &ids[past..ids.len().min(past + PROMPT_CHUNK)];
            let decoder =
                Decoder::new(self, new, Sequences::continuing(self.device(), past, new.len())?, &[], Mode::Generating);
            let [_, hidden] = decoder.infer(caches.len(), caches)?;
            past += new.len();
            if past == ids.len() {
                break hidden.rows(new.len() - 1..new.len());
            }
        };
        let head = Projection::new(self.head().clone(), None).with_float32_output();
        let [logits] = self.slots.linear.forward(last, &head)?.outputs;
        let mut logits = logits.to_vec::<f32>()?;
        logits.truncate(self.config().vocabulary);
        let Blueprint { logit_scale, soft_cap, .. } = self.config().blueprint;
        logits.iter_mut().for_each(|logit| *logit = soft_capped(*logit * logit_scale, soft_cap));
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the model's logits are not finite");
        Ok(logits)
    }
}
