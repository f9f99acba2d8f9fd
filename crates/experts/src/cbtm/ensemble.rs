//! Scores and generates with a c-BTM folder.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flashover_core::Job;
use flashover_data::{Example, IGNORED, Purpose, ValidationSet};
use flashover_files::hub::Hub;
use flashover_files::{Blame, from_value_closed, read_document, refuse};
use flashover_model::{Generated, GenerationOptions, Model, Request};
use flashover_trainer::{Generator, Session};
use serde::Serialize;

use super::losses::{Scorer, session_of};
use super::router::{Router, Routing};
use super::{EXPERTS_FOLDER, FORMAT_VERSION, MANIFEST_FILE, Manifest, ROUTER_FILE};

/// Experts whose predictions are mixed token by token.
pub struct Ensemble {
    job: Job,
    /// Their folders.
    experts: Vec<String>,
    router: Router,
    routing: Routing,
}

/// How well an ensemble predicts some data.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EnsembleScore {
    /// The mean cross-entropy of the targets.
    pub eval_loss: f64,
    /// Its exponential.
    pub perplexity: f64,
    /// How many targets there are.
    pub num_targets: usize,
}

/// What `flashover eval` prints for an ensemble.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EnsembleEvaluation {
    /// Over the targets of all data sets together.
    #[serde(flatten)]
    pub overall: EnsembleScore,
    /// Each data set's own, by name.
    pub datasets: BTreeMap<String, EnsembleScore>,
    /// Rows that gave nothing to score, as they are unusable or blank, or a handler skipped them.
    pub skipped_rows: usize,
    /// Rows that were cut to `max_seq_length`.
    pub truncated_rows: usize,
}

impl Ensemble {
    /// The job's model, if that is an ensemble.
    pub fn of(job: &Job) -> Result<Option<Self>> {
        let repository = Hub::from_env(job.cache_dir.as_deref())?
            .model_at(&job.model_name_or_path, job.model_revision.as_deref())?;
        let Some(path) = repository.fetch(|name| name == MANIFEST_FILE)?.pop() else { return Ok(None) };
        let json = read_document(&path)?;
        if let Some(version) = json["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
            refuse!(
                "{} has format {version}, and this release reads {FORMAT_VERSION}; upgrade Flashover",
                path.display()
            );
        }
        let Manifest { experts, routing, .. } = from_value_closed(&json, &path.display().to_string())?;
        routing.check().with_context(|| path.display().to_string())?;
        if job.num_processes.is_some_and(|count| count > 1) {
            refuse!("a c-BTM ensemble runs in one process; remove num_processes");
        }
        repository.fetch(|name| name == ROUTER_FILE || name.starts_with(EXPERTS_FOLDER))?;
        let path = repository.folder().join(ROUTER_FILE);
        let router = read_router(&path, experts.len()).with_context(|| format!("cannot read {}", path.display()));
        let folder = |number: usize| repository.folder().join(EXPERTS_FOLDER).join(number.to_string());
        let experts = (0..experts.len()).map(|number| folder(number).display().to_string()).collect();
        Ok(Some(Self { job: job.clone(), experts, router: router.users_mistake()?, routing }))
    }

    /// Its first expert, which has the tokenizer of all.
    pub fn session(&self) -> Result<Session> {
        session_of(&self.job, &self.experts[0])
    }

    /// Scores the job's validation data.
    pub fn evaluate(&self) -> Result<EnsembleEvaluation> {
        crate::corpus::require_supervised(&self.job)?;
        self.score(&self.session()?.data(Purpose::Evaluation)?.validation)
    }

    /// One expert is in memory at a time, and it runs only on the examples in which it has some weight.
    pub(crate) fn score(&self, sets: &[ValidationSet]) -> Result<EnsembleEvaluation> {
        // The logarithm of each target's probability, over the experts so far.
        let mut mixed: Vec<_> = sets.iter().map(|set| vec![f64::NEG_INFINITY; set.counts().targets]).collect();
        for (expert, folder) in self.experts.iter().enumerate() {
            let scorer = Scorer::load(&self.job, folder)?;
            for (set, mixed) in sets.iter().zip(&mut mixed) {
                let mut end = 0;
                let mut tag = |example: Example| {
                    let weights = self.weights_of(expert, &example);
                    end += weights.len();
                    weights.iter().any(|&weight| weight > 0.0).then(|| ((end - weights.len(), weights), example))
                };
                let examples = set.pool().examples().filter_map(|example| example.map(&mut tag).transpose());
                scorer.for_each(examples, |(start, weights), losses| {
                    for ((mixed, weight), &loss) in mixed[start..].iter_mut().zip(weights).zip(losses) {
                        *mixed = log_of_sum(*mixed, weight.ln() - f64::from(loss));
                    }
                })?;
            }
        }
        let score = |logs: &[f64]| {
            let eval_loss = -logs.iter().sum::<f64>() / logs.len() as f64;
            EnsembleScore { eval_loss, perplexity: eval_loss.exp(), num_targets: logs.len() }
        };
        let datasets = sets.iter().zip(&mixed).map(|(set, logs)| (set.name().to_owned(), score(logs))).collect();
        let overall = score(&mixed.concat());
        ensure!(overall.eval_loss.is_finite(), "the loss on the validation data is not finite");
        let skipped_rows = sets.iter().map(|set| set.counts().dropped).sum();
        let truncated_rows = sets.iter().map(|set| set.counts().truncated).sum();
        Ok(EnsembleEvaluation { overall, datasets, skipped_rows, truncated_rows })
    }

    /// For each target, from the tokens before it in its own sequence.
    fn weights_of(&self, expert: usize, example: &Example) -> Vec<f64> {
        let mut weights = Vec::new();
        for sequence in example.sequences() {
            let mut context = self.router.embedding.context();
            for (&id, &label) in sequence.ids.iter().zip(sequence.labels) {
                if label != IGNORED {
                    weights.push(self.router.weights(&context, self.routing)[expert]);
                }
                context.push(id);
            }
        }
        weights
    }

    /// Loads all of its experts, for generation.
    pub fn load(&self) -> Result<impl Generator> {
        let load = |folder: &String| session_of(&self.job, folder)?.load_frozen();
        Ok(Loaded { ensemble: self, models: self.experts.iter().map(load).collect::<Result<_>>()? })
    }
}

struct Loaded<'a> {
    ensemble: &'a Ensemble,
    models: Vec<Model>,
}

impl Generator for Loaded<'_> {
    /// One text at a time.
    fn generate(
        &self,
        requests: &mut dyn Iterator<Item = Result<Request>>,
        options: &GenerationOptions,
        listener: &mut dyn FnMut(Generated) -> Result<()>,
    ) -> Result<()> {
        for (number, request) in requests.enumerate() {
            let on_token = |id| listener(Generated::Token(number, id));
            let continuation = options.continue_with(self.models[0].config(), request?, self.predictor(), on_token)?;
            listener(Generated::Done(number, continuation))?;
        }
        Ok(())
    }
}

impl Loaded<'_> {
    /// As [`Model::predictor`].
    fn predictor(&self) -> impl FnMut(&[u32]) -> Result<Vec<f32>> {
        let (Ensemble { router, routing, .. }, vocabulary) = (self.ensemble, self.models[0].config().vocabulary);
        let mut predictors: Vec<_> = self.models.iter().map(|model| model.predictor()).collect();
        let (mut context, mut seen) = (router.embedding.context(), 0);
        move |ids| {
            ids[std::mem::replace(&mut seen, ids.len())..].iter().for_each(|&id| context.push(id));
            let (weights, mut mixed) = (router.weights(&context, *routing), vec![0.0; vocabulary]);
            for (predict, weight) in predictors.iter_mut().zip(weights).filter(|(_, weight)| *weight > 0.0) {
                let logits = predict(ids)?;
                let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let odds = logits.iter().map(|logit| f64::from(logit - top).exp());
                let scale = weight / odds.clone().sum::<f64>();
                mixed.iter_mut().zip(odds).for_each(|(mixed, odds)| *mixed += scale * odds);
            }
            Ok(mixed.into_iter().map(|chance: f64| chance.ln() as f32).collect())
        }
    }
}

fn read_router(path: &Path, experts: usize) -> Result<Router> {
    let router: Router = serde_json::from_slice(&std::fs::read(path)?)?;
    router.check(experts).map(|()| router)
}

/// `ln(exp(a) + exp(b))`.
fn log_of_sum(a: f64, b: f64) -> f64 {
    let (low, high) = if a < b { (a, b) } else { (b, a) };
    if low == f64::NEG_INFINITY { high } else { high + (low - high).exp().ln_1p() }
}
