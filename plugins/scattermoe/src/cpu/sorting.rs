//! Sorting rows by expert, and bringing rows back to their tokens.

use std::ops::Range;

use flashover_backend::host::GRAIN;
use rayon::prelude::*;

use crate::slot::Sizes;

/// Every choice that is computed here is a row. Rows are sorted by expert, and then by token.
pub(super) struct Sorting {
    sizes: Sizes,
    /// `[tokens, top_k]`: each choice's row, unless it is left out.
    rows: Vec<Option<usize>>,
    /// Each expert's rows.
    pub(super) spans: Vec<Range<usize>>,
    pub(super) row_tokens: Vec<usize>,
    pub(super) row_weights: Vec<f32>,
}

impl Sorting {
    /// `experts` and `shares` are `[tokens, top_k]`: each choice's expert among those at hand, or -1, and its share.
    pub(super) fn new(sizes: Sizes, experts: &[i32], shares: &[f32]) -> Self {
        let (held, mut counts) = (|| experts.iter().map(|&it| usize::try_from(it).ok()), vec![0; sizes.experts]);
        held().flatten().for_each(|expert| counts[expert] += 1);
        let next_span = |end: &mut usize, &count: &usize| Some(std::mem::replace(end, *end + count)..*end);
        let spans: Vec<_> = counts.iter().scan(0, next_span).collect();
        let mut free = spans.clone();
        let rows: Vec<_> = held().map(|expert| free[expert?].next()).collect();
        let (mut row_tokens, mut row_weights) = (vec![0; sizes.rows], vec![0.0; sizes.rows]);
        for (choice, row) in rows.iter().enumerate().filter_map(|(choice, row)| Some((choice, (*row)?))) {
            (row_tokens[row], row_weights[row]) = (choice / sizes.top_k, shares[choice]);
        }
        Self { sizes, rows, spans, row_tokens, row_weights }
    }

    /// Adds up each token's `rows` (`[rows, hidden]`) into `sums` (`[tokens, hidden]`).
    pub(super) fn sum_rows(&self, rows: &[f32], sums: &mut [f32]) {
        let Sizes { hidden: width, top_k, .. } = self.sizes;
        let tokens = sums.par_chunks_mut(width).zip(self.rows.par_chunks(top_k));
        tokens.with_min_len(GRAIN.div_ceil(width * top_k)).for_each(|(sum, own)| {
            sum.fill(0.0);
            for row in own.iter().flatten() {
                sum.iter_mut().zip(&rows[row * width..]).for_each(|(sum, term)| *sum += term);
            }
        });
    }

    /// From a value for each row to one for each choice, which is zero if that is left out.
    pub(super) fn by_choice(&self, values: &[f32]) -> Vec<f32> {
        self.rows.iter().map(|row| row.map_or(0.0, |row| values[row])).collect()
    }
}

#[cfg(test)]
mod tests {
    use flashover_slots::RoutingRule;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_logits_give_each_token_its_rows_once_and_in_order(
            logits in prop::collection::vec(prop::num::f32::ANY, 0..200),
            (experts, top_k) in (1usize..9).prop_flat_map(|experts| (Just(experts), 1..=experts)),
        ) {
            let tokens = logits.len() / experts;
            let chosen = RoutingRule::new(top_k, true).choose(&logits[..tokens * experts], None, experts);
            let sizes = Sizes { tokens, experts, scored: experts, rows: tokens * top_k, top_k, hidden: 1, intermediate: 1, activation: flashover_slots::ExpertActivation::SwiGlu };
            let sorting = Sorting::new(sizes, &chosen, &vec![1.0; chosen.len()]);
            prop_assert!(sorting.spans.iter().cloned().flatten().eq(0..tokens * top_k));
            for span in &sorting.spans {
                prop_assert!(sorting.row_tokens[span.clone()].is_sorted_by(|a, b| a < b));
            }
            for (choice, row) in sorting.rows.iter().enumerate() {
                prop_assert!(sorting.spans[chosen[choice] as usize].contains(&row.unwrap()));
                prop_assert_eq!(sorting.row_tokens[row.unwrap()], choice / top_k);
            }
        }
    }
}
