//! Merges a study's experts, and scores every model on every domain.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flashover_core::{DeviceChoice, Job};
use flashover_data::{Purpose, ValidationSet};
use flashover_files::card::{Measurement, ModelCard};
use flashover_files::hub::Hub;
use flashover_trainer::{Rank, Session};
use tracing::info;

use super::data::read_data;
use super::plan::{Merge, holds_nothing_back, name_of};
use super::report::{Report, Row, not_held_out};
use super::run::Run;
use super::{Arm, Study, base};
use crate::{Corpus, Domains, Ensemble, Members};

impl Study {
    /// Merges and scores what there is, writes the results, and passes their table to `show`. Then it fails if any model
    /// is missing from it.
    pub fn report(&self, show: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        self.base.check_unchanged()?;
        let mut rows = vec![Row::new("base".to_owned(), None, self.score(&self.scoring_job()?))];
        self.arms.iter().for_each(|arm| rows.extend(self.rows_of(arm)));
        let domains = self.held_out.iter().map(|set| set.name().to_owned()).collect();
        let report = Report { domains, trained_on: self.trained_on().map(str::to_owned).collect(), rows };
        self.settle_unknown_bases(&report)?;
        show(&report.write(&self.plan.output_dir)?)?;
        let missing = report.missing();
        ensure!(missing.is_empty(), "there is no result for {}; run the plan again to retry", missing.join(", "));
        Ok(())
    }

    /// The domains that are scored on their own training data.
    fn trained_on(&self) -> impl Iterator<Item = &str> {
        self.plan.domains.iter().filter(|domain| holds_nothing_back(domain)).map(name_of)
    }

    fn rows_of(&self, arm: &Arm) -> Vec<Row> {
        let name = |own: &str| format!("{}/{own}", arm.name);
        let experts = self.plan.domains.iter().map(name_of).zip(&arm.experts);
        let mut rows: Vec<_> =
            experts.map(|(domain, run)| Row::new(name(domain), Some(domain), self.score_run(run))).collect();
        let mut members = None;
        for &merge in &self.plan.merges {
            let name = name(if merge == Merge::Average { "average" } else { "cbtm" });
            let folder = self.plan.output_dir.join(&name).join("model");
            let mut merge_and_score = || {
                let members = match &mut members {
                    Some(members) => members,
                    None => members.insert(self.members(arm)?),
                };
                self.merge(members, merge, &folder)?;
                self.score_with_card(&self.job_of_plain(&folder)?, &folder)
            };
            rows.push(Row::new(name, None, merge_and_score()));
        }
        rows.extend(arm.baselines.iter().map(|(own, run)| Row::new(name(own), None, self.score_run(run))));
        rows
    }

    /// Where a run's record has no fingerprint of its base, only the earlier results can tell. From now on it has one.
    fn settle_unknown_bases(&self, report: &Report) -> Result<()> {
        let runs = || self.arms.iter().flat_map(Arm::runs).filter(|run| run.has_unknown_base);
        for run in runs() {
            let row = run.folder.strip_prefix(&self.plan.output_dir)?.to_string_lossy();
            if report.shows_another_base(&row, &self.plan.output_dir) {
                return Err(base::changed_since(&run.folder));
            }
        }
        runs().try_for_each(Run::write_settings)
    }

    fn members(&self, arm: &Arm) -> Result<Members> {
        ensure!(arm.experts.iter().all(Run::is_finished), "an expert is missing");
        let name = |run| Ok(self.plain_model_of(run)?.display().to_string());
        let names = arm.experts.iter().map(name).collect::<Result<Vec<_>>>()?;
        let mut members = Members::open(&names, &Hub::from_env(None)?)?;
        members.share_a_base = true;
        Ok(members)
    }

    /// An adapter is merged into the base first, since the mean of factors is not the mean of their products.
    fn plain_model_of(&self, run: &Run) -> Result<PathBuf> {
        if !run.is_adapter() {
            return Ok(run.model());
        }
        let (mut job, folder) = (self.job_of_run(run)?, run.folder.join("merged"));
        (job.device, job.torch_dtype) = (DeviceChoice::Cpu, run.settings.job().torch_dtype);
        Session::open(&job, &Rank::alone(&job, 1)?)?.merge_adapter(&folder).map(|()| folder)
    }

    fn merge(&self, members: &Members, merge: Merge, folder: &Path) -> Result<()> {
        if merge == Merge::Average {
            return members.average(&[], folder);
        }
        let base = self.plan.base();
        let corpus = |domain| {
            let (_, data) =
                read_data(&base.job, &self.plan.data_of(domain, &base), &self.scratch_config(), Purpose::Training)?;
            Corpus::sample(name_of(domain), &data.training.context("no training data was prepared")?)
        };
        let domains = Domains::Named(self.plan.domains.iter().map(corpus).collect::<Result<_>>()?);
        members.cbtm(&domains, self.plan.cbtm, folder)
    }

    /// The base job, in one process and with no new adapter.
    fn scoring_job(&self) -> Result<Job> {
        let mut job = Job::from_document(&self.plan.base().job.into(), "job")?;
        let of_training = ["num_processes", "fast_moe", "multipack", "acceleration_framework_config_file"];
        of_training.into_iter().for_each(|key| job.unset(key));
        Job::keys().iter().filter(|key| key.group == "LoRA").for_each(|key| job.unset(key.name));
        Ok(job)
    }

    /// For a whole model of the study's own, which is scored as it was saved and not quantized again.
    fn job_of_plain(&self, folder: &Path) -> Result<Job> {
        let mut job = self.scoring_job()?;
        job.model_name_or_path = folder.display().to_string();
        (job.model_revision, job.base_model_name_or_path, job.tokenizer_name_or_path) = Default::default();
        ["bnb_qlora", "auto_gptq", "fused_lora"].into_iter().for_each(|key| job.unset(key));
        Ok(job)
    }

    /// An adapter goes on the weights that it was trained on, wherever they are now.
    fn job_of_run(&self, run: &Run) -> Result<Job> {
        let (mut job, trained) = (self.job_of_plain(&run.model())?, run.settings.job());
        if run.is_adapter() {
            job.base_model_name_or_path = self.base.folder.clone();
            for key in ["bnb_qlora", "auto_gptq"] {
                trained.plugin_key(key).map_or(Ok(()), |value| job.set_plugin_key(key, &value))?;
            }
        }
        Ok(job)
    }

    fn score_run(&self, run: &Run) -> Result<Vec<f64>> {
        ensure!(run.is_finished(), "its training failed");
        self.score_with_card(&self.job_of_run(run)?, &run.model())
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

    /// The same for a model of the study's own in `folder`, whose card then has the results.
    fn score_with_card(&self, job: &Job, folder: &Path) -> Result<Vec<f64>> {
        let losses = self.score(job)?;
        if let Some(mut card) = ModelCard::read(folder) {
            let measure = |(set, &loss): (&ValidationSet, _)| Measurement::new(set.name(), loss);
            let name = folder.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
            card.results(&name, &self.held_out.iter().zip(&losses).map(measure).collect::<Vec<_>>());
            self.trained_on().for_each(|domain| card.paragraph(&not_held_out(domain)));
            card.write(folder)?;
        }
        Ok(losses)
    }
}
