//! Has the model write the answers that an objective then trains on. The weights are those of training, so nothing is copied.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use flashover_core::{Completion, Objective, Rewarded};
use flashover_data::{Example, MicroBatch, Tokenizer};
use flashover_model::{Continuation, Generated, GenerationOptions, Model, Request};

use crate::answering::completion_of;
use crate::state::mean;

pub(crate) struct Writer {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) options: GenerationOptions,
}

/// The answers of a step or of a part of an evaluation, on all ranks. It is empty if the rows have their own.
#[derive(Default)]
pub(crate) struct Rollout {
    pub(crate) completions: Vec<Completion>,
    /// The sampler's, of their tokens end to end.
    pub(crate) log_probs: Vec<f32>,
    /// One for each, if rewards judge them.
    pub(crate) advantages: Vec<f64>,
    pub(crate) metrics: BTreeMap<String, f64>,
}

impl Writer {
    /// Replaces each prompt with itself and an answer. All ranks call it, share the work, and get the same.
    pub(crate) fn answer(
        &self,
        model: &Model,
        objective: &Objective,
        micro_batches: &mut [MicroBatch],
        first_stream: u64,
    ) -> Result<Rollout> {
        let (world, mut examples) = (model.mesh().world(), Vec::from_iter(micro_batches.iter_mut().flatten()));
        let [first, end] = [0, 1].map(|next| (world.rank() + next) * examples.len() / world.size());
        let request = |at: usize| {
            let (prompt, _) = examples[at].prompt().context("a plugin has made an example that is no prompt")?;
            Ok(Request { prompt: prompt.to_vec(), stream: first_stream + at as u64 })
        };
        let mut own = vec![Continuation::default(); end - first];
        world.agree(model.generate((first..end).map(request), &self.options, |news| {
            if let Generated::Done(number, continuation) = news {
                own[number] = continuation;
            }
            Ok(())
        }))?;
        let mut rollout = Rollout::default();
        for (example, continuation) in examples.iter_mut().zip(world.gather(&own)?.into_iter().flatten()) {
            let (prompt, row) = example.prompt().expect("it was asked");
            let completion = completion_of(&self.tokenizer, (prompt, row), &continuation)?;
            **example = Example::answering(prompt, completion.ids.iter().copied());
            rollout.completions.push(completion);
            rollout.log_probs.extend(continuation.log_probs);
        }
        rollout.metrics = length_metrics(&rollout.completions);
        if let Objective::Policy(loss) = objective {
            let Rewarded { advantages, metrics } = world.on_leader(|| {
                let rewarded = loss.judge(&rollout.completions)?;
                let is_finite = rewarded.advantages.iter().chain(rewarded.metrics.values()).all(|it| it.is_finite());
                ensure!(
                    is_finite && rewarded.advantages.len() == examples.len(),
                    "each answer needs a finite advantage"
                );
                Ok(rewarded)
            })?;
            rollout.advantages = advantages;
            rollout.metrics.extend(metrics);
        }
        Ok(rollout)
    }
}

/// Under TRL's names.
fn length_metrics(completions: &[Completion]) -> BTreeMap<String, f64> {
    let lengths = Vec::from_iter(completions.iter().map(|it| it.ids.len() as f64));
    let figures = [
        ("mean_length", mean(&lengths)),
        ("min_length", lengths.iter().copied().fold(f64::INFINITY, f64::min)),
        ("max_length", lengths.iter().copied().fold(0.0, f64::max)),
        ("clipped_ratio", mean(&Vec::from_iter(completions.iter().map(|it| f64::from(it.is_truncated))))),
    ];
    figures.map(|(name, value)| (format!("completions/{name}"), value)).into()
}
