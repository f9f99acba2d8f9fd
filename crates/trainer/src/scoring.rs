//! The parts of a session that merges, ensembles and studies are built from.

use std::path::Path;

use anyhow::{Context, Result};
use flashover_data::{Example, Grading, PreparedData, Purpose, StepSize, TrainingData, ValidationSet};
use flashover_files::refuse;

use crate::cadence::total_steps;
use crate::evaluation::score;
use crate::export::{Export, OutputFolder};
use crate::folder::is_same;
use crate::loss::Loss;
use crate::{Evaluation, Report, Session};

impl Session {
    /// The job's data.
    pub fn data(&mut self, purpose: Purpose) -> Result<PreparedData> {
        self.read_data(&self.framework.data_settings(), purpose)
    }

    /// Every example that training takes from `data`, as often and in the order that it does.
    pub fn examples_trained_on(&self, data: &TrainingData) -> Result<impl Iterator<Item = Result<Example>> + use<>> {
        let setup = self.setup();
        let micro_batches = setup.job.gradient_accumulation_steps * setup.data_ranks();
        let size = StepSize::new(setup.job.per_device_train_batch_size, micro_batches);
        let steps = data.steps(size, setup.sampling.clone(), 0).take(total_steps(&setup.job, data, size)?);
        Ok(steps.flat_map(|step| match step {
            Ok(step) => step.micro_batches.into_iter().flatten().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }))
    }

    /// The most tokens that an evaluation puts through the model at once. Ask before loading it.
    pub fn evaluation_budget(&self) -> Result<usize> {
        Ok(self.scoring_plan(&[])?.1.size(self.setup(), &[])?.token_budget)
    }

    /// Writes its adapter and base model into `output` as one plain model. The device must be the CPU.
    pub fn merge_adapter(&self, output: &Path) -> Result<()> {
        if self.source.repositories().count() == 1 {
            refuse!("{} has no adapter_config.json, so it is not an adapter", self.setup().job.model_name_or_path);
        }
        if self.source.repositories().any(|repository| is_same(repository.folder(), output)) {
            refuse!("output_dir holds the adapter or its base model, which would be lost; choose another");
        }
        let (target, options) =
            (OutputFolder::take_for_merge(output, self.setup().job.overwrite_output_dir)?, self.frozen_options()?);
        let (checkpoint, export) = (self.source.checkpoint()?, Export::new(self));
        target.replace_model(|folder| {
            checkpoint.save_merged(folder, &self.save_options(), |spec| {
                self.framework.load_parameter(&checkpoint, spec, &options)
            })?;
            export.write_merged_companions(output, folder)
        })
    }

    /// Loads the model and scores `sets`.
    pub fn score(&self, sets: &[ValidationSet]) -> Result<Evaluation> {
        self.score_and_grade(sets, None)?.evaluation.context("there is no data to score")
    }

    /// The same, and the accuracy of its answers to those prompts.
    pub(crate) fn score_and_grade(
        &self,
        sets: &[ValidationSet],
        graded: Option<(Vec<ValidationSet>, Grading)>,
    ) -> Result<Report> {
        let (options, plan) = self.scoring_plan(sets)?;
        let size = plan.size(self.setup(), sets)?;
        let (model, limits) = (&self.load_frozen_by(&options, &plan)?, plan.generation_limits(self.setup()));
        let loss = Loss { setup: self.setup(), model, companions: &self.companions(limits)? };
        let evaluation = if sets.is_empty() { None } else { score(loss, sets, size, || false)? };
        let accuracy = graded.map(|(prompts, grading)| self.accuracy((model, limits), &prompts, grading));
        Ok(Report { evaluation, accuracy: accuracy.transpose()? })
    }
}
