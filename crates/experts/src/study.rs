//! A whole study from one plan: experts, baselines, merges, and every model's score on every domain.

mod base;
mod data;
mod discovery;
mod heat_map;
mod inputs;
mod plan;
mod report;
mod run;
mod scoring;
mod settings;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_core::Job;
use flashover_data::{Purpose, ValidationSet};
use flashover_files::refuse;
use flashover_trainer::OutputFolder;
use serde_json::json;
use tracing::{info, warn};

use self::base::Base;
use self::data::{read_data, write_examples};
use self::plan::{Plan, Variation, name_of, without_forms};
use self::run::Run;
pub use self::run::Training;
use self::settings::{Examples, Settings};

/// The keys that narrow training to a part of the model.
const LAYER_KEYS: [&str; 4] = ["trainable_layers", "layers_to_transform", "trainable_parameters", "frozen_parameters"];

/// How one training job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It saved its model.
    Finished,
    /// It reported an error, or died. The study goes on.
    Failed,
    /// The user asked it to stop. The study stops too.
    Interrupted,
}

/// A plan whose jobs and data have all been checked.
pub struct Study {
    plan: Plan,
    base: Base,
    held_out: Vec<ValidationSet>,
    arms: Vec<Arm>,
    _output: OutputFolder,
}

/// One variation's runs.
struct Arm {
    name: String,
    /// One for each domain.
    experts: Vec<Run>,
    baselines: Vec<(&'static str, Run)>,
}

impl Study {
    /// Reads a plan, tokenizes its data, and trains nothing.
    pub fn prepare(path: &Path) -> Result<Self> {
        let mut plan = Plan::read(path)?;
        let (output, data) = (OutputFolder::take("output_dir", &plan.output_dir)?, plan.output_dir.join("data"));
        inputs::refuse_overwriting(&plan, path)?;
        inputs::refuse_leaks(&plan)?;
        if let Some((corpus, count)) = plan.corpus.as_ref().zip(plan.clusters) {
            plan.set_discovered(discovery::discover(&plan, corpus, count, &data)?);
        }
        let read = read_data(&plan.base().job, &plan.held_out(), &data.join("held_out.json"), Purpose::Evaluation);
        let held_out = read.context("in the held-out data")?.1.validation;
        if let Some(bare) = plan.domains.iter().map(name_of).find(|name| held_out.iter().all(|set| set.name() != *name))
        {
            refuse!("the domain `{bare}` holds nothing out; give its `split` a validation part");
        }
        let base = Base::open(Job::from_document(&plan.base().job.into(), "job")?)?;
        let mut study = Self { plan, base, held_out, arms: Vec::new(), _output: output };
        for variation in study.plan.variations()? {
            study.arms.push(study.arm(&variation).with_context(|| format!("in the variation `{}`", variation.name))?);
        }
        Ok(study)
    }

    fn arm(&self, variation: &Variation) -> Result<Arm> {
        let (Plan { output_dir, domains, .. }, Variation { name, job, .. }) = (&self.plan, variation);
        let (folder, mut experts, mut examples) = (output_dir.join(name), Vec::new(), Vec::new());
        for domain in domains {
            let (data_config, path) = (self.plan.data_of(domain, variation), self.scratch_config());
            let (session, data) = read_data(job, &data_config, &path, Purpose::Training)?;
            let training = data.training.context("no training data was prepared")?;
            let own = Examples::Fingerprint(training.fingerprint());
            let settings = Settings::new(job.clone(), "job", &self.base.fingerprint, own)?;
            experts.push(Run::open(folder.join(name_of(domain)), settings, data_config)?);
            examples.extend(self.plan.baselines.then(|| session.examples_trained_on(&training)).transpose()?);
        }
        let rows = output_dir.join("data").join(format!("{name}.jsonl"));
        let baselines = match self.plan.baselines {
            true => baselines(variation, &self.base, &experts, &folder, &rows)?,
            false => Vec::new(),
        };
        if baselines.iter().any(|(_, run)| !run.is_finished()) {
            write_examples(&rows, examples.into_iter().flatten())?;
        }
        Ok(Arm { name: name.clone(), experts, baselines })
    }

    fn scratch_config(&self) -> PathBuf {
        self.plan.output_dir.join("data/last_read.json")
    }

    /// Has `train` run each job that is not finished, until one is interrupted.
    pub fn train(&self, mut train: impl FnMut(&Training) -> Result<Ending>) -> Result<()> {
        let runs = self.arms.iter().flat_map(Arm::runs);
        for (number, run) in (1..).zip(runs.clone()) {
            let place = format!("{} ({number} of {})", run.folder.display(), runs.clone().count());
            if run.is_finished() {
                info!("skipping {place}, which is finished");
                continue;
            }
            self.base.check_unchanged()?;
            info!("training {place}");
            match train(&run.prepare()?)? {
                Ending::Finished => {}
                Ending::Failed => warn!("{place} failed; going on with the rest"),
                Ending::Interrupted => break,
            }
        }
        Ok(())
    }
}

impl Arm {
    fn runs(&self) -> impl Iterator<Item = &Run> + Clone {
        self.experts.iter().chain(self.baselines.iter().map(|(_, run)| run))
    }
}

/// One pass over all that the experts trained on, in `rows`, with their layers and with all.
fn baselines(
    variation: &Variation,
    base: &Base,
    experts: &[Run],
    folder: &Path,
    rows: &Path,
) -> Result<Vec<(&'static str, Run)>> {
    let mut job = variation.job.clone();
    without_forms(&mut job);
    let is_of_the_experts = |key: &str| {
        let is_evaluation = Job::keys().iter().any(|known| known.name == key && known.group == "Evaluation");
        is_evaluation || ["evaluation_strategy", "max_steps", "packing", "train_sampling_strategy"].contains(&key)
    };
    job.retain(|key, _| !is_of_the_experts(key));
    job.insert("num_train_epochs".into(), 1.into());
    let data_config = json!({"datasets": [{"name": "the experts' examples", "data_paths": [rows]}]});
    let examples = Examples::OfExperts(experts.iter().map(|expert| expert.settings.clone()).collect());
    let run = |name, job| {
        let settings = Settings::new(job, name, &base.fingerprint, examples.clone())?;
        Ok((name, Run::open(folder.join(name), settings, data_config.clone())?))
    };
    let has_layers = LAYER_KEYS.iter().any(|&key| job.get(key).is_some_and(|layers| !layers.is_null()));
    let same_layers = has_layers.then(|| job.clone());
    job.retain(|key, _| !LAYER_KEYS.contains(&key.as_str()));
    [run("all_layers", job)].into_iter().chain(same_layers.map(|job| run("same_layers", job))).collect()
}
