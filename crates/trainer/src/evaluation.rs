//! Scores validation data, during a run or as a command of its own.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use flashover_core::{Job, Metrics, Setup};
use flashover_data::{Counts, Purpose, ValidationSet};
use flashover_files::refuse;
use flashover_model::{Model, Reference};
use serde::Serialize;

use crate::Rank;
use crate::console::progress_bar;
use crate::feed::{passes, scoring_batches};
use crate::loss::Weighed;
use crate::memory::ScoringSize;
use crate::preference::Scores;
use crate::session::Session;

/// What the data of `validation_data_path` is called.
const UNNAMED: &str = "validation";

/// How well a model predicts some data.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// The mean cross-entropy of the targets, or in a run with an objective, that objective's loss. Of preferences, only the
    /// preferred answers' targets count.
    pub eval_loss: f64,
    /// The exponential of that cross-entropy.
    pub perplexity: f64,
    /// How many targets there are.
    pub num_targets: usize,
    /// The share of them that had the largest logit.
    pub mean_token_accuracy: f64,
    /// An objective's figures.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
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

/// Of cross-entropies, or with an objective, of answers.
#[derive(Clone, Default)]
struct Sums {
    loss: f64,
    correct: f64,
    targets: usize,
    answers: Scores,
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
    judged @ (model, _): (&Model, Option<&Reference>),
    setup: &Setup,
    sets: &[ValidationSet],
    ScoringSize { token_budget, round_tokens }: ScoringSize,
    should_stop: impl Fn() -> bool,
) -> Result<Option<Evaluation>> {
    let (started, world) = (Instant::now(), model.mesh().world());
    let bar = progress_bar(&setup.job, "evaluating", 0, sets.iter().map(|set| set.counts().tokens).sum());
    let (mut overall, mut datasets) = (Sums::default(), BTreeMap::new());
    for set in sets {
        let mut own = Sums { targets: set.counts().targets, ..Sums::default() };
        for part in scoring_batches(set.pool().examples(), setup, world, token_budget)? {
            let (batches, numbered) = world.agree(part)?;
            let passes = passes(&batches, world)?;
            let largest = world.gather(&passes.iter().map(|pass| pass.ids.len()).max())?.into_iter().flatten().max();
            let in_a_round = (round_tokens / largest.unwrap_or(1)).max(1);
            // An objective scores all of a part's answers at once.
            for round in passes.chunks(if setup.objective.is_some() { passes.len() } else { in_a_round }) {
                if world.gather(&should_stop())?.contains(&true) {
                    return Ok(None);
                } else if setup.objective.is_some() {
                    own.answers.extend(&numbered.score(judged, &batches, in_a_round)?);
                } else {
                    let measures = Weighed::Evenly(1.0).measure(world, &model.evaluate_round(round)?, 0)?;
                    (own.loss, own.correct) = (own.loss + measures.loss, own.correct + measures.correct);
                }
                let tokens = round.iter().flat_map(|batch| batch.padding).filter(|&&is_padding| !is_padding).count();
                bar.inc((tokens * world.size()) as u64);
            }
        }
        let score = own.score(setup)?;
        ensure!(score.eval_loss.is_finite(), "the loss on the validation data `{}` is not finite", set.name());
        overall.add(&own);
        datasets.insert(set.name().to_owned(), score);
    }
    let total = |count: fn(Counts) -> usize| sets.iter().map(|set| count(set.counts())).sum();
    Ok(Some(Evaluation {
        overall: overall.score(setup)?,
        datasets,
        skipped_rows: total(|counts| counts.dropped),
        truncated_rows: total(|counts| counts.truncated),
        examples: total(|counts| counts.examples),
        seconds: started.elapsed().as_secs_f64(),
    }))
}

impl Sums {
    fn add(&mut self, other: &Self) {
        self.loss += other.loss;
        self.correct += other.correct;
        self.targets += other.targets;
        self.answers.extend(&other.answers);
    }

    fn score(&self, setup: &Setup) -> Result<Score> {
        let objective = setup.objective.as_deref();
        let (loss, correct, num_targets) =
            if objective.is_some() { self.answers.of_preferred() } else { (self.loss, self.correct, self.targets) };
        let [cross_entropy, mean_token_accuracy] = [loss, correct].map(|sum| sum / num_targets.max(1) as f64);
        let (eval_loss, metrics) = match objective {
            Some(objective) if self.answers.has_reference() => {
                self.answers.judge(objective).map(|(measures, _)| (measures.loss, measures.metrics))?
            }
            _ if num_targets == 0 => refuse!("the validation data has no good answer to score"),
            _ => (cross_entropy, objective.map(|objective| self.answers.metrics(objective)).unwrap_or_default()),
        };
        Ok(Score { eval_loss, perplexity: cross_entropy.exp(), num_targets, mean_token_accuracy, metrics })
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
        metrics.extend(self.overall.metrics.iter().map(|(name, &value)| (format!("eval_{name}"), value.into())));
        metrics.insert("eval_runtime".into(), self.seconds.into());
        metrics.insert("eval_samples_per_second".into(), (self.examples as f64 / self.seconds).into());
        metrics
    }
}
