//! Answers rows of prompts, for `generate --input` and for the accuracy of `eval`.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result};
use flashover_core::Completion;
use flashover_data::{Example, Grading, Prompt, Prompting, Purpose, Tokenizer, ValidationSet};
use flashover_model::{Continuation, Generated, GenerationLimits, GenerationOptions, Model, Request, SamplingKeys};
use serde::Serialize;

use crate::Session;
use crate::console::progress_bar;
use crate::loss::sum_over;

/// A model, or several that predict together.
pub trait Generator {
    /// As [`Model::generate`].
    fn generate(
        &self,
        requests: &mut dyn Iterator<Item = Result<Request>>,
        options: &GenerationOptions,
        listener: &mut dyn FnMut(Generated) -> Result<()>,
    ) -> Result<()>;
}

impl Generator for Model {
    fn generate(
        &self,
        requests: &mut dyn Iterator<Item = Result<Request>>,
        options: &GenerationOptions,
        listener: &mut dyn FnMut(Generated) -> Result<()>,
    ) -> Result<()> {
        Model::generate(self, requests, options, listener)
    }
}

/// How often a model's own answers are right.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// The share of the rows.
    pub eval_accuracy: f64,
    /// How many rows were answered.
    pub num_answers: usize,
    /// How many of those answers reached the limit on their length.
    pub unfinished_answers: usize,
    /// Rows that were not asked, as they are blank or cannot be graded.
    pub ungraded_rows: usize,
}

impl Session {
    /// The job's validation data as prompts, whose rows have answers for the `grading`.
    pub fn prompts(&mut self, grading: Option<Grading>) -> Result<Vec<ValidationSet>> {
        let mut settings = self.framework.data_settings();
        (settings.answers, settings.max_seq_length) = (None, None);
        settings.prompting = Some(Prompting { room: 1, repeats: 1, gradings: Vec::from_iter(grading) });
        Ok(self.read_data(&settings, Purpose::Evaluation)?.validation)
    }

    /// As the job says, and otherwise as the model's `generation_config.json` does. Reading chats adds to the stop ids.
    pub fn generation_options(&self) -> Result<GenerationOptions> {
        self.options_over(self.source.sampling_keys()?)
    }

    pub(crate) fn options_over(&self, defaults: SamplingKeys) -> Result<GenerationOptions> {
        let mut options = self.setup().job.sampling_keys().over(defaults)?;
        (options.seed, options.stop_ids) = (self.setup().job.seed, self.stop_ids()?);
        Ok(options)
    }

    pub(crate) fn stop_ids(&self) -> Result<Vec<u32>> {
        Ok([self.tokenizer()?.eos_ids(), self.source.stop_ids()?].concat())
    }

    /// Loads the model, and says how much it can generate at once.
    pub fn load_for_generation(&self) -> Result<(Model, GenerationLimits)> {
        let (options, plan) = self.scoring_plan(&[])?;
        Ok((self.load_frozen_by(&options, &plan)?, plan.generation_limits(self.setup())))
    }

    /// Passes `on_answer` this rank's share of the answers to `sets`, in the order of their rows.
    pub fn answer(
        &self,
        generator: &dyn Generator,
        options: &GenerationOptions,
        sets: &[ValidationSet],
        mut on_answer: impl FnMut(Completion) -> Result<()>,
    ) -> Result<()> {
        let (tokenizer, world) = (self.tokenizer()?, &self.world);
        let rows: usize = sets.iter().map(|set| set.counts().examples).sum();
        let bar = progress_bar(&self.setup().job, "generating", 0, rows.div_ceil(world.size()));
        // Those that have been asked and not yet passed on.
        let asked = RefCell::new(VecDeque::<Example>::new());
        // A prompt that comes again draws anew.
        let mut occurrences = HashMap::<u128, u64>::new();
        let with_stream = |example: Result<Example>| {
            let example = example?;
            let (prompt, _) = example.prompt().context("the rows are no prompts")?;
            let bytes = Vec::from_iter(prompt.iter().flat_map(|id| id.to_le_bytes()));
            let stream = *occurrences.entry(xxhash_rust::xxh3::xxh3_128(&bytes)).and_modify(|it| *it += 1).or_default();
            anyhow::Ok((Request { prompt: prompt.to_vec(), stream }, example))
        };
        let own =
            sets.iter().flat_map(|set| set.pool().examples()).map(with_stream).skip(world.rank()).step_by(world.size());
        let mut requests = own.map(|own| {
            let (request, example) = own?;
            asked.borrow_mut().push_back(example);
            Ok(request)
        });
        let (mut early, mut passed_on) = (BTreeMap::new(), 0);
        generator.generate(&mut requests, options, &mut |news| {
            let Generated::Done(number, continuation) = news else { return Ok(()) };
            bar.inc(1);
            early.insert(number, continuation);
            while let Some(continuation) = early.remove(&passed_on) {
                let example = asked.borrow_mut().pop_front().expect("it was asked");
                on_answer(completion_of(tokenizer, example.prompt().expect("it was asked"), &continuation)?)?;
                passed_on += 1;
            }
            Ok(())
        })
    }

    /// All ranks call it. It takes the likeliest tokens, unless the job asks for sampling.
    pub(crate) fn accuracy(
        &self,
        (model, limits): (&Model, GenerationLimits),
        sets: &[ValidationSet],
        grading: Grading,
    ) -> Result<Accuracy> {
        let (mut options, mut counts) = (self.options_over(SamplingKeys::default())?, [0.0; 3]);
        let job = &self.setup().job;
        // An objective's keys of sampling say how it explores.
        if self.setup().objective.is_some() && job.do_sample != Some(true) {
            options.temperature = 0.0;
        }
        options.limits = limits;
        let world = &self.world;
        world.agree(self.answer(model, &options, sets, |completion| {
            let facts = [completion.is_right(grading) == Some(true), true, completion.is_truncated];
            counts.iter_mut().zip(facts).for_each(|(count, it)| *count += f64::from(it));
            Ok(())
        }))?;
        let [right, answers, unfinished] = sum_over(world, counts)?;
        if unfinished > 0.0 {
            tracing::warn!(
                "{unfinished} of {answers} answers were cut short; if they need more room, raise max_new_tokens"
            );
        }
        Ok(Accuracy {
            eval_accuracy: right / answers,
            num_answers: answers as usize,
            unfinished_answers: unfinished as usize,
            ungraded_rows: sets.iter().map(|set| set.counts().dropped).sum(),
        })
    }
}

/// Text that continues a text is decoded after it, since alone it may lose its leading space.
pub(crate) fn completion_of(
    tokenizer: &Tokenizer,
    (prompt_ids, prompt): (&[u32], &Arc<Prompt>),
    Continuation { ids, stop, .. }: &Continuation,
) -> Result<Completion> {
    let context = if prompt.question.is_array() { &[] } else { &prompt_ids[prompt_ids.len().saturating_sub(4)..] };
    let text = match tokenizer.decode(&[context, ids].concat(), false)?.strip_prefix(&tokenizer.decode(context, false)?)
    {
        Some(text) => text.to_owned(),
        None => tokenizer.decode(ids, false)?,
    };
    let mut completion =
        Completion::new(prompt.clone(), text, ids.iter().chain(stop).copied().collect(), stop.is_none());
    let prompt_end = tokenizer.decode(&prompt_ids[prompt_ids.len().saturating_sub(16)..], false)?;
    completion.is_only_reasoning = flashover_data::leaves_reasoning_open(&prompt_end, &completion.text);
    Ok(completion)
}
