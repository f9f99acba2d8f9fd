//! The slot for gates: one tensor times a function of another, alone or with an RMSNorm.

use std::any::Any;

use anyhow::Result;
use flashover_backend::{Parameter, Tensor};

use crate::{Feature, Footprint, Hardware, Plain, Traced};

/// What a gate goes through before it multiplies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gating {
    /// Nothing.
    Linear,
    /// The sigmoid, as in gated attention.
    Sigmoid,
}

/// A gated RMSNorm's parameters.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GatedNormWeights {
    /// `[width]`, or `[group]` if all groups share it.
    pub weight: Parameter,
    /// Added to the mean square.
    pub epsilon: f32,
    /// So many neighbouring columns are normed together.
    pub group: usize,
    /// Whether it is `rms(input * silu(gate))`, as in Mamba-2, and not `rms(input) * silu(gate)`, as in DeltaNet.
    pub gates_first: bool,
}

impl GatedNormWeights {
    /// See the fields.
    pub fn new(weight: Parameter, epsilon: f32, group: usize, gates_first: bool) -> Self {
        Self { weight, epsilon, group, gates_first }
    }
}

/// Gates on `[tokens, width]` rows. A gate is like its input.
pub trait Gate: Any + Send + Sync {
    /// `input * gating(gate)`.
    fn multiply(&self, input: Tensor, gate: Tensor, gating: Gating) -> Result<Traced<2, 1>>;

    /// The gated RMSNorm.
    fn gated_rms(&self, input: Tensor, gate: Tensor, weights: &GatedNormWeights) -> Result<Traced<2, 1>>;

    /// Whether it takes a model with `feature`. By default it takes none that has any.
    fn supports(&self, _feature: Feature) -> bool {
        false
    }

    /// What it needs for rows of `width` in groups of `group`, for the memory plan. By default that is what [`Plain`]
    /// needs.
    fn memory(&self, hardware: Hardware, width: usize, group: usize) -> Footprint {
        Gate::memory(&Plain, hardware, width, group)
    }
}
