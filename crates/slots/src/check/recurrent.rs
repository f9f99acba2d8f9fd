//! Checks the slots of recurrent layers.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};

use super::harness::compare;
use super::{Finding, each, sequences};
use crate::{
    Convolution, ConvolutionWeights, Gate, GatedNormWeights, Gating, Plain, Recurrence, Scan, ScanHeads, ScanWeights,
};

/// Checks both kinds of product, and the gated norm with a shared weight, in groups and whole.
pub fn gate(slot: &dyn Gate, device: Device) -> Result<Vec<Finding>> {
    // Tokens, width, group, and whether the gate comes first. If it does not, the groups share their weight.
    let cases = [
        (0, 64, 16, false),
        (1, 8, 8, true),
        (301, 384, 128, false),
        (77, 144, 24, false),
        (13, 74, 37, true),
        (131, 1024, 512, true),
        (67, 3072, 3072, true),
        (5, 8192, 8192, true),
    ];
    each(cases, |(tokens, width, group, gates_first)| {
        compare(
            &format!("gates, {tokens} tokens of {width} in groups of {group}"),
            [slot, &Plain],
            device,
            |slot, trial| {
                let (input, gate) = (trial.random(&[tokens, width], 0.05)?, trial.random(&[tokens, width], 2.0)?);
                for gating in [Gating::Linear, Gating::Sigmoid] {
                    trial.trace(["input", "gate"], slot.multiply(input.clone(), gate.clone(), gating)?)?;
                }
                let weight = trial.parameter("weight", &[if gates_first { width } else { group }], 1.0)?;
                let weights = GatedNormWeights::new(weight, 1e-3, group, gates_first);
                trial.trace(["normed input", "norm's gate"], slot.gated_rms(input, gate, &weights)?)
            },
        )
    })
}

/// Checks a convolution, with sequences shorter than its filter.
pub fn convolution(slot: &dyn Convolution, device: Device) -> Result<Vec<Finding>> {
    // Lengths, channels, width, and whether there is a bias and SiLU.
    let cases: [(&[usize], _, _, _, _); 6] = [
        (&[], 8, 4, true, true),
        (&[1], 4, 4, false, true),
        (&[1, 2, 3, 0, 57, 1, 64, 2, 131, 4], 264, 4, true, true),
        (&[62, 3, 200], 72, 3, false, false),
        (&[5, 9], 12, 1, true, false),
        (&[7, 30], 37, 6, true, true),
    ];
    each(cases, |(lengths, channels, width, bias, silu)| {
        let label = format!("convolution, lengths {lengths:?}, {channels} channels, width {width}");
        compare(&label, [slot, &Plain], device, |slot, trial| {
            let bias = bias.then(|| trial.parameter("bias", &[channels], 1.0)).transpose()?;
            let weights = ConvolutionWeights::new(trial.parameter("weight", &[channels, 1, width], 0.5)?, bias, silu);
            let sequences = sequences(trial.device, lengths)?;
            let traced = slot.forward(trial.random(&[sequences.tokens(), channels], 1.0)?, &weights, &sequences)?;
            trial.trace(["input"], traced)
        })
    })
}

/// Checks a scan on packed sequences, with grouped heads and with fast and slow decays, and as it generates.
pub fn scan(slot: &dyn Scan, recurrence: Recurrence, device: Device) -> Result<Vec<Finding>> {
    // Lengths, heads, and the mean log of the rates of decay.
    let cases: [(&[usize], _, _); 6] = [
        (&[], ScanHeads::new([1, 8], [2, 8]), 0.0),
        (&[1, 2, 63, 0, 64, 65, 7], ScanHeads::new([2, 16], [6, 8]), -3.0),
        (&[200, 3], ScanHeads::new([2, 128], [4, 128]), -4.0),
        (&[5, 131], ScanHeads::new([1, 128], [11, 64]), -4.0),
        (&[140], ScanHeads::new([2, 72], [8, 80]), 0.0),
        (&[9, 40], ScanHeads::new([1, 10], [7, 6]), -2.0),
    ];
    let findings = each(cases, |(lengths, heads, log_rate)| {
        compare(&format!("{recurrence:?}, lengths {lengths:?}, {heads:?}"), [slot, &Plain], device, |slot, trial| {
            let mut parameter = |name, mean| trial.float32_parameter(name, heads.value_heads, [mean, 1.0]);
            let skip = (recurrence == Recurrence::Mamba2).then(|| parameter("D", 0.0)).transpose()?;
            let weights = ScanWeights::new(heads, parameter("A_log", log_rate)?, parameter("dt_bias", -1.0)?, skip);
            let sequences = sequences(trial.device, lengths)?;
            let inputs = trial.random(&[sequences.tokens(), heads.input_width()], 0.5)?;
            let gates = trial.random(&[sequences.tokens(), weights.gate_width()], 1.0)?;
            let [of_inputs, of_gates] =
                trial.backward(slot.forward(inputs.clone(), gates.clone(), &weights, &sequences)?)?;
            let widths = [heads.key_width(), heads.key_width(), heads.value_width()];
            for ((name, first), width) in ["queries", "keys", "values"].iter().zip(weights.first_columns()).zip(widths)
            {
                trial.record_columns(&format!("gradient of {name}"), &of_inputs, first..first + width)?;
            }
            for first in (0..weights.gate_width()).step_by(heads.value_heads) {
                trial.record_columns("gradient of gates", &of_gates, first..first + heads.value_heads)?;
            }
            let state = Tensor::zeros(trial.device, &heads.state_shape(), DType::F32)?;
            for piece in sequences.ranges() {
                let output = slot.advance(inputs.rows(piece.clone()), gates.rows(piece), &weights, &state)?;
                trial.record("output while generating", &output)?;
            }
            trial.record("state", &state)
        })
    })?;
    // A head's `A_log` and `dt_bias` each get one sum of terms that mostly cancel, and that all have their rounding.
    let widened = |mut finding: Finding| {
        finding.tolerance *=
            if finding.name.contains("of A_log") || finding.name.contains("of dt_bias") { 3.0 } else { 1.0 };
        finding
    };
    Ok(findings.into_iter().map(widened).collect())
}
