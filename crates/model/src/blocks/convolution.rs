//! A causal convolution within a block, and the inputs that it remembers while generating.

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::{ConvolutionWeights, Footprint, Sequences, Var};
use serde::Serialize;

use super::block::{Sizing, beside};
use super::context::Runs;
use super::scope::Scope;
use crate::ops::RowTable;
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
        let Some((cache, continued)) = &mut scope.cache else {
            return scope.apply([x], |_, _, [x]| slot.forward(x, &weights, sequences));
        };
        // Each text's new inputs follow its history.
        let (x, mut bounds) = (x.value(), vec![0]);
        for (text, rows) in &continued.texts {
            let past = cache.histories.get(text).map_or(0, |history| history.shape()[0]);
            bounds.push(bounds[bounds.len() - 1] + past + rows.len());
        }
        let inputs = Tensor::empty(x.device(), &[bounds[bounds.len() - 1], self.channels], x.dtype())?;
        let mut new_rows = Vec::new();
        for ((text, rows), &[start, end]) in continued.texts.iter().zip(bounds.array_windows()) {
            let new = end - rows.len()..end;
            cache.histories.get(text).into_iter().try_for_each(|past| inputs.rows(start..new.start).copy_from(past))?;
            inputs.rows(new.clone()).copy_from(&x.rows(rows.clone()))?;
            cache
                .histories
                .insert(*text, inputs.rows(start.max(end.saturating_sub(self.taps - 1))..end).into_unique()?);
            new_rows.extend(new.map(|row| row as i32));
        }
        let [outputs] = slot.forward(inputs, &weights, &Sequences::new(x.device(), &bounds)?)?.outputs;
        Ok(scope.tape.input(RowTable::new(x.device(), &new_rows, 1, outputs.shape()[0])?.apply(&outputs)?))
    }

    /// With its input, which it keeps.
    pub(super) fn memory(&self, sizing: &Sizing) -> Footprint {
        let (slot, row) = (&sizing.slots.convolution, sizing.value * self.channels);
        beside(slot.memory(sizing.hardware, [self.channels, self.taps]), row, 2 * row, 0)
    }
}
