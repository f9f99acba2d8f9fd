//! Regroups a step's sequences into flat batches of a token budget.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use flashover_data::{Batch, BatchLimits, Batching, Example, MicroBatch, Sequence};

/// Lays sequences end to end, with no padding, in few and evenly filled batches.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FlattenedBatching;

impl Batching for FlattenedBatching {
    fn batches(&self, micro_batches: &[MicroBatch], limits: BatchLimits) -> Vec<Batch> {
        if limits.keep_micro_batches {
            let flatten = |examples: &MicroBatch| Batch::flattened(examples.iter().flat_map(Example::sequences));
            return micro_batches.iter().map(flatten).collect();
        }
        let sequences = micro_batches.iter().flatten().flat_map(Example::sequences);
        let sequences: Vec<Sequence> = sequences.filter(|sequence| !sequence.ids.is_empty()).collect();
        let lengths: Vec<usize> = sequences.iter().map(|sequence| sequence.ids.len()).collect();
        let flatten = |piece: Piece| Batch::flattened(piece.into_iter().map(|index| sequences[index]));
        divide(&lengths, limits.token_budget).into_iter().map(flatten).collect()
    }
}

/// Indices into a list of lengths.
type Piece = Vec<usize>;

/// Tight packing decides how many pieces there are. They are filled evenly unless that would break the budget.
fn divide(lengths: &[usize], budget: usize) -> Vec<Piece> {
    let (oversized, mut longest_first): (Piece, Piece) = (0..lengths.len()).partition(|&index| lengths[index] > budget);
    longest_first.sort_by_key(|&index| Reverse(lengths[index]));
    let tight = pack_tightly(&longest_first, lengths, budget);
    let even = spread_evenly(&longest_first, lengths, tight.len());
    let fits = |piece: &Piece| piece.iter().map(|&index| lengths[index]).sum::<usize>() <= budget;
    let mut pieces = if even.iter().all(fits) { even } else { tight };
    pieces.extend(oversized.into_iter().map(|index| vec![index]));
    pieces.iter_mut().for_each(|piece| piece.sort_unstable());
    pieces.sort_unstable();
    pieces
}

/// Puts each in the fullest piece that has room for it.
fn pack_tightly(order: &[usize], lengths: &[usize], budget: usize) -> Vec<Piece> {
    let (mut pieces, mut by_room) = (Vec::<Piece>::new(), BTreeSet::new());
    for &index in order {
        let (room, piece) = by_room.range((lengths[index], 0)..).next().copied().unwrap_or((budget, pieces.len()));
        if !by_room.remove(&(room, piece)) {
            pieces.push(Piece::new());
        }
        pieces[piece].push(index);
        by_room.insert((room - lengths[index], piece));
    }
    pieces
}

/// Puts each in the emptiest of `count` pieces.
pub(crate) fn spread_evenly(order: &[usize], lengths: &[usize], count: usize) -> Vec<Piece> {
    let mut pieces = vec![Piece::new(); count];
    let mut by_tokens: BinaryHeap<_> = (0..count).map(|piece| Reverse((0, piece))).collect();
    for &index in order {
        let mut emptiest = by_tokens.peek_mut().expect("a sequence has a piece");
        let Reverse((tokens, piece)) = &mut *emptiest;
        *tokens += lengths[index];
        pieces[*piece].push(index);
    }
    pieces
}

#[cfg(test)]
mod tests {
    use flashover_data::PaddedBatching;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Every token has an id of its own, and every sequence but its first token is a target.
    fn step(lengths: &[Vec<usize>]) -> Vec<MicroBatch> {
        let mut ids = 1u32..;
        let mut example = |&length: &usize| {
            let ids: Vec<u32> = ids.by_ref().take(length).collect();
            Example::new(ids.clone(), ids.into_iter().map(|id| id as i32).collect())
        };
        lengths.iter().map(|lengths| lengths.iter().map(&mut example).collect()).collect()
    }

    fn sizes(lengths: &[Vec<usize>], budget: usize) -> Vec<usize> {
        let batches = FlattenedBatching.batches(&step(lengths), BatchLimits::new(budget, false));
        batches.iter().map(|batch| batch.ids.len()).collect()
    }

    /// Each target, after all the tokens that it may attend to.
    fn predictions(batches: &[Batch]) -> Vec<Vec<u32>> {
        let mut all = Vec::new();
        for batch in batches {
            for (&row, &target) in batch.target_rows.iter().zip(&batch.target_ids) {
                let start = batch.bounds[batch.bounds.partition_point(|&bound| bound <= row) - 1];
                all.push([&batch.ids[start..=row], &[target]].concat());
            }
        }
        all.sort();
        all
    }

    #[test]
    fn small_micro_batches_merge_and_a_large_one_splits_evenly() {
        assert_eq!(sizes(&vec![vec![10; 8]; 16], 2000), [1280]);
        assert_eq!(sizes(&[vec![10; 128]], 1200), [640, 640]);
        assert!(sizes(&[], 10).is_empty());
    }

    #[test]
    fn fewer_batches_matter_more_than_even_filling() {
        assert_eq!(sizes(&[vec![3, 3, 2, 2, 2]], 6), [6, 6]);
    }

    #[test]
    fn a_sequence_past_the_budget_goes_alone() {
        assert_eq!(sizes(&[vec![2, 50, 3]], 8), [5, 50]);
    }

    #[test]
    fn a_packed_row_may_be_taken_apart() {
        let row = Example::packed(step(&[vec![4, 4]]).remove(0));
        let batches = FlattenedBatching.batches(&[vec![row]], BatchLimits::new(5, false));
        assert_eq!(batches.iter().map(|batch| &batch.ids[..]).collect::<Vec<_>>(), [[1, 2, 3, 4], [5, 6, 7, 8]]);
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn regrouping_keeps_every_prediction_within_the_budget(
            lengths in vec(vec(0usize..40, 0..7), 0..7),
            budget in 0usize..150,
        ) {
            let (step, limits) = (step(&lengths), BatchLimits::new(budget, false));
            let batches = FlattenedBatching.batches(&step, limits);
            prop_assert_eq!(predictions(&batches), predictions(&PaddedBatching.batches(&step, limits)));
            let tokens: usize = batches.iter().map(|batch| batch.ids.len()).sum();
            prop_assert_eq!(tokens, lengths.iter().flatten().sum::<usize>());
            for batch in &batches {
                prop_assert!(!batch.ids.is_empty() && (batch.ids.len() <= budget || batch.bounds.len() == 2));
            }
        }

        #[test]
        fn with_room_to_spare_batches_are_the_fewest_and_differ_by_one_sequence_at_most(
            lengths in vec(1usize..=20, 60..200),
            count in 1usize..6,
        ) {
            let total: usize = lengths.iter().sum();
            let budget = total.div_ceil(count) + 20;
            let sizes = sizes(&[lengths], budget);
            prop_assert!(sizes.len() <= count);
            if sizes.len() == count {
                prop_assert!(sizes.iter().max().unwrap() - sizes.iter().min().unwrap() <= 20);
            }
        }

        #[test]
        fn kept_micro_batches_lose_only_their_padding(lengths in vec(vec(1usize..40, 1..7), 0..7)) {
            let step = step(&lengths);
            let batches = FlattenedBatching.batches(&step, BatchLimits::new(1, true));
            let expected = step.iter().map(|examples| examples.iter().flat_map(Example::ids).copied().collect());
            let ids: Vec<Vec<u32>> = batches.into_iter().map(|batch| batch.ids).collect();
            prop_assert_eq!(ids, expected.collect::<Vec<Vec<u32>>>());
        }
    }
}
