//! Finds the experts that some data is routed to most, for expert-specialized fine-tuning (ESFT; Wang et al., 2024).

use std::cmp::Reverse;

use anyhow::Result;
use flashover_core::Job;
use flashover_data::Purpose;
use flashover_files::{mistake, refuse};
use flashover_model::Config;
use tracing::info;

use crate::Rank;
use crate::feed::{passes, scoring_batches};
use crate::session::Session;

/// Patterns for `trainable_parameters`: in each layer, the fewest experts that together take `share` of the choices
/// of the first `tokens` that the job trains on.
pub fn pick_experts(job: &Job, rank: &Rank, share: f64, tokens: usize) -> Result<Vec<String>> {
    if !(share > 0.0 && share <= 1.0) || tokens == 0 {
        refuse!(
            "--share is {share} and --tokens is {tokens}; the first must be above 0 and at most 1, the second positive"
        );
    }
    let mut session = Session::open(job, rank)?;
    if session.setup().objective.as_ref().is_some_and(|objective| objective.generations().is_some()) {
        refuse!(
            "the rows of {} have no answers to route; pick the experts with a job of supervised tuning",
            job.objective
        );
    }
    let Some(experts) = session.setup().config.experts else {
        refuse!("{} has no experts to pick from", job.model_name_or_path);
    };
    if session.setup().config.adapter.is_some() {
        refuse!("single experts train only in a full fine-tune; remove peft_method, or merge the adapter first");
    }
    let data = session.data(Purpose::Training)?.training.ok_or_else(|| mistake!("the job has no training data"))?;
    let (mut examples, mut read) = (Vec::new(), 0);
    for example in session.examples_trained_on(&data)? {
        let example = example?;
        read += example.ids().len();
        examples.push(Ok(example));
        if read >= tokens {
            break;
        }
    }
    let (setup, world, budget) = (session.setup(), &rank.world, session.evaluation_budget()?);
    let (model, mut loads) = (session.load_frozen()?, vec![0; setup.config.sparse_layer_count() * experts.count]);
    for batches in scoring_batches(examples.into_iter(), setup, world, budget)? {
        for batch in passes(&world.agree(batches)?.0, world)? {
            for counts in world.gather(&model.expert_load(&batch)?.to_vec::<i32>()?)? {
                loads.iter_mut().zip(counts).for_each(|(load, count)| *load += count as u64);
            }
        }
    }
    let sparse = setup.config.blueprint.layers.iter().enumerate().filter(|(_, layer)| layer.is_sparse());
    let mut picked =
        Vec::from_iter(sparse.zip(loads.chunks(experts.count)).map(|((at, _), it)| (at, busiest(it, share))));
    picked.retain(|(layer, _)| job.trainable_layers.as_ref().is_none_or(|layers| layers.contains(*layer)));
    if picked.is_empty() {
        refuse!("none of trainable_layers has experts to pick from");
    }
    let count: usize = picked.iter().map(|(_, experts)| experts.len()).sum();
    info!("{count} of {} experts take {share} of the choices of {read} tokens", picked.len() * experts.count);
    Ok(picked.iter().map(|(layer, experts)| Config::pattern_of_experts(*layer, experts)).collect())
}

/// In the order of their indices.
fn busiest(loads: &[u64], share: f64) -> Vec<usize> {
    let mut experts = Vec::from_iter(0..loads.len());
    experts.sort_by_key(|&expert| Reverse(loads[expert]));
    let (wanted, mut taken) = (share * loads.iter().sum::<u64>() as f64, 0.0);
    experts.retain(|&expert| {
        taken += loads[expert] as f64;
        taken - (loads[expert] as f64) < wanted
    });
    experts.sort_unstable();
    experts
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_fewest_experts_that_reach_the_share_are_picked() {
        let picked = |share| super::busiest(&[10, 50, 0, 30, 10], share);
        assert_eq!([0.01, 0.5, 0.51, 1.0].map(picked), [vec![1], vec![1], vec![1, 3], vec![0, 1, 3, 4]]);
    }
}
