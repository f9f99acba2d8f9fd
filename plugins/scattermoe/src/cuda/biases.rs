//! Launches the kernels of `biases.cu`.

use anyhow::Result;
use flashover_backend::{Parameter, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};

use super::HEADERS;
use super::adapters::States;
use super::products::Gradient;
use super::sorting::{Sorting, WARP_SIZE};

kernel_module!(static BIASES = Module::new("expert biases", include_str!("../../kernels/biases.cu")).with_headers(HEADERS));

const COLUMNS: usize = 64;
const THREADS: usize = 512;

/// A gradient that is given by token counts by each row's weight.
pub(super) fn add_gradient(sorting: &Sorting, bias: &Parameter, upstream: States) -> Result<()> {
    let (Some(write), Sorting { gpu, sizes, plan, row_weights, .. }) = (bias.gradient()?, sorting) else {
        return Ok(());
    };
    let width = bias.shape()[1];
    let (upstream, tokens) = upstream.checked(sorting, width);
    let launch = Launch::new([width.div_ceil(COLUMNS), sizes.experts], THREADS).bytes(2 * sizes.rows * width);
    // SAFETY: `checked` asserted the states' shape, and the slot the bias's, whose width is a multiple of 8.
    unsafe {
        gpu.launch(
            &BIASES,
            "moe_bias_gradient",
            launch,
            &[&Gradient::from(&write), upstream, &tokens, row_weights, plan, &(width as i32)],
        )
    }
}

/// Adds what comes through the bias of `down` to `gradients`, `[tokens, top_k]`.
pub(super) fn add_to_shares(sorting: &Sorting, bias: &Parameter, upstream: &Tensor, gradients: &Tensor) -> Result<()> {
    let Sorting { gpu, sizes, experts, .. } = sorting;
    let launch = Launch::over(sizes.choices() * WARP_SIZE).bytes(upstream.byte_len());
    let [choices, top_k, width] = &[sizes.choices(), sizes.top_k, sizes.hidden].map(|size| size as i32);
    // SAFETY: `experts` holds rows of the bias, which is as wide as a token's gradient.
    unsafe {
        gpu.launch(
            &BIASES,
            "moe_bias_share_gradients",
            launch,
            &[gradients, upstream, &bias.value()?, experts, choices, top_k, width],
        )
    }
}
