//! Launches RMSNorm's kernels.

use anyhow::Result;
use flashover_backend::{DType, Tensor};
use flashover_cuda::{Gpu, Launch, Module, kernel_module};

use super::{Branch, Kept};
use crate::VECTOR;

kernel_module!(static NORM = Module::new("norm", include_str!("../../kernels/norm.cu")));

/// The wide kernels' 512 threads hold four vectors each.
pub(super) const WIDEST: usize = 512 * 4 * VECTOR;
const WARP: usize = 32;

/// The forward and backward kernels for a row of `hidden`, with the threads of their blocks.
fn kernels(hidden: usize) -> ([&'static str; 2], usize) {
    let threads = |vectors: usize| hidden.div_ceil(vectors * VECTOR).next_multiple_of(WARP);
    match threads(1) {
        ..=1024 => (["rms_norm", "rms_norm_backward"], threads(1)),
        _ => (["rms_norm_wide", "rms_norm_wide_backward"], threads(4)),
    }
}

pub(super) fn forward(gpu: &Gpu, residual: &Tensor, branch: Branch, kept: &Kept) -> Result<Tensor> {
    let ([tokens, hidden], normed, weight) = (residual.dims(), residual.empty_like()?, kept.weights.weight.value()?);
    let ([kernel, _], threads) = kernels(hidden);
    let launch = Launch::new(tokens, threads).bytes(residual.byte_len() * if branch.is_some() { 4 } else { 2 });
    let (sum, (branch, scale)) = (branch.map(|_| &kept.input), branch.unzip());
    let (scale, epsilon, hidden) = (scale.unwrap_or_default(), kept.weights.epsilon, hidden as i32);
    // SAFETY: every tensor has a row or a value for each block, and the threads cover a row.
    unsafe {
        gpu.launch(
            &NORM,
            kernel,
            launch,
            &[residual, &branch, &scale, &weight, &epsilon, &hidden, &sum, &normed, &kept.inverse_roots],
        )
    }?;
    Ok(normed)
}

pub(super) fn backward(
    gpu: &Gpu,
    kept: &Kept,
    upstream: &Tensor,
    added: Branch,
    gradient: &Tensor,
    scaled: Option<&Tensor>,
) -> Result<()> {
    let (Kept { input, inverse_roots, weights }, [tokens, hidden]) = (kept, gradient.dims());
    let ([_, kernel], threads) = kernels(hidden);
    // As many blocks as are resident at 64 registers a thread; more would only add partial sums.
    let blocks = tokens.min(gpu.multiprocessors() * (1024 / threads));
    let (weight, write) = (weights.weight.value()?, weights.weight.gradient()?);
    let partials = write.as_ref().map(|_| Tensor::empty(input.device(), &[blocks, hidden], DType::F32)).transpose()?;
    let passes = 3 + usize::from(added.is_some()) + usize::from(scaled.is_some());
    let launch = Launch::new(blocks, threads).bytes(passes * input.byte_len());
    let (sum_gradient, scale) = added.unzip();
    let (scale, tokens, width) = (scale.unwrap_or_default(), tokens as i32, hidden as i32);
    // SAFETY: the matrices are `[tokens, hidden]`, and `partials` has a row for each block.
    unsafe {
        gpu.launch(
            &NORM,
            kernel,
            launch,
            &[
                input,
                inverse_roots,
                &weight,
                upstream,
                &sum_gradient,
                &scale,
                &tokens,
                &width,
                gradient,
                &scaled,
                &partials,
            ],
        )
    }?;
    let (Some(write), Some(partials)) = (write, partials) else { return Ok(()) };
    let launch = Launch::new(hidden.div_ceil(WARP), WARP * WARP).bytes(partials.byte_len());
    let (rows, accumulate) = (blocks as i32, i32::from(write.accumulate));
    // SAFETY: the gradient has `hidden` values.
    unsafe {
        gpu.launch(
            &NORM,
            "rms_norm_weight_gradient",
            launch,
            &[&partials, &rows, &width, &write.tensor, &accumulate, &write.seed],
        )
    }
}
