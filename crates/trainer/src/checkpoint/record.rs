//! What all of a run's checkpoints say of it.

use flashover_data::TemplateDate;
use flashover_distributed::Sharding;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Identity;
use crate::stages::Stage;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunRecord {
    pub(crate) flashover_commit: String,
    /// When it first started, which is also the date that its templates see.
    pub(crate) started: TemplateDate,
    #[serde(default)]
    pub(crate) lineage: Lineage,
    pub(crate) token_budget: usize,
    /// In one step, on all ranks together.
    pub(crate) micro_batches: usize,
    /// A run without one had the simplest that its job allows.
    #[serde(default)]
    pub(crate) layout: Option<RecordedLayout>,
    pub(crate) identity: Identity,
    #[serde(default)]
    pub(crate) stages: Vec<Stage>,
    pub(crate) plugins: Value,
    /// The job that last continued it.
    pub(crate) job: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecordedLayout {
    ranks: usize,
    zero_stage: u8,
    ep_degree: usize,
}

impl From<Sharding> for RecordedLayout {
    fn from(sharding: Sharding) -> Self {
        Self { ranks: sharding.ranks(), zero_stage: sharding.zero_stage(), ep_degree: sharding.ep_degree() }
    }
}

/// Which run this is. Starting afresh begins another, and so does resuming from a checkpoint that the job names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Lineage {
    pub(crate) id: String,
    /// The runs that it branched from, each with the last step that it took over.
    ancestors: Vec<(String, usize)>,
}

impl Lineage {
    pub(crate) fn new(id: String) -> Self {
        Self { id, ancestors: Vec::new() }
    }

    /// That of the run `id`, which goes its own way after `step`.
    pub(crate) fn branch(&self, step: usize, id: String) -> Self {
        Self { id, ancestors: self.ancestors.iter().cloned().chain([(self.id.clone(), step)]).collect() }
    }

    /// Whether this run, by its step `reached`, has been through `step` of the run `id`.
    pub(crate) fn has_passed(&self, reached: usize, id: &str, step: usize) -> bool {
        step <= reached && (self.id == id || self.ancestors.iter().any(|(other, last)| other == id && step <= *last))
    }
}
