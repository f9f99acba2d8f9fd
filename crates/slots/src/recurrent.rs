//! The slots of recurrent layers: the causal convolution and the scans. Nothing crosses a boundary between sequences:
//! no input, no state and no gradient.

use std::any::Any;

use anyhow::Result;
use flashover_backend::{DType, Parameter, Tensor};

use crate::{Feature, Footprint, Hardware, Plain, Sequences, Traced};

/// A depthwise convolution's parameters.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ConvolutionWeights {
    /// `[channels, 1, width]`. The last tap is for a token's own input.
    pub weight: Parameter,
    /// `[channels]`.
    pub bias: Option<Parameter>,
    /// Whether the sums go through SiLU.
    pub silu: bool,
}

impl ConvolutionWeights {
    /// See the fields.
    pub fn new(weight: Parameter, bias: Option<Parameter>, silu: bool) -> Self {
        Self { weight, bias, silu }
    }

    /// `[channels, width]`. Panics unless `input` has that many channels for each token of `sequences`.
    pub fn dims_for(&self, input: &Tensor, sequences: &Sequences) -> [usize; 2] {
        let (&[channels, 1, width], device) = (self.weight.shape(), self.weight.device()) else {
            panic!("{self:?} are no filters")
        };
        input.assert_is(device, &[sequences.tokens(), channels], device.compute_dtype());
        sequences.positions().assert_is(device, &[sequences.tokens()], DType::I32);
        assert!(self.bias.iter().all(|bias| (bias.shape(), bias.device()) == (&[channels], device)), "{self:?}");
        [channels, width]
    }
}

/// A short causal convolution of each channel along its sequence.
pub trait Convolution: Any + Send + Sync {
    /// `[tokens, channels]` to the same. Before a sequence's start, the inputs count as zeros.
    fn forward(&self, input: Tensor, weights: &ConvolutionWeights, sequences: &Sequences) -> Result<Traced<1, 1>>;

    /// Whether it takes a model with `feature`. By default it takes none that has any.
    fn supports(&self, _feature: Feature) -> bool {
        false
    }

    /// What it needs for `[channels, width]`, for the memory plan. By default that is what [`Plain`] needs.
    fn memory(&self, hardware: Hardware, dims: [usize; 2]) -> Footprint {
        Convolution::memory(&Plain, hardware, dims)
    }
}

/// Each value head keeps a matrix `S`. A token decays it by `exp(g)`, adds `k uᵀ`, and reads `Sᵀ q`. In both kinds,
/// `g = -exp(a_log) * step` and `step = softplus(a + dt_bias)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recurrence {
    /// `u = sigmoid(b) * (v - Sᵀ k)`. The keys and queries are first scaled to a length of one, and the queries then
    /// divided by the root of their size. The inputs are all queries, keys and values; the gates all `b`, then all `a`.
    GatedDeltaNet,
    /// `u = step * v`, and `skip * v` is added to the output. The inputs are all values (`x`), keys (`B`) and queries
    /// (`C`); the gates are `a` (`dt`).
    Mamba2,
}

/// The heads of a scan. Value head `h` uses query and key head `h / group()`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ScanHeads {
    /// How many key heads, and as many query heads: Mamba-2's groups.
    pub key_heads: usize,
    /// Values in each of those: Mamba-2's state size.
    pub key_size: usize,
    /// How many value heads.
    pub value_heads: usize,
    /// Values in each of those.
    pub value_size: usize,
}

impl ScanHeads {
    /// Each is a count and a size. The count of key heads must divide the other.
    pub fn new([key_heads, key_size]: [usize; 2], [value_heads, value_size]: [usize; 2]) -> Self {
        Self { key_heads, key_size, value_heads, value_size }
    }

    /// How many value heads share one query and key.
    pub fn group(&self) -> usize {
        self.value_heads / self.key_heads
    }

    /// The columns of all keys, or of all queries.
    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_size
    }

    /// The columns of all values, which is also the width of the output.
    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// The columns of the inputs.
    pub fn input_width(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// That of the float32 state that [`Scan::advance`] carries: each head's `Sᵀ`.
    pub fn state_shape(&self) -> [usize; 3] {
        [self.value_heads, self.value_size, self.key_size]
    }
}

/// A scan's parameters, each float32 `[value heads]`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ScanWeights {
    /// What they are for.
    pub heads: ScanHeads,
    /// The log of each head's rate of decay.
    pub a_log: Parameter,
    /// Added to `a`.
    pub dt_bias: Parameter,
    /// Mamba-2's `D`. DeltaNet has none.
    pub skip: Option<Parameter>,
}

impl ScanWeights {
    /// Added to the square of a query's or a key's length in DeltaNet.
    pub const NORM_EPSILON: f32 = 1e-6;

    /// With a `skip` they are Mamba-2's, and otherwise gated DeltaNet's.
    pub fn new(heads: ScanHeads, a_log: Parameter, dt_bias: Parameter, skip: Option<Parameter>) -> Self {
        Self { heads, a_log, dt_bias, skip }
    }

    /// Which scan they are for.
    pub fn recurrence(&self) -> Recurrence {
        if self.skip.is_some() { Recurrence::Mamba2 } else { Recurrence::GatedDeltaNet }
    }

    /// `a_log`, `dt_bias`, and any `skip`.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        [&self.a_log, &self.dt_bias].into_iter().chain(&self.skip)
    }

    /// Adds the rows of float32 `[3, value heads]` to the gradients of those.
    pub fn add_gradients(&self, gradients: &Tensor) -> Result<()> {
        self.parameters().enumerate().try_for_each(|(row, parameter)| parameter.add_gradient(&gradients.entry(row)))
    }

    /// Where the queries, the keys and the values start in a row of the inputs.
    pub fn first_columns(&self) -> [usize; 3] {
        let (keys, values) = (self.heads.key_width(), self.heads.value_width());
        if self.skip.is_some() { [values + keys, values, 0] } else { [0, keys, 2 * keys] }
    }

    /// The columns of the gates.
    pub fn gate_width(&self) -> usize {
        self.heads.value_heads * if self.skip.is_some() { 1 } else { 2 }
    }

    /// Panics unless all agree with the heads, which kernels rely on to stay in bounds.
    pub fn assert_fits(&self, inputs: &Tensor, gates: &Tensor, tokens: usize) {
        let (heads, device) = (self.heads, inputs.device());
        assert!(heads.key_heads > 0 && heads.value_heads.is_multiple_of(heads.key_heads), "{heads:?} are uneven");
        inputs.assert_is(device, &[tokens, heads.input_width()], device.compute_dtype());
        gates.assert_is(device, &[tokens, self.gate_width()], device.compute_dtype());
        let fits = |it: &Parameter| (it.shape(), it.dtype(), it.device()) == (&[heads.value_heads], DType::F32, device);
        assert!(self.parameters().all(fits), "{self:?} do not fit {inputs:?}");
    }

    /// The same for what [`Scan::advance`] carries.
    pub fn assert_is_state(&self, state: &Tensor) {
        state.assert_is(self.a_log.device(), &self.heads.state_shape(), DType::F32);
        state.assert_writable();
    }
}

/// A linear recurrence within each sequence: gated DeltaNet in one slot, and Mamba-2 in another.
pub trait Scan: Any + Send + Sync {
    /// To `[tokens, value heads * value size]`. [`Recurrence`] has the columns of `inputs` and `gates`.
    fn forward(
        &self,
        inputs: Tensor,
        gates: Tensor,
        weights: &ScanWeights,
        sequences: &Sequences,
    ) -> Result<Traced<2, 1>>;

    /// For generation: the outputs of some more tokens of one sequence, whose `state` it updates in place.
    fn advance(&self, inputs: Tensor, gates: Tensor, weights: &ScanWeights, state: &Tensor) -> Result<Tensor> {
        Plain.advance(inputs, gates, weights, state)
    }

    /// Whether it takes a model with `feature`. By default it takes none that has any.
    fn supports(&self, _feature: Feature) -> bool {
        false
    }

    /// What it needs for these heads, for the memory plan. By default that is what [`Plain`] needs.
    fn memory(&self, hardware: Hardware, recurrence: Recurrence, heads: &ScanHeads) -> Footprint {
        Scan::memory(&Plain, hardware, recurrence, heads)
    }
}
