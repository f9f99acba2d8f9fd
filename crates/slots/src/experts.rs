//! The slot for routed experts.

use std::any::Any;

use anyhow::Result;
use flashover_backend::{Parameter, Tensor};

use crate::Traced;

/// One layer's experts. Each computes `down * (silu(gate * x) ⊙ (up * x))`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ExpertWeights {
    /// `[experts, 2 * intermediate, hidden]`: each expert's gate rows, then its up rows.
    pub gate_up: Parameter,
    /// `[experts, hidden, intermediate]`.
    pub down: Parameter,
    /// How many experts a token goes to.
    pub top_k: usize,
    /// Whether the chosen experts' weights are divided by their sum.
    pub renormalize: bool,
}

impl ExpertWeights {
    /// The two shapes must agree, and `top_k` be between one and the number of experts.
    pub fn new(gate_up: Parameter, down: Parameter, top_k: usize, renormalize: bool) -> Self {
        let weights = Self { gate_up, down, top_k, renormalize };
        let [experts, hidden, intermediate] = weights.dims();
        assert!(weights.gate_up.shape() == [experts, 2 * intermediate, hidden] && (1..=experts).contains(&top_k));
        weights
    }

    /// `[experts, hidden, intermediate]`.
    pub fn dims(&self) -> [usize; 3] {
        self.down.shape().try_into().expect("stacked experts have three dimensions")
    }
}

/// Routing, the experts, and the weighted sum of their outputs.
pub trait Experts: Any + Send + Sync {
    /// `hidden` is `[tokens, hidden]`, and so is the output; `router_logits` is float32 `[tokens, experts]`.
    ///
    /// A token goes to the experts with its `top_k` largest logits, ties to the lower index, weighted by the softmax
    /// over all experts. No token is dropped.
    fn forward(&self, hidden: Tensor, router_logits: Tensor, weights: &ExpertWeights) -> Result<Traced<2, 1>>;
}
