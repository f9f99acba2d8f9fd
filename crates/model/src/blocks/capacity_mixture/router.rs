//! Capacities and the router's two losses. Only every few layers have a router, so all of it runs on the host.

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::Admitted;

use crate::ops::softmax;

/// One layer's routing of one batch. Padding has no choices, and counts for nothing.
pub(super) struct Router {
    pub(super) experts: usize,
    pub(super) top_k: usize,
    pub(super) least_capacity: usize,
}

impl Router {
    /// Drops the choices that find their expert full. All first choices go before any second one, each in the order of
    /// the tokens.
    pub(super) fn apply_capacity(&self, chosen: &mut [i32], factor: f64) {
        let tokens = self.real_tokens(chosen).count();
        let capacity = (self.top_k as f64 * factor * tokens as f64 / self.experts as f64) as usize;
        let capacity = capacity.saturating_add(capacity % 2).max(self.least_capacity);
        let mut asked = vec![0; self.experts];
        for slot in 0..self.top_k {
            for choice in chosen.iter_mut().skip(slot).step_by(self.top_k).filter(|choice| **choice != Admitted::NONE) {
                asked[*choice as usize] += 1;
                if asked[*choice as usize] > capacity {
                    *choice = Admitted::NONE;
                }
            }
        }
    }

    /// The balance loss and the z-loss with their factors, before any choice is dropped; and the gradient of `weight`
    /// times that for the float32 `logits`, `[T, E]`.
    pub(super) fn losses(
        &self,
        logits: &Tensor,
        chosen: &[i32],
        factors: [f64; 2],
        weight: f64,
    ) -> Result<(f64, Tensor)> {
        let [balance_factor, router_z_factor] = factors;
        let tokens = self.real_tokens(chosen).count().max(1) as f64;
        // What a unit of one token's probability for each expert adds to the balance loss.
        let mut costs = vec![0.0; self.experts];
        for &expert in chosen.iter().filter(|&&expert| expert != Admitted::NONE) {
            costs[expert as usize] += balance_factor * self.experts as f64 / (tokens * tokens);
        }
        let (mut shares, mut gradient, mut loss) = (logits.to_vec::<f32>()?, vec![0f32; logits.len()], 0.0);
        for token in self.real_tokens(chosen) {
            let row = token * self.experts..(token + 1) * self.experts;
            let log_sum = f64::from(softmax(&mut shares[row.clone()]));
            let shares = || shares[row.clone()].iter().map(|&share| f64::from(share)).zip(&costs);
            let cost: f64 = shares().map(|(share, cost)| share * cost).sum();
            loss += cost + router_z_factor * log_sum * log_sum / tokens;
            for (gradient, (share, own_cost)) in gradient[row.clone()].iter_mut().zip(shares()) {
                *gradient = (weight * share * (own_cost - cost + 2.0 * router_z_factor * log_sum / tokens)) as f32;
            }
        }
        Ok((loss, Tensor::from_slice(logits.device(), logits.shape(), &gradient)?))
    }

    fn real_tokens(&self, chosen: &[i32]) -> impl Iterator<Item = usize> {
        let first_choices = chosen.iter().step_by(self.top_k).enumerate();
        first_choices.filter(|(_, expert)| **expert != Admitted::NONE).map(|(token, _)| token)
    }
}
