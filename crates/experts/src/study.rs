//! A whole study from one plan: experts, baselines, merges, and every model's score on every domain.

mod discovery;
mod heat_map;
mod plan;
mod report;
mod runs;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use flashover_core::Job;
use flashover_data::{Purpose, ValidationSet};
use flashover_files::card::{Measurement, ModelCard};
use flashover_files::hub::Hub;
use flashover_files::refuse;
use flashover_trainer::{OutputFolder, Rank, Session};
use serde_json::{Value, json};
use tracing::{info, warn};

use self::plan::{Merge, Plan, Variation, name_of, without_forms};
use self::report::{Report, Row};
use self::runs::{Run, read_data, write_examples};
use crate::{Corpus, Domains, Ensemble, Members};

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
        if let Some((corpus, count)) = plan.corpus.as_ref().zip(plan.clusters) {
            plan.set_discovered(discovery::discover(&plan, corpus, count, &data)?);
        }
        let read = read_data(&plan.base().job, &plan.held_out(), &data.join("held_out.json"), Purpose::Evaluation);
        let held_out = read.context("in the held-out data")?.1.validation;
        if let Some(bare) = plan.domains.iter().map(name_of).find(|name| held_out.iter().all(|set| set.name() != *name))
        {
            refuse!("the domain `{bare}` holds nothing out; give its `split` a validation part");
        }
        let mut study = Self { plan, held_out, arms: Vec::new(), _output: output };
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
            // Rows are split after some are dropped, so another number of those would be another split.
            let dropped =
                |sets: &[ValidationSet]| Some(sets.iter().find(|set| set.name() == name_of(domain))?.counts().dropped);
            if !domain.contains_key("validation_paths") && dropped(&data.validation) != dropped(&self.held_out) {
                refuse!(
                    "it drops other rows of `{}` than `job` does, and would train on held-out ones; give that domain \
                     `validation_paths`",
                    name_of(domain)
                );
            }
            experts.push(Run::new(
                folder.join(name_of(domain)),
                job.clone(),
                data_config,
                training.fingerprint().into(),
            )?);
            examples.extend(self.plan.baselines.then(|| session.examples_trained_on(&training)).transpose()?);
        }
        let rows = output_dir.join("data").join(format!("{name}.jsonl"));
        let baselines = if self.plan.baselines { baselines(variation, &experts, &folder, &rows)? } else { Vec::new() };
        if baselines.iter().any(|(_, run)| !run.is_finished()) {
            write_examples(&rows, examples.into_iter().flatten())?;
        }
        Ok(Arm { name: name.clone(), experts, baselines })
    }

    fn scratch_config(&self) -> PathBuf {
        self.plan.output_dir.join("data/last_read.json")
    }

    /// Has `train` run each job file that is not finished, until one is interrupted.
    pub fn train(&self, mut train: impl FnMut(&Path) -> Result<Ending>) -> Result<()> {
        let runs = self.arms.iter().flat_map(|arm| arm.experts.iter().chain(arm.baselines.iter().map(|(_, run)| run)));
        for (number, run) in (1..).zip(runs.clone()) {
            let place = format!("{} ({number} of {})", run.folder.display(), runs.clone().count());
            if run.is_finished() {
                info!("skipping {place}, which is finished");
                continue;
            }
            info!("training {place}");
            match train(&run.prepare()?)? {
                Ending::Finished => {}
                Ending::Failed => warn!("{place} failed; going on with the rest"),
                Ending::Interrupted => break,
            }
        }
        Ok(())
    }

    /// Merges and scores what there is, writes the results, and passes their table to `show`. Then it fails if any model
    /// is missing from it.
    pub fn report(&self, show: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        let base = self.scoring_job()?;
        let mut rows = vec![Row::new("base".to_owned(), None, self.score(&base))];
        let trained = |run: &Run| match run.is_finished() {
            true => self.score_folder(&run.model()),
            false => Err(anyhow!("its training failed")),
        };
        for arm in &self.arms {
            let name = |own: &str| format!("{}/{own}", arm.name);
            for (domain, run) in self.plan.domains.iter().map(name_of).zip(&arm.experts) {
                rows.push(Row::new(name(domain), Some(domain), trained(run)));
            }
            for &merge in &self.plan.merges {
                let name = name(if merge == Merge::Average { "average" } else { "cbtm" });
                let folder = self.plan.output_dir.join(&name).join("model");
                rows.push(Row::new(
                    name,
                    None,
                    self.merge(arm, merge, &folder).and_then(|()| self.score_folder(&folder)),
                ));
            }
            rows.extend(arm.baselines.iter().map(|(own, run)| Row::new(name(own), None, trained(run))));
        }
        let report = Report { domains: self.held_out.iter().map(|set| set.name().to_owned()).collect(), rows };
        show(&report.write(&self.plan.output_dir)?)?;
        let missing = report.missing();
        ensure!(missing.is_empty(), "there is no result for {}; run the plan again to retry", missing.join(", "));
        Ok(())
    }

    fn merge(&self, arm: &Arm, merge: Merge, folder: &Path) -> Result<()> {
        ensure!(arm.experts.iter().all(Run::is_finished), "an expert is missing");
        let names: Vec<_> = arm.experts.iter().map(|run| run.model().display().to_string()).collect();
        let members = Members::open(&names, &Hub::from_env(None)?)?;
        if merge == Merge::Average {
            return members.average(&[], folder);
        }
        let base = self.plan.base();
        let corpus = |domain| {
            let (_, data) =
                read_data(&base.job, &self.plan.data_of(domain, &base), &self.scratch_config(), Purpose::Training)?;
            Corpus::sample(name_of(domain), &data.training.context("no training data was prepared")?)
        };
        members.cbtm(
            &Domains::Named(self.plan.domains.iter().map(corpus).collect::<Result<_>>()?),
            self.plan.cbtm,
            folder,
        )
    }

    /// The base job, in one process.
    fn scoring_job(&self) -> Result<Job> {
        let mut job = Job::from_document(&self.plan.base().job.into(), "job")?;
        (job.num_processes, job.fast_moe, job.multipack, job.acceleration_framework_config_file) = Default::default();
        Ok(job)
    }

    /// The loss on each held-out set.
    fn score(&self, job: &Job) -> Result<Vec<f64>> {
        info!("scoring {}", job.model_name_or_path);
        let names = self.held_out.iter().map(ValidationSet::name);
        Ok(match Ensemble::of(job)? {
            Some(ensemble) => {
                let scores = ensemble.score(&self.held_out)?.datasets;
                names.map(|name| scores[name].eval_loss).collect()
            }
            None => {
                let scores = Session::open(job, &Rank::alone(job, 1)?)?.score(&self.held_out)?.datasets;
                names.map(|name| scores[name].eval_loss).collect()
            }
        })
    }

    /// The same for a model of the study's own, whose card then has the results.
    fn score_folder(&self, folder: &Path) -> Result<Vec<f64>> {
        let mut job = self.scoring_job()?;
        (job.model_name_or_path, job.tokenizer_name_or_path) = (folder.display().to_string(), None);
        let losses = self.score(&job)?;
        if let Some(mut card) = ModelCard::read(folder) {
            let measure = |(set, &loss): (&ValidationSet, _)| Measurement::new(set.name(), loss);
            let name = folder.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
            card.results(&name, &self.held_out.iter().zip(&losses).map(measure).collect::<Vec<_>>());
            card.write(folder)?;
        }
        Ok(losses)
    }
}

/// One pass over all that the experts trained on, in `rows`, with their layers and with all.
fn baselines(variation: &Variation, experts: &[Run], folder: &Path, rows: &Path) -> Result<Vec<(&'static str, Run)>> {
    let mut job = variation.job.clone();
    without_forms(&mut job);
    let is_of_the_experts = |key: &str| {
        let is_evaluation = Job::KEYS.iter().any(|known| known.name == key && known.group == "Evaluation");
        is_evaluation || ["evaluation_strategy", "max_steps", "packing", "train_sampling_strategy"].contains(&key)
    };
    job.retain(|key, _| !is_of_the_experts(key));
    job.insert("num_train_epochs".into(), 1.into());
    let data_config = json!({"datasets": [{"name": "the experts' examples", "data_paths": [rows]}]});
    let data = Value::from_iter(experts.iter().map(|expert| expert.settings.clone()));
    let run = |name, job| Ok((name, Run::new(folder.join(name), job, data_config.clone(), data.clone())?));
    let same_layers = job.get("trainable_layers").is_some_and(|layers| !layers.is_null()).then(|| job.clone());
    job.remove("trainable_layers");
    [run("all_layers", job)].into_iter().chain(same_layers.map(|job| run("same_layers", job))).collect()
}
