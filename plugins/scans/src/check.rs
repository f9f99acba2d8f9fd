//! Checks for the scans, on top of those that every scan slot must pass: a very long sequence against float64.

use anyhow::Result;
use flashover_backend::check::{Finding, random_tensor, tolerance};
use flashover_backend::{Device, Parameter, Tensor};
use flashover_slots::{Recurrence, Scan, ScanHeads, ScanWeights, Sequences, Traced, check};

use crate::scan::ChunkedScan;

const TOKENS: usize = 32_768;
/// With steps near one, the first head forgets all at once, the second next to nothing, and the third a little.
const RATES: [f32; 3] = [30.0, 1e-6, 0.02];

pub(crate) fn scan_findings(recurrence: Recurrence, device: Device) -> Result<Vec<Finding>> {
    Ok([check::scan(&ChunkedScan, recurrence, device)?, long_sequence(&ChunkedScan, recurrence, TOKENS, device)?]
        .concat())
}

/// Each head's output against the recurrence in float64, and the gradients against the recurrence on the CPU.
fn long_sequence(slot: &dyn Scan, recurrence: Recurrence, tokens: usize, device: Device) -> Result<Vec<Finding>> {
    let heads = ScanHeads::new([1, 32], [RATES.len(), 8]);
    let run = |slot: &dyn Scan, device| -> Result<(ScanWeights, [Tensor; 5])> {
        let parameter = |name, values: [f32; 3]| {
            Parameter::in_float32(name, Tensor::from_slice(device, &[3], &values)?).trainable()
        };
        let (a_log, dt_bias) = (parameter("A_log", RATES.map(f32::ln))?, parameter("dt_bias", [0.5; 3])?);
        let skip = (recurrence == Recurrence::Mamba2).then(|| parameter("D", [0.5; 3])).transpose()?;
        let weights = ScanWeights::new(heads, a_log, dt_bias, skip);
        let random = |width, seed| random_tensor(device, &[tokens, width], 1.0, seed);
        let (inputs, gates) = (random(heads.input_width(), 1)?, random(weights.gate_width(), 2)?);
        let Traced { outputs: [output], backward } =
            slot.forward(inputs.clone(), gates.clone(), &weights, &Sequences::new(device, &[0, tokens])?)?;
        let [of_inputs, of_gates] = backward([random(heads.value_width(), 3)?])?;
        Ok((weights, [inputs, gates, output, of_inputs, of_gates]))
    };
    let (weights, [inputs, gates, output, of_inputs, of_gates]) = run(slot, device)?;
    let (_, [.., expected_inputs, expected_gates]) = run(&ChunkedScan, Device::Cpu)?;
    // Float32 rounds a decay of nearly one, and 32,768 of those add up.
    let (label, limit) = (format!("{recurrence:?} over {tokens} tokens"), tolerance(device).max(1e-3));
    let mut findings = vec![
        Finding::of_tensors(format!("{label}: gradient of the inputs"), &of_inputs, &expected_inputs, limit)?,
        Finding::of_tensors(format!("{label}: gradient of the gates"), &of_gates, &expected_gates, 2.0 * limit)?,
    ];
    let (inputs, gates, output) = (inputs.to_vec()?, gates.to_vec()?, output.to_vec::<f32>()?);
    for (head, rate) in RATES.into_iter().enumerate() {
        let own: Vec<f32> =
            output.chunks(heads.value_size).skip(head).step_by(RATES.len()).flatten().copied().collect();
        let name = format!("{label}: output at a decay rate of {rate}, against float64");
        findings.push(Finding::of_values(name, &own, &in_float64(&weights, &inputs, &gates, head), limit));
    }
    Ok(findings)
}

/// One head's outputs, `[tokens, value size]`.
fn in_float64(weights: &ScanWeights, inputs: &[f32], gates: &[f32], head: usize) -> Vec<f32> {
    let (ScanHeads { key_size, value_size, value_heads, .. }, [to_query, to_key, to_values]) =
        (weights.heads, weights.first_columns());
    let is_delta = weights.recurrence() == Recurrence::GatedDeltaNet;
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let (mut state, mut outputs) = (vec![vec![0.0; key_size]; value_size], Vec::new());
    for (inputs, gates) in inputs.chunks(weights.heads.input_width()).zip(gates.chunks(weights.gate_width())) {
        let vector =
            |first: usize, size: usize| Vec::from_iter(inputs[first..][..size].iter().map(|&it| f64::from(it)));
        let (mut query, mut key) = (vector(to_query, key_size), vector(to_key, key_size));
        for (vector, length) in
            [(&mut query, (key_size as f64).powf(-0.5)), (&mut key, 1.0)].into_iter().filter(|_| is_delta)
        {
            let factor = length / (dot(vector, vector) + 1e-6).sqrt();
            vector.iter_mut().for_each(|value| *value *= factor);
        }
        let step = (f64::from(gates[gates.len() - value_heads + head]) + 0.5).exp().ln_1p();
        let (decay, beta) = ((-f64::from(RATES[head]) * step).exp(), 1.0 / (1.0 + f64::from(-gates[head]).exp()));
        for (row, value) in state.iter_mut().zip(vector(to_values + head * value_size, value_size)) {
            row.iter_mut().for_each(|held| *held *= decay);
            let written = if is_delta { beta * (value - dot(row, &key)) } else { step * value };
            row.iter_mut().zip(&key).for_each(|(held, key)| *held += written * key);
            outputs.push((dot(row, &query) + if is_delta { 0.0 } else { 0.5 * value }) as f32);
        }
    }
    outputs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plain_scans_stay_close_to_float64_over_many_chunks() {
        for recurrence in [Recurrence::GatedDeltaNet, Recurrence::Mamba2] {
            check::assert_passed(&long_sequence(&flashover_slots::Plain, recurrence, 1024, Device::Cpu).unwrap());
        }
    }
}
