//! Finds the tokens that pretraining never saw. Their rows stayed at zero, or all received the same updates, and so no
//! change to the layers can make the model tell one of them from the others.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use rayon::prelude::*;

use super::Checkpoint;
use crate::spec::ParameterSpec;

/// A row is untrained if it is this close to zero or to another row, as a share of the rows' usual distance from their
/// mean. In SmolLM2 135M, the unused chat tokens are within 0.03 of another, and two trained ones of one kind 0.35 apart.
const NEARNESS: f32 = 0.15;
/// How many rows give that usual distance.
const SAMPLED_ROWS: usize = 1024;
/// How many are read at a time.
const BLOCK_ROWS: usize = 4096;

impl Checkpoint {
    /// Those of `candidates` that are untrained in the embedding or in the head. A matrix that the adapter trains does
    /// not count.
    pub fn untrained_tokens(&self, candidates: &BTreeSet<u32>) -> Result<BTreeSet<u32>> {
        let ids = candidates.iter().map(|&id| id as usize).filter(|&id| id < self.config().vocabulary);
        let mut untrained = BTreeSet::new();
        for spec in self.config().fixed_token_matrices() {
            untrained.extend(self.untrained_in(&spec, ids.clone())?.into_iter().map(|id| id as u32));
        }
        Ok(untrained)
    }

    fn untrained_in(&self, spec: &ParameterSpec, ids: impl Iterator<Item = usize>) -> Result<BTreeSet<usize>> {
        let (vocabulary, width) = (self.config().vocabulary, self.config().hidden);
        let read = |rows: Range<usize>| {
            let values = Tensor::empty(Device::Cpu, &[rows.len(), width], DType::F32)?;
            self.read_values(spec, rows.start * width, &values)?;
            values.to_vec::<f32>()
        };
        let sample = (0..vocabulary).step_by(vocabulary.div_ceil(SAMPLED_ROWS)).map(|id| read(id..id + 1));
        let limit = NEARNESS.powi(2) * usual_squared_distance(&sample.collect::<Result<Vec<_>>>()?);
        let rows = ids.map(|id| Ok((id, read(id..id + 1)?))).collect::<Result<Vec<_>>>()?;

        let zeros = vec![0.0; width];
        let mut untrained: BTreeSet<_> =
            rows.iter().filter(|(_, row)| is_within(limit, row, &zeros)).map(|(id, _)| *id).collect();
        for first in (0..vocabulary).step_by(BLOCK_ROWS) {
            let block = read(first..vocabulary.min(first + BLOCK_ROWS))?;
            let has_twin = |(id, row): &&(usize, Vec<f32>)| {
                let mut others = (first..).zip(block.chunks(width));
                !untrained.contains(id) && others.any(|(other, values)| other != *id && is_within(limit, row, values))
            };
            let twins: Vec<_> = rows.par_iter().filter(has_twin).map(|(id, _)| *id).collect();
            untrained.extend(twins);
        }
        Ok(untrained)
    }
}

/// The median, so that a few huge rows do not make all others look alike.
fn usual_squared_distance(rows: &[Vec<f32>]) -> f32 {
    let mean_of = |column: usize| rows.iter().map(|row| row[column]).sum::<f32>() / rows.len() as f32;
    let mean: Vec<_> = (0..rows[0].len()).map(mean_of).collect();
    let mut distances: Vec<f32> =
        rows.iter().map(|row| row.iter().zip(&mean).map(|(value, mean)| (value - mean).powi(2)).sum()).collect();
    *distances.select_nth_unstable_by(rows.len() / 2, f32::total_cmp).1
}

/// Most pairs are told apart by their first few values.
fn is_within(squared_limit: f32, one: &[f32], other: &[f32]) -> bool {
    let add =
        |sum: f32, (one, other): (&f32, &f32)| Some(sum + (one - other).powi(2)).filter(|&it| it <= squared_limit);
    one.iter().zip(other).try_fold(0.0, add).is_some()
}
