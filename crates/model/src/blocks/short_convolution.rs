//! LFM2's gated short convolution: `out_proj(C * conv(B * x))`.

use anyhow::Result;
use flashover_slots::{Footprint, Gating, Slot, Var};
use serde::Serialize;

use super::block::{Block, Mixing, Need, Reach, Sizing, beside};
use super::context::HeadShare;
use super::convolution::Convolution;
use super::dense::Dense;
use super::scope::Scope;
use crate::keys::{Keys, MAX_TAPS};
use crate::spec::ParameterSpec;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct ShortConvolution {
    convolution: Convolution,
}

impl ShortConvolution {
    pub(crate) fn read(keys: &Keys) -> Result<Self> {
        let (channels, taps, bias) = (keys.hidden()?, keys.size("conv_L_cache", MAX_TAPS)?, keys.flag("conv_bias")?);
        Ok(Self { convolution: Convolution { module: "conv.conv".into(), channels, taps, bias, silu: false } })
    }

    fn projections(&self) -> [Dense; 2] {
        let Convolution { channels: hidden, bias, .. } = self.convolution;
        [("convolution_input", "in_proj", 3 * hidden), ("convolution_output", "out_proj", hidden)].map(
            |(name, module, outputs)| {
                Dense::new(name, "conv", &[(module, outputs)], hidden).with_bias(bias).of_attention()
            },
        )
    }
}

impl Block for ShortConvolution {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let [input, output] = self.projections();
        [input.parameters(), self.convolution.parameters(), output.parameters()].concat()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let [input, output] = self.projections();
        let projected = input.forward(scope, x)?;
        let [b, c, x] = scope.split_into(projected, [self.convolution.channels; 3])?; // each [T, H]
        let gated = multiply(scope, [x, b])?;
        let share = HeadShare::new(self.convolution.channels, self.convolution.channels, scope.context_size());
        let convolved = self.convolution.forward(scope, gated, |rank| share.of_heads(rank, 1, 0))?;
        let convolved = scope.by_tokens(convolved)?;
        let gated = multiply(scope, [convolved, c])?;
        output.forward(scope, gated)
    }

    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        let (hidden, hardware) = (self.convolution.channels, sizing.hardware);
        let (gate, row) = (sizing.slots.gate.memory(hardware, hidden, hidden), sizing.value * hidden);
        let first = beside(gate, 2 * row, 4 * row, hardware.product_bytes(3 * hidden * hidden));
        vec![
            first,
            sizing.exchanging(self.convolution.memory(sizing), [hidden; 2], 0),
            beside(gate, 3 * row, 2 * row, 0),
        ]
    }

    fn mixing(&self) -> Option<Mixing> {
        let Convolution { channels, taps, .. } = self.convolution;
        Some(Mixing {
            parts: channels,
            columns: 2 * channels,
            reach: Reach::Recurrent(channels * taps),
            remembered: channels * taps,
        })
    }

    fn needs(&self) -> Vec<Need> {
        vec![Need::Slot(Slot::Convolution), Need::Slot(Slot::Gate)]
    }
}

fn multiply(scope: &mut Scope, factors: [Var; 2]) -> Result<Var> {
    scope.apply(factors, |slots, _, [x, gate]| slots.gate.multiply(x, gate, Gating::Linear))
}
