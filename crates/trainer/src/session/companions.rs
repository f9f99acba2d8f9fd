//! What an objective needs beside the model: a teacher, and a way to write answers.

use anyhow::{Context, Result};
use flashover_core::{Distillation, Job, Objective};
use flashover_files::refuse;
use flashover_model::GenerationLimits;

use super::Session;
use crate::Rank;
use crate::loss::Companions;
use crate::memory::{Habits, ScoringPlan};
use crate::rollout::Writer;

impl Session {
    /// Opens the objective's teacher, if it has one, and keeps room for it. All ranks call it.
    pub(super) fn open_teacher(&mut self, rank: &Rank) -> Result<()> {
        let setup = self.setup();
        let Some(Objective::Distillation(distillation)) = setup.objective.as_deref() else { return Ok(()) };
        let teacher = Self::open(&self.job_of_teacher(distillation)?, rank).context("the teacher")?;
        self.check_teacher(&teacher, &distillation.teacher)?;
        let scratch = distillation.divergence.scratch_bytes(setup.config.vocabulary, Habits::of(setup).ample_tokens);
        self.framework
            .set_teacher_bytes(ScoringPlan::beside_another(teacher.setup(), &teacher.frozen_options()?)? + scratch);
        self.teacher = Some(Box::new(teacher));
        Ok(())
    }

    /// The teacher runs as it was saved, where the student does.
    fn job_of_teacher(&self, distillation: &Distillation) -> Result<Job> {
        let (own, mut job) = (&self.setup().job, Job::default());
        (job.model_name_or_path, job.model_revision) =
            (distillation.teacher.clone(), distillation.teacher_revision.clone());
        (job.cache_dir, job.disable_tqdm, job.dry_run) = (own.cache_dir.clone(), own.disable_tqdm, own.dry_run);
        (job.device, job.memory_limit_gib, job.acceleration) = (own.device, own.memory_limit_gib, own.acceleration);
        (job.zero_stage, job.max_seq_length, job.token_budget) = (own.zero_stage, own.max_seq_length, own.token_budget);
        if self.setup().context_size > 1 {
            job.set_plugin_key("context_parallel_size", &self.setup().context_size.into())?;
        }
        Ok(job)
    }

    fn check_teacher(&self, teacher: &Self, name: &str) -> Result<()> {
        let tokenizers = self.tokenizer.as_ref().zip(teacher.tokenizer.as_ref());
        let [own, theirs] = [self, teacher].map(|session| session.setup().config.vocabulary);
        let remedy = "distillation needs a teacher with the same vocabulary";
        if let Some(id) = tokenizers.and_then(|(own, theirs)| own.first_conflict(theirs)) {
            refuse!("the id {id} is another token in the teacher {name} than in the model; {remedy}");
        } else if theirs < own {
            refuse!("the teacher {name} predicts {theirs} tokens, and the model {own}; {remedy}");
        } else if teacher.setup().device != self.setup().device {
            refuse!(
                "of the model and the teacher {name}, only one computes in float32; choose a teacher of the model's family"
            );
        }
        Ok(())
    }

    /// All but the reference. It loads any teacher.
    pub(crate) fn companions(&self, limits: GenerationLimits) -> Result<Companions> {
        let load = |teacher: &Self| {
            let weights = self.world.agree(teacher.source.checkpoint()).context("the teacher")?;
            teacher.load(&weights, &teacher.frozen_options()?, Default::default())
        };
        let writer = |_| {
            let mut options = self.setup().rollout_options()?;
            (options.stop_ids, options.limits) = (self.stop_ids()?, limits);
            anyhow::Ok(Writer { tokenizer: self.tokenizer()?.clone(), options })
        };
        Ok(Companions {
            reference: None,
            teacher: self.teacher.as_deref().map(load).transpose()?,
            writer: self.setup().objective.as_ref().and_then(|it| it.generations()).map(writer).transpose()?,
        })
    }
}
