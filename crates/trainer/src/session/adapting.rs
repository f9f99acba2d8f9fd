//! What a job changes in its model before any weight loads: the vocabulary, the adapter, and which tokens' rows train.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use flashover_core::{Job, PeftMethod};
use flashover_data::Tokenizer;
use flashover_files::hub::Hub;
use flashover_files::{mistake, refuse};
use flashover_model::{ModelSource, Serving};
use tracing::info;

use super::Session;

/// How many of the tokens whose rows train are named in the log.
const TOKENS_NAMED: usize = 8;

/// Spells `chat_template_path` out in the keys that it stands for.
pub(super) fn take_chat_template(job: &mut Job, hub: &Hub) -> Result<()> {
    let Some(path) = job.chat_template_path.clone() else { return Ok(()) };
    if job.chat_template.is_some() {
        refuse!("chat_template and chat_template_path both give a template; keep one");
    }
    job.unset("chat_template_path");
    if Path::new(&path).is_file() || [".jinja", ".j2"].iter().any(|end| path.ends_with(end)) {
        job.chat_template = Some(path);
        return Ok(());
    }
    let lender = Tokenizer::load(hub.model_at(&path, None)?.fetch_tokenizer()?)?;
    let lender = lender.ok_or_else(|| mistake!("{path} has no tokenizer.json"))?;
    let (template, eos, tokens) = lender.chat_format().context(path)?;
    job.chat_template = Some(template.into());
    job.eos_token.get_or_insert_with(|| eos.into());
    job.add_special_tokens.extend(tokens);
    Ok(())
}

/// Only tokens that the job adds grow the embeddings. A tokenizer that was too large before is likely the wrong one,
/// and its ids are refused when they turn up.
pub(super) fn fit_vocabulary(
    job: &Job,
    tokenizer: Option<&mut Tokenizer>,
    source: &mut ModelSource,
) -> Result<Range<usize>> {
    let new_tokens = match tokenizer {
        Some(tokenizer) => {
            let added = tokenizer.add_special_tokens(&job.add_special_tokens)?;
            for (name, token) in [("eos_token", &job.eos_token), ("pad_token", &job.pad_token)] {
                token.iter().try_for_each(|token| tokenizer.name_token(name, token))?;
            }
            let count = added + tokenizer.ensure_eos()?;
            tokenizer.vocabulary_size() - count..tokenizer.vocabulary_size()
        }
        None if job.add_special_tokens.is_empty() => 0..0,
        None => refuse!("add_special_tokens needs a tokenizer, and {} has no tokenizer.json", job.model_name_or_path),
    };
    source.grow_vocabulary(if new_tokens.is_empty() { 0 } else { new_tokens.end }, job.embedding_size_multiple_of)?;
    Ok(new_tokens)
}

pub(super) fn adapt(job: &Job, source: &mut ModelSource, has_new_tokens: bool) -> Result<()> {
    let layer_count = source.config().layer_count();
    job.trainable_layers.iter().try_for_each(|layers| layers.check(layer_count))?;
    job.router_aux_loss_coef.into_iter().try_for_each(|weight| source.set_balance_coefficient(weight))?;
    let mut options = job.lora_options(layer_count);
    if !job.trainable_parameters.is_empty() || !job.frozen_parameters.is_empty() {
        if source.config().adapter.is_some() || job.peft_method == PeftMethod::Lora {
            refuse!(
                "trainable_parameters and frozen_parameters choose among the model's own weights, which an adapter \
                 freezes; with LoRA, use target_modules, exclude_modules and modules_to_save"
            );
        }
        source.select(&job.trainable_parameters, &job.frozen_parameters, options.layers.as_ref())?;
    }
    if source.config().adapter.is_some() {
        return source.continue_adapter(&options, |key| job.is_given(key));
    }
    job.check_lora_keys()?;
    options.trains_tokens = has_new_tokens;
    if job.peft_method == PeftMethod::Lora { source.adapt(&options) } else { Ok(()) }
}

impl Session {
    /// Before the data is prepared: the same tokens' rows train as in the run that saved `checkpoint`.
    pub(crate) fn resume_from(&mut self, checkpoint: &Path) -> Result<()> {
        self.resumed_tokens = Some(self.world.agree(ModelSource::tokens_trained_in(checkpoint))?);
        Ok(())
    }

    /// With a frozen embedding and head, a model cannot learn to write a token that is new or that its pretraining
    /// never saw, such as the one that ends a turn. So the rows of those train. `used` are the data's added tokens.
    pub(super) fn train_unlearned_tokens(&mut self, used: &BTreeSet<u32>) -> Result<()> {
        let job = &self.setup().job;
        let config = self.source.config();
        let is_frozen =
            config.adapter.is_some() || job.trainable_layers.is_some() || config.selection_fingerprint().is_some();
        if !is_frozen || !self.source.has_fixed_tokens() {
            return Ok(());
        }
        let mut ids: BTreeSet<_> = self.new_tokens.clone().map(|id| id as u32).collect();
        let fetches_weights = !job.dry_run && !job.do_dataprocessing_only;
        if fetches_weights && self.resumed_tokens.is_none() && !used.is_subset(&ids) {
            ids.extend(self.source.checkpoint()?.untrained_tokens(used)?);
        }
        let ids = self.resumed_tokens.clone().unwrap_or_else(|| ids.into_iter().collect());
        if let Some(tokenizer) = self.tokenizer.as_ref().filter(|_| !ids.is_empty()) {
            let named = ids.iter().take(TOKENS_NAMED).map(|&id| tokenizer.decode(&[id], false));
            let (named, rest) =
                (named.collect::<Result<Vec<_>>>()?.join(" "), if ids.len() > TOKENS_NAMED { " …" } else { "" });
            if self.source.config().forbids_token_rows() {
                refuse!(
                    "the model has not learned these tokens, and frozen_parameters keeps their rows from training: \
                     {named}{rest}; take the embedding and the head out of it"
                );
            }
            if self.source.config().adapter.as_ref().is_some_and(|adapter| adapter.is_decomposed()) {
                refuse!(
                    "the model has not learned these tokens, and an adapter with DoRA cannot hold their rows alone: \
                     {named}{rest}; add the embedding and the head to modules_to_save"
                );
            }
            info!("the model has not learned these tokens, so their rows train too: {named}{rest}");
        }
        self.source.train_tokens(&ids)?;
        self.framework.set_config(self.source.config());
        Ok(())
    }

    /// A run that has begun is let finish: its adapter loads in PEFT, and vLLM says why it does not.
    pub(super) fn check_servable(&self) -> Result<()> {
        let is_wanted = self.setup().job.lora_post_process_for_vllm && self.resumed_tokens.is_none();
        if let Some(Serving::Merged(obstacle)) = self.source.config().serving().filter(|_| is_wanted) {
            refuse!(
                "lora_post_process_for_vllm is set, but vLLM cannot serve an adapter that has {obstacle}; remove the \
                 key, and after training serve the result of `flashover merge --adapter`"
            );
        }
        Ok(())
    }
}
