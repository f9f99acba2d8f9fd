//! Tokenized documents, from which domains are found or described.

use std::sync::Arc;

use anyhow::{Context, Result};
use flashover_clusters::MOST_FITTED_DOCUMENTS;
use flashover_core::{DeviceChoice, Job};
use flashover_data::{Example, Purpose, RandomSampling, StepSize, TrainingData};
use flashover_files::refuse;
use flashover_trainer::{Rank, Session};

/// A seeded sample of a job's training data.
pub struct Corpus {
    pub(crate) name: String,
    pub(crate) documents: Vec<Vec<u32>>,
}

impl Corpus {
    /// Reads the training data of `job`, with its model's tokenizer.
    pub fn read(name: &str, job: &Job) -> Result<Self> {
        let data = data_session(job)?.data(Purpose::Training)?.training.context("no training data was prepared")?;
        Self::sample(name, &data)
    }

    pub(crate) fn sample(name: &str, data: &TrainingData) -> Result<Self> {
        let mut documents = Vec::new();
        for example in shuffled(data) {
            documents.extend(example?.sequences().map(|sequence| sequence.ids.to_vec()));
            if documents.len() >= MOST_FITTED_DOCUMENTS {
                break;
            }
        }
        Ok(Self { name: name.to_owned(), documents })
    }
}

/// Each example once.
pub(crate) fn shuffled(data: &TrainingData) -> impl Iterator<Item = Result<Example>> + use<> {
    let steps = data.steps(StepSize::new(1, 1), Arc::new(RandomSampling { seed: 0 }), 0);
    let count = data.counts().map_or(MOST_FITTED_DOCUMENTS, |counts| counts.examples);
    steps.take(count).map(|step| Ok(step?.micro_batches.remove(0).remove(0)))
}

/// For reading a job's data. It leaves the GPU to the processes that train.
pub(crate) fn data_session(job: &Job) -> Result<Session> {
    let mut job = job.clone();
    job.device = DeviceChoice::Cpu;
    require_supervised(&job)?;
    Session::open(&job, &Rank::alone(&job, job.num_processes.unwrap_or(1))?)
}

/// Domains are told apart, and experts compared, by their cross-entropy.
pub(crate) fn require_supervised(job: &Job) -> Result<()> {
    if !job.has_objective(Job::SUPERVISED) {
        refuse!("studies and c-BTM are for supervised tuning, and the job's objective is {}", job.objective);
    }
    Ok(())
}
