//! The experts' biases, each `[experts, width]`. That of `down` is weighted by each row's share.

use anyhow::Result;
use flashover_backend::{DType, Device, Parameter, Tensor, host};

use super::sorting::Sorting;

/// Adds one expert's `bias` to each of its `rows`, times that row's weight.
pub(super) fn add(rows: &mut [f32], bias: &[f32], weights: impl Iterator<Item = f32>) {
    for (row, weight) in rows.chunks_mut(bias.len()).zip(weights) {
        row.iter_mut().zip(bias).for_each(|(value, bias)| *value += weight * bias);
    }
}

/// Adds both gradients, from those of the sorted `projections` and of the tokens' outputs, and adds what comes through
/// the second bias to those of the rows' weights.
pub(super) fn backward(
    sorting: &Sorting,
    biases: &[Parameter; 2],
    [projections, upstream]: [&[f32]; 2],
    row_weight_gradients: &mut [f32],
) -> Result<()> {
    let [of_gate_up, of_down] = biases.each_ref().map(|bias| Tensor::zeros(Device::Cpu, bias.shape(), DType::F32));
    let (gradients, down_bias) = ([of_gate_up?, of_down?], biases[1].value()?);
    for (expert, span) in sorting.spans.iter().enumerate() {
        let ([of_gate_up, of_down], bias) = (gradients.each_ref().map(|it| it.entry(expert)), down_bias.entry(expert));
        let (mut of_gate_up, mut of_down, bias) =
            (of_gate_up.write::<f32>(), of_down.write::<f32>(), bias.read::<f32>());
        for row in span.clone() {
            let width = of_gate_up.len();
            let upstream = &upstream[sorting.row_tokens[row] * bias.len()..][..bias.len()];
            add(&mut of_gate_up, &projections[row * width..][..width], [1.0].into_iter());
            add(&mut of_down, upstream, [sorting.row_weights[row]].into_iter());
            row_weight_gradients[row] += host::dot(upstream, &bias);
        }
    }
    biases.iter().zip(&gradients).try_for_each(|(bias, gradient)| bias.add_gradient(gradient))
}
