//! One expert's loss on each single target.

use anyhow::Result;
use flashover_core::Job;
use flashover_data::Example;
use flashover_model::{Batch, Model};
use flashover_trainer::{Rank, Session};

/// `job` with another model.
pub(super) fn session_of(job: &Job, model: &str) -> Result<Session> {
    let mut job = job.clone();
    (job.model_name_or_path, job.model_revision) = (model.to_owned(), None);
    Session::open(&job, &Rank::alone(&job, 1)?)
}

pub(super) struct Scorer {
    model: Model,
    token_budget: usize,
}

impl Scorer {
    pub(super) fn load(job: &Job, model: &str) -> Result<Self> {
        let session = session_of(job, model)?;
        Ok(Self { token_budget: session.evaluation_budget()?, model: session.load_frozen()? })
    }

    /// Calls `visit` with each example's tag and the losses of its targets, in order.
    pub(super) fn for_each<T>(
        &self,
        examples: impl Iterator<Item = Result<(T, Example)>>,
        mut visit: impl FnMut(T, &[f32]),
    ) -> Result<()> {
        let (mut waiting, mut tokens) = (Vec::new(), 0);
        for tagged in examples {
            let (tag, example) = tagged?;
            if tokens + example.token_count() > self.token_budget {
                self.run(std::mem::take(&mut waiting), &mut visit)?;
                tokens = 0;
            }
            tokens += example.token_count();
            waiting.push((tag, example));
        }
        self.run(waiting, &mut visit)
    }

    fn run<T>(&self, examples: Vec<(T, Example)>, visit: &mut impl FnMut(T, &[f32])) -> Result<()> {
        if examples.is_empty() {
            return Ok(());
        }
        let flashover_data::Batch { ids, bounds, padding, target_rows, target_ids, .. } =
            &flashover_data::Batch::flattened(examples.iter().flat_map(|(_, example)| example.sequences()));
        let batch = Batch { ids, bounds, padding, target_rows, target_ids };
        let losses = self.model.evaluate(&batch)?.losses.to_vec::<f32>()?;
        let mut rest = &losses[..];
        for (tag, example) in examples {
            visit(tag, rest.split_off(..example.target_count()).expect("there is a loss for each target"));
        }
        Ok(())
    }
}
