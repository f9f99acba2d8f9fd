//! The activation and its gradient, with the router's weight folded in. A row of `projections` is gate, then up.

use flashover_backend::host::{self, vectorized};

/// `activations = weight * silu(gate) * up`.
pub(super) fn forward(projections: &[f32], row_weights: &[f32], activations: &mut [f32]) {
    let width = activations.len() / row_weights.len();
    vectorized(
        #[inline(always)]
        || {
            let rows = projections.chunks(2 * width).zip(activations.chunks_mut(width));
            for ((projections, activations), weight) in rows.zip(row_weights) {
                let (gates, ups) = projections.split_at(width);
                for ((activation, &gate), up) in activations.iter_mut().zip(gates).zip(ups) {
                    *activation = weight * gate * host::sigmoid(gate) * up;
                }
            }
        },
    );
}

/// `activations` arrives as their gradient and leaves as [`forward`] wrote them; `projections` leaves as its gradient.
pub(super) fn backward(
    projections: &mut [f32],
    row_weights: &[f32],
    activations: &mut [f32],
    row_weight_gradients: &mut [f32],
) {
    let width = activations.len() / row_weights.len();
    let mut terms = vec![0.0; width];
    vectorized(
        #[inline(always)]
        || {
            let rows = projections.chunks_mut(2 * width).zip(activations.chunks_mut(width));
            for (((projections, activations), weight), weight_gradient) in
                rows.zip(row_weights).zip(row_weight_gradients)
            {
                let (gates, ups) = projections.split_at_mut(width);
                for (((value, gate), up), term) in activations.iter_mut().zip(gates).zip(ups).zip(&mut terms) {
                    let (incoming, open) = (*value, host::sigmoid(*gate));
                    let silu = *gate * open;
                    let activation = silu * *up;
                    *gate = weight * incoming * (activation + open * (*up - activation));
                    *up = weight * incoming * silu;
                    (*value, *term) = (weight * activation, incoming * activation);
                }
                *weight_gradient = host::sum(&terms);
            }
        },
    );
}
