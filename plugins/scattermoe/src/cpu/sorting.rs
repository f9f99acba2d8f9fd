//! Choosing experts, sorting rows by expert, and bringing rows back to their tokens.

use std::ops::Range;

use flashover_backend::host::{self, GRAIN};
use rayon::prelude::*;

use crate::slot::Sizes;

/// One of a token's experts.
#[derive(Debug, Clone, Copy)]
struct Choice {
    expert: usize,
    weight: f32,
    /// `None` if the choice is left out.
    row: Option<usize>,
}

/// Every choice that is computed here is a row. Rows are sorted by expert, and then by token.
pub(super) struct Routing {
    sizes: Sizes,
    renormalize: bool,
    /// `[tokens, top_k]`, each token's best first.
    choices: Vec<Choice>,
    /// Each expert's rows.
    pub(super) spans: Vec<Range<usize>>,
    pub(super) row_tokens: Vec<usize>,
    pub(super) row_weights: Vec<f32>,
}

impl Routing {
    pub(super) fn new(sizes: Sizes, logits: &[f32], renormalize: bool, admitted: Option<&[i32]>) -> Self {
        let held = |index: usize, expert| admitted.map_or(Some(expert), |admitted| admitted[index].try_into().ok());
        let (mut choices, mut counts) = (Vec::with_capacity(sizes.choices()), vec![0; sizes.experts]);
        let mut ranked: Vec<usize> = (0..sizes.scored).collect();
        for logits in logits.chunks(sizes.scored) {
            // The two zeros tie, and a NaN of either sign ranks first, so that it reaches the loss.
            let rank = |expert: usize| if logits[expert].is_nan() { f32::NAN.abs() } else { logits[expert] + 0.0 };
            let better = |&a: &usize, &b: &usize| rank(b).total_cmp(&rank(a)).then(a.cmp(&b));
            ranked.select_nth_unstable_by(sizes.top_k - 1, better);
            ranked[..sizes.top_k].sort_unstable_by(better);
            let (chosen, largest) = (&ranked[..sizes.top_k], logits[ranked[0]]);
            let share = |&expert: &usize| host::exp(logits[expert] - largest);
            let sum: f32 = if renormalize { chosen } else { &ranked }.iter().map(share).sum();
            for expert in chosen {
                let row = held(choices.len(), *expert).map(|held| {
                    counts[held] += 1;
                    counts[held] - 1
                });
                choices.push(Choice { expert: *expert, weight: share(expert) / sum, row });
            }
        }

        let next_span = |end: &mut usize, &count: &usize| Some(std::mem::replace(end, *end + count)..*end);
        let spans: Vec<_> = counts.iter().scan(0, next_span).collect();
        let (mut row_tokens, mut row_weights) = (vec![0; sizes.rows], vec![0.0; sizes.rows]);
        for (index, choice) in choices.iter_mut().enumerate() {
            let Some((row, held)) = choice.row.as_mut().zip(held(index, choice.expert)) else { continue };
            *row += spans[held].start;
            (row_tokens[*row], row_weights[*row]) = (index / sizes.top_k, choice.weight);
        }
        Self { sizes, renormalize, choices, spans, row_tokens, row_weights }
    }

    /// Adds up each token's `rows` (`[rows, hidden]`) into `sums` (`[tokens, hidden]`).
    pub(super) fn sum_rows(&self, rows: &[f32], sums: &mut [f32]) {
        let Sizes { hidden: width, top_k, .. } = self.sizes;
        let tokens = sums.par_chunks_mut(width).zip(self.choices.par_chunks(top_k));
        tokens.with_min_len(GRAIN.div_ceil(width * top_k)).for_each(|(sum, choices)| {
            sum.fill(0.0);
            for row in choices.iter().filter_map(|choice| choice.row) {
                sum.iter_mut().zip(&rows[row * width..]).for_each(|(sum, term)| *sum += term);
            }
        });
    }

    /// With `p` the softmax that gave the weights `w` (over the chosen experts alone if renormalized), a logit's
    /// gradient is `-p * sum(w dw)`, plus `w dw` if its expert was chosen.
    pub(super) fn logit_gradients(&self, logits: &[f32], row_weight_gradients: &[f32], gradients: &mut [f32]) {
        let weight_gradient = |choice: &Choice| choice.row.map_or(0.0, |row| row_weight_gradients[row]);
        let tokens = gradients.chunks_mut(self.sizes.scored).zip(logits.chunks(self.sizes.scored));
        for ((gradients, logits), choices) in tokens.zip(self.choices.chunks(self.sizes.top_k)) {
            let mean: f32 = choices.iter().map(|choice| choice.weight * weight_gradient(choice)).sum();
            // The first choice has the largest logit, and its weight is one over the softmax's denominator.
            let (largest, scale) = (logits[choices[0].expert], -mean * choices[0].weight);
            for (gradient, logit) in gradients.iter_mut().zip(logits) {
                *gradient = if self.renormalize { 0.0 } else { scale * host::exp(logit - largest) };
            }
            for choice in choices {
                gradients[choice.expert] = choice.weight * (weight_gradient(choice) - mean);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn route(logits: &[f32], experts: usize, top_k: usize) -> Routing {
        let tokens = logits.len() / experts;
        let sizes = Sizes { tokens, experts, scored: experts, rows: tokens * top_k, top_k, hidden: 1, intermediate: 1 };
        Routing::new(sizes, &logits[..sizes.tokens * experts], true, None)
    }

    fn chosen(logits: &[f32], top_k: usize) -> Vec<usize> {
        route(logits, logits.len(), top_k).choices.iter().map(|choice| choice.expert).collect()
    }

    #[test]
    fn logits_are_compared_in_float32_and_ties_go_to_the_lower_index() {
        assert_eq!(chosen(&[1.000, 1.002], 1), [1]);
        assert_eq!(chosen(&[0.5, 2.0, 0.5, 0.5], 3), [1, 0, 2]);
        assert_eq!(chosen(&[-0.0, 0.0], 1), [0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_logits_give_each_token_its_rows_once_and_in_order(
            logits in prop::collection::vec(prop::num::f32::ANY, 0..200),
            (experts, top_k) in (1usize..9).prop_flat_map(|experts| (Just(experts), 1..=experts)),
        ) {
            let routing = route(&logits, experts, top_k);
            prop_assert!(routing.spans.iter().cloned().flatten().eq(0..logits.len() / experts * top_k));
            for span in &routing.spans {
                prop_assert!(routing.row_tokens[span.clone()].is_sorted_by(|a, b| a < b));
            }
            for (index, choice) in routing.choices.iter().enumerate() {
                prop_assert!(routing.spans[choice.expert].contains(&choice.row.unwrap()));
                prop_assert_eq!(routing.row_tokens[choice.row.unwrap()], index / top_k);
            }
        }
    }
}
