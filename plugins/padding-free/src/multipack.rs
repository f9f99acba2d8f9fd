//! The `multipack` plugin: deals a step's sequences out so that every rank has about as many tokens.

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::{Context, Result};
use flashover_core::{AccelerationPlugin, PluginKey, Registration, Setup, Values, register_plugin};
use flashover_data::{Dealing, Example, MicroBatch, Share};
use serde::Deserialize;

use crate::batching::spread_evenly;
use crate::plugins::PADDING_FREE;

const PATH: &str = "training.dataloader.multipack";
const KEYS: &[PluginKey] = &[PluginKey::new::<Values>(
    "multipack",
    "Tokens balanced across ranks (`training.dataloader.multipack`): any number or `true`, or `false` for off. It needs \
     `padding_free`.",
)
.sets(PATH, |value| {
    Values::in_order(value, [("num_processes", None::<usize>.into())]).context("it takes a number, true or false")
})];

register_plugin!(
    Registration::new::<Multipack>("multipack")
        .described_as("each step's tokens balanced across ranks")
        .all_of(&[PATH, PADDING_FREE])
        .with_keys(KEYS)
);

#[derive(Deserialize)]
struct Multipack {
    /// fms-acceleration counts lengths in this many processes. Here they are known already.
    #[serde(rename = "num_processes")]
    _num_processes: Option<usize>,
}

impl AccelerationPlugin for Multipack {
    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.dealing = Arc::new(BalancedDealing);
        Ok(())
    }
}

/// Gives each example, longest first, to the rank with the fewest tokens. A step keeps its examples, so the result of
/// training is the same.
struct BalancedDealing;

impl Dealing for BalancedDealing {
    fn deal(&self, micro_batches: Vec<MicroBatch>, ranks: usize, keep_micro_batches: bool) -> Vec<Share> {
        let mut units: Vec<MicroBatch> = match keep_micro_batches {
            true => micro_batches,
            false => micro_batches.into_iter().flatten().map(|example| vec![example]).collect(),
        };
        let lengths: Vec<usize> = units.iter().map(|unit| unit.iter().map(Example::token_count).sum()).collect();
        let mut longest_first: Vec<usize> = (0..units.len()).collect();
        longest_first.sort_by_key(|&index| Reverse(lengths[index]));
        let share = |piece: Vec<usize>| piece.into_iter().map(|index| std::mem::take(&mut units[index])).collect();
        spread_evenly(&longest_first, &lengths, ranks).into_iter().map(share).collect()
    }
}

#[cfg(test)]
mod tests {
    use flashover_data::RoundRobinDealing;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// An example's first id is its number.
    fn micro_batches(lengths: &[usize], size: usize) -> Vec<MicroBatch> {
        let example = |(number, &length): (u32, &usize)| Example::new(vec![number; length], vec![1; length]);
        (0..).zip(lengths).map(example).collect::<Vec<_>>().chunks(size).map(<[_]>::to_vec).collect()
    }

    fn loads(shares: &[Share]) -> Vec<usize> {
        shares.iter().map(|share| share.iter().flatten().map(Example::token_count).sum()).collect()
    }

    #[test]
    fn tokens_are_spread_more_evenly_than_by_micro_batches() {
        let step = micro_batches(&[90, 80, 10, 20, 70, 30, 40, 60], 2);
        assert_eq!(loads(&RoundRobinDealing.deal(step.clone(), 2, false)), [270, 130]);
        assert_eq!(loads(&BalancedDealing.deal(step, 2, false)), [200, 200]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_example_is_dropped_or_repeated(lengths in vec(1..99usize, 1..40), size in 1..5usize, ranks in 1..9usize, keep: bool) {
            let step = micro_batches(&lengths, size);
            let shares = BalancedDealing.deal(step.clone(), ranks, keep);
            let mut numbers: Vec<_> = shares.iter().flatten().flatten().map(|example| example.ids()[0] as usize).collect();
            numbers.sort_unstable();
            prop_assert_eq!(numbers, Vec::from_iter(0..lengths.len()));
            let (loads, longest) = (loads(&shares), lengths.iter().max().unwrap());
            prop_assert!(keep || loads.iter().max().unwrap() - loads.iter().min().unwrap() <= *longest);
            prop_assert!(!keep || shares.iter().flatten().all(|micro_batch| step.contains(micro_batch)));
        }
    }
}
