//! Scores validation data, during a run or as a command of its own.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use flashover_core::{Job, Metrics, Setup};
use flashover_data::{Counts, Purpose, ValidationSet};
use flashover_model::Model;
use serde::Serialize;

use crate::Rank;
use crate::console::progress_bar;
use crate::feed::{passes, scoring_batches};
use crate::memory::ScoringSize;
use crate::objective::{CrossEntropy, Objective};
use crate::session::Session;

/// What the data of `validation_data_path` is called.
const UNNAMED: &str = "validation";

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
    /// Rows that gave nothing to score, as they are unusable or blank, or a handler skipped them.
    pub skipped_rows: usize,
    /// Rows that were cut to `max_seq_length`.
    pub truncated_rows: usize,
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
pub fn evaluate(job: &Job, rank: &Rank) -> Result<Evaluation> {
    crate::trained::check_held_out(job)?;
    let mut session = Session::open(job, rank)?;
    let data = session.data(Purpose::Evaluation)?;
    session.score(&data.validation)
}

/// Gives `None` as soon as `should_stop` says so on any rank.
pub(crate) fn score(
    model: &Model,
    setup: &Setup,
    sets: &[ValidationSet],
    ScoringSize { token_budget, round_tokens }: ScoringSize,
    should_stop: impl Fn() -> bool,
) -> Result<Option<Evaluation>> {
    let (started, world) = (Instant::now(), model.mesh().world());
    let bar = progress_bar(&setup.job, "evaluating", 0, sets.iter().map(|set| set.counts().tokens).sum());
    let (mut overall, mut datasets) = (Sums::default(), BTreeMap::new());
    for set in sets {
        let (mut loss, mut correct) = (0.0, 0.0);
        for batches in scoring_batches(set.pool().examples(), setup, world, token_budget)? {
            let batches = world.agree(batches)?;
            let passes = passes(&batches, world)?;
            let largest = world.gather(&passes.iter().map(|pass| pass.ids.len()).max())?.into_iter().flatten().max();
            for round in passes.chunks((round_tokens / largest.unwrap_or(1)).max(1)) {
                if world.gather(&should_stop())?.contains(&true) {
                    return Ok(None);
                }
                let own = CrossEntropy::SUM.measure(world, &model.evaluate_round(round)?)?;
                (loss, correct) = (loss + own.loss, correct + own.correct);
                let tokens = round.iter().flat_map(|batch| batch.padding).filter(|&&is_padding| !is_padding).count();
                bar.inc((tokens * world.size()) as u64);
            }
        }
        let own = Sums { loss, correct, targets: set.counts().targets };
        ensure!(own.loss.is_finite(), "the loss on the validation data `{}` is not finite", set.name());
        overall.add(own);
        datasets.insert(set.name().to_owned(), own.score());
    }
    let total = |count: fn(Counts) -> usize| sets.iter().map(|set| count(set.counts())).sum();
    Ok(Some(Evaluation {
        overall: overall.score(),
        datasets,
        skipped_rows: total(|counts| counts.dropped),
        truncated_rows: total(|counts| counts.truncated),
        examples: total(|counts| counts.examples),
        seconds: started.elapsed().as_secs_f64(),
    }))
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
    /// Under transformers' names. Each data set of a `data_config` adds an `eval_NAME_loss`.
    pub(crate) fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::new();
        metrics.insert("eval_loss".into(), self.overall.eval_loss.into());
        for (name, score) in self.datasets.iter().filter(|(name, _)| self.datasets.len() > 1 || *name != UNNAMED) {
            metrics.insert(format!("eval_{name}_loss"), score.eval_loss.into());
        }
        metrics.insert("eval_mean_token_accuracy".into(), self.overall.mean_token_accuracy.into());
        metrics.insert("eval_runtime".into(), self.seconds.into());
        metrics.insert("eval_samples_per_second".into(), (self.examples as f64 / self.seconds).into());
        metrics
    }
}
