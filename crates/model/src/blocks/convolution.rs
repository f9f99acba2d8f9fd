//! A causal convolution within a block, and the inputs that it remembers while generating.

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::{ConvolutionWeights, Footprint, Sequences, Var};
use serde::Serialize;

use super::block::{Sizing, beside};
use super::context::Runs;
use super::scope::Scope;
use crate::spec::{Kind, ParameterSpec};

const NAMES: [&str; 2] = ["convolution.weight", "convolution.bias"];

/// A few taps for each channel.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Convolution {
    pub(super) module: String,
    pub(super) channels: usize,
    pub(super) taps: usize,
    pub(super) bias: bool,
    pub(super) silu: bool,
}

impl Convolution {
    pub(super) fn parameters(&self) -> Vec<ParameterSpec> {
        let tensor = |end: &str| [format!("{}.{end}", self.module)];
        let weight = ParameterSpec::single(NAMES[0], Kind::Filter, &[self.channels, 1, self.taps], &tensor("weight"));
        let bias = self.bias.then(|| ParameterSpec::single(NAMES[1], Kind::Vector, &[self.channels], &tensor("bias")));
        [weight].into_iter().chain(bias).collect()
    }

    /// `[T, channels]` to the same. If ranks share the batch, the result has this one's `channels` of all tokens.
    pub(super) fn forward(&self, scope: &mut Scope, x: Var, channels: impl Fn(usize) -> Runs) -> Result<Var> {
        let (mut weight, mut bias) = (scope.parameter(NAMES[0]), self.bias.then(|| scope.parameter(NAMES[1])));
        let x =
            scope.by_heads(x, &channels, &mut Vec::from_iter([&mut weight].into_iter().chain(&mut bias)), &channels)?;
        let (weights, slot) = (ConvolutionWeights::new(weight, bias, self.silu), &scope.slots.convolution);
        let sequences = &scope.context.sequences;
        let Some(History(history)) = scope.cache() else {
            return scope.apply([x], |_, _, [x]| slot.forward(x, &weights, sequences));
        };
        let (x, past) = (x.value(), history.as_ref().map_or(0, |history| history.shape()[0]));
        let total = past + x.shape()[0];
        let inputs = Tensor::empty(x.device(), &[total, self.channels], x.dtype())?;
        history.iter().try_for_each(|history| inputs.rows(0..past).copy_from(history))?;
        inputs.rows(past..total).copy_from(x)?;
        *history = Some(inputs.rows(total.saturating_sub(self.taps - 1)..total));
        let [outputs] = slot.forward(inputs, &weights, &Sequences::new(x.device(), &[0, total])?)?.outputs;
        Ok(scope.tape.input(outputs.rows(past..total).into_unique()?))
    }

    /// With its input, which it keeps.
    pub(super) fn memory(&self, sizing: &Sizing) -> Footprint {
        let (slot, row) = (&sizing.slots.convolution, sizing.value * self.channels);
        beside(slot.memory(sizing.hardware, [self.channels, self.taps]), row, 2 * row, 0)
    }
}

/// The last inputs, up to one fewer than there are taps.
#[derive(Default)]
struct History(Option<Tensor>);
