//! Scores validation data, during a run or as a command of its own.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use flashover_core::{Job, Metrics, Setup};
use flashover_data::{BatchLimits, MicroBatch, Purpose, ValidationSet};
use flashover_model::Model;
use serde::Serialize;

use crate::console::progress_bar;
use crate::feed::for_model;
use crate::memory::evaluation_budget;
use crate::prefetch::Prefetch;
use crate::session::Session;
use crate::step::sum;

/// The batching sees this many micro-batches at a time, so that it can fill its token budget.
const MICRO_BATCHES_AT_ONCE: usize = 64;

/// How well a model predicts some data.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// The mean cross-entropy of the targets.
    pub eval_loss: f64,
    /// Its exponential.
    pub perplexity: f64,
    /// How many targets there are.
    pub num_targets: usize,
    /// The share of them that had the largest logit.
    pub mean_token_accuracy: f64,
}

/// What `flashover eval` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// Over the targets of all data sets together.
    #[serde(flatten)]
    pub overall: Score,
    /// Each data set's own, by name.
    pub datasets: BTreeMap<String, Score>,
    #[serde(skip)]
    examples: usize,
    #[serde(skip)]
    seconds: f64,
}

#[derive(Clone, Copy, Default)]
struct Sums {
    loss: f64,
    correct: f64,
    targets: usize,
}

/// Scores the job's model on its validation data.
pub fn evaluate(job: &Job) -> Result<Evaluation> {
    let mut session = Session::open(job)?;
    let data = session.prepare_data(&session.framework.data_settings(), Purpose::Evaluation)?;
    let budget = evaluation_budget(session.setup())?;
    let evaluation = score(&session.load_frozen()?, session.setup(), &data.validation, budget, || false)?;
    evaluation.context("the evaluation was cut short")
}

/// Gives `None` as soon as `should_stop` says so.
pub(crate) fn score(
    model: &Model,
    setup: &Setup,
    sets: &[ValidationSet],
    token_budget: usize,
    should_stop: impl Fn() -> bool,
) -> Result<Option<Evaluation>> {
    let started = Instant::now();
    let bar = progress_bar(&setup.job, "evaluating", 0, sets.iter().map(|set| set.counts().tokens).sum());
    let (mut overall, mut datasets) = (Sums::default(), BTreeMap::new());
    for set in sets {
        let mut own = Sums::default();
        for group in Prefetch::new(groups(set, setup.job.per_device_eval_batch_size))? {
            for batch in setup.batching.batches(&group?, BatchLimits::new(token_budget, false)) {
                if should_stop() {
                    return Ok(None);
                }
                let pass = model.evaluate(&for_model(&batch))?;
                let targets = batch.target_ids.len();
                own.add(Sums { loss: sum([&pass.losses])?, correct: sum([&pass.correct])?, targets });
                bar.inc(batch.real_tokens() as u64);
            }
        }
        ensure!(own.loss.is_finite(), "the loss on the validation data `{}` is not finite", set.name());
        overall.add(own);
        datasets.insert(set.name().to_owned(), own.score());
    }
    let examples = sets.iter().map(|set| set.counts().examples).sum();
    Ok(Some(Evaluation { overall: overall.score(), datasets, examples, seconds: started.elapsed().as_secs_f64() }))
}

fn groups(set: &ValidationSet, batch_size: usize) -> impl Iterator<Item = Result<Vec<MicroBatch>>> + Send + use<> {
    let mut micro_batches = set.micro_batches(batch_size).peekable();
    std::iter::from_fn(move || {
        micro_batches.peek()?;
        Some(micro_batches.by_ref().take(MICRO_BATCHES_AT_ONCE).collect())
    })
}

impl Sums {
    fn add(&mut self, other: Self) {
        self.loss += other.loss;
        self.correct += other.correct;
        self.targets += other.targets;
    }

    fn score(self) -> Score {
        let eval_loss = self.loss / self.targets as f64;
        let mean_token_accuracy = self.correct / self.targets as f64;
        Score { eval_loss, perplexity: eval_loss.exp(), num_targets: self.targets, mean_token_accuracy }
    }
}

impl Evaluation {
    /// Under transformers' names. Several data sets each add an `eval_NAME_loss`.
    pub(crate) fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::new();
        metrics.insert("eval_loss".into(), self.overall.eval_loss.into());
        for (name, score) in self.datasets.iter().filter(|_| self.datasets.len() > 1) {
            metrics.insert(format!("eval_{name}_loss"), score.eval_loss.into());
        }
        metrics.insert("eval_mean_token_accuracy".into(), self.overall.mean_token_accuracy.into());
        metrics.insert("eval_runtime".into(), self.seconds.into());
        metrics.insert("eval_samples_per_second".into(), (self.examples as f64 / self.seconds).into());
        metrics
    }
}
