//! The activations and their gradients, with the router's weight folded in. A row of `projections` is any gate, then up.

use flashover_backend::host::{self, sigmoid, vectorized};
use flashover_slots::ExpertActivation;

/// Evaluates `$body` with `$of` bound to the activation's own function, so that each gets a loop that vectorizes.
macro_rules! with_function {
    ($activation:expr, $of:ident => $body:expr) => {
        with_function!($activation, $of => $body, SwiGlu swiglu, SquaredRelu squared_relu, GeGlu geglu, ClampedSwiGlu clamped)
    };
    ($activation:expr, $of:ident => $body:expr, $($variant:ident $function:ident),+) => {
        match $activation {
            $(ExpertActivation::$variant => {
                let $of = $function;
                vectorized(#[inline(always)] || $body)
            })+
            other => unreachable!("it does not say that it supports {other:?}"),
        }
    };
}

/// Each of these gives the activation, then its derivatives by the gate and by up.
#[inline(always)]
fn swiglu(gate: f32, up: f32) -> [f32; 3] {
    let open = sigmoid(gate);
    let value = gate * open * up;
    [value, value + open * (up - value), gate * open]
}

#[inline(always)]
fn squared_relu(_: f32, up: f32) -> [f32; 3] {
    // Unlike `max`, it keeps a NaN.
    let open = if up < 0.0 { 0.0 } else { up };
    [open * open, 0.0, 2.0 * open]
}

/// By `(1 + tanh(y)) / 2 = sigmoid(2y)`.
#[inline(always)]
fn geglu(gate: f32, up: f32) -> [f32; 3] {
    const LINEAR: f32 = 1.595_769_2; // 2 * sqrt(2 / π)
    const CUBIC: f32 = 0.044715 * LINEAR;
    let open = sigmoid(gate * (LINEAR + CUBIC * gate * gate));
    let value = gate * open * up;
    [value, open * up + value * (1.0 - open) * (LINEAR + 3.0 * CUBIC * gate * gate), gate * open]
}

#[inline(always)]
fn clamped(gate: f32, up: f32) -> [f32; 3] {
    let (limit, sharpness) = (ExpertActivation::LIMIT, ExpertActivation::SHARPNESS);
    let (capped, factor) = (if gate > limit { limit } else { gate }, up.clamp(-limit, limit) + 1.0);
    let open = sigmoid(sharpness * capped);
    let value = capped * open * factor;
    let by_gate = open * factor + sharpness * value * (1.0 - open);
    [value, if gate > limit { 0.0 } else { by_gate }, if up.abs() > limit { 0.0 } else { capped * open }]
}

/// `activations = weight * activation(gate, up)`.
pub(super) fn forward(activation: ExpertActivation, projections: &[f32], row_weights: &[f32], activations: &mut [f32]) {
    let width = activations.len() / row_weights.len();
    let rows = projections.chunks(activation.projections() * width).zip(activations.chunks_mut(width));
    with_function!(activation, of => for ((projections, activations), weight) in rows.zip(row_weights) {
        let ups = &projections[projections.len() - width..];
        for ((activation, &gate), &up) in activations.iter_mut().zip(projections).zip(ups) {
            *activation = weight * of(gate, up)[0];
        }
    });
}

/// `activations` arrives as their gradient and leaves as [`forward`] wrote them; `projections` leaves as its gradient.
pub(super) fn backward(
    activation: ExpertActivation,
    projections: &mut [f32],
    row_weights: &[f32],
    activations: &mut [f32],
    row_weight_gradients: &mut [f32],
) {
    let width = activations.len() / row_weights.len();
    let (mut terms, mut no_gates) = (vec![0.0; width], vec![0.0; width]);
    let rows = projections.chunks_mut(activation.projections() * width).zip(activations.chunks_mut(width));
    let rows = rows.zip(row_weights).zip(row_weight_gradients);
    with_function!(activation, of => for (((projections, activations), weight), weight_gradient) in rows {
        let (gates, ups) = projections.split_at_mut(projections.len() - width);
        let gates = if gates.is_empty() { &mut no_gates[..] } else { gates };
        for (((value, gate), up), term) in activations.iter_mut().zip(gates).zip(ups).zip(&mut terms) {
            let (incoming, [activated, by_gate, by_up]) = (*value, of(*gate, *up));
            (*gate, *up) = (weight * incoming * by_gate, weight * incoming * by_up);
            (*value, *term) = (weight * activated, incoming * activated);
        }
        *weight_gradient = host::sum(&terms);
    });
}
