//! As `swiglu`, for experts without a gate.

/// Unlike `max`, it keeps a NaN.
fn relu(up: f32) -> f32 {
    if up < 0.0 { 0.0 } else { up }
}

pub(super) fn forward(projections: &[f32], row_weights: &[f32], activations: &mut [f32]) {
    let width = activations.len() / row_weights.len();
    for ((ups, activations), weight) in projections.chunks(width).zip(activations.chunks_mut(width)).zip(row_weights) {
        activations.iter_mut().zip(ups).for_each(|(activation, &up)| *activation = weight * relu(up) * relu(up));
    }
}

pub(super) fn backward(
    projections: &mut [f32],
    row_weights: &[f32],
    activations: &mut [f32],
    row_weight_gradients: &mut [f32],
) {
    let width = activations.len() / row_weights.len();
    let rows = projections.chunks_mut(width).zip(activations.chunks_mut(width));
    for (((ups, activations), weight), weight_gradient) in rows.zip(row_weights).zip(row_weight_gradients) {
        *weight_gradient = 0.0;
        for (value, up) in activations.iter_mut().zip(ups) {
            let (incoming, open) = (*value, relu(*up));
            *weight_gradient += incoming * open * open;
            (*value, *up) = (weight * open * open, weight * incoming * 2.0 * open);
        }
    }
}
