//! RMSNorm's loops on the CPU.

use anyhow::Result;
use flashover_backend::host::{dot, vectorized};
use flashover_backend::{Device, Tensor};
use rayon::prelude::*;

use super::{Branch, Kept};
use crate::rows_per_task;

pub(super) fn forward(residual: &Tensor, branch: Branch, kept: &Kept) -> Result<Tensor> {
    let ([_, hidden], normed, weight) = (residual.dims(), residual.empty_like()?, kept.weights.weight.value()?);
    if let Some((branch, scale)) = branch {
        let (residual, branch) = (residual.read::<f32>(), branch.read::<f32>());
        let (residual, branch) = (&*residual, &*branch);
        kept.input.write().par_chunks_mut(hidden).with_min_len(rows_per_task(hidden)).enumerate().for_each(
            |(token, sums)| {
                let terms = residual[token * hidden..].iter().zip(&branch[token * hidden..]);
                sums.iter_mut()
                    .zip(terms)
                    .for_each(|(sum, (residual, branch)): (&mut f32, _)| *sum = residual + scale * branch);
            },
        );
    }
    let (weight, epsilon) = (&*weight.read::<f32>(), kept.weights.epsilon);
    (
        kept.input.read().par_chunks(hidden),
        normed.write().par_chunks_mut(hidden),
        kept.inverse_roots.write().par_iter_mut(),
    )
        .into_par_iter()
        .with_min_len(rows_per_task(hidden))
        .for_each(|(input, normed, inverse_root): (&[f32], &mut [f32], &mut f32)| {
            vectorized(
                #[inline(always)]
                || {
                    let factor = (dot(input, input) / hidden as f32 + epsilon).sqrt().recip();
                    normed
                        .iter_mut()
                        .zip(input)
                        .zip(weight)
                        .for_each(|((normed, x), weight)| *normed = x * factor * weight);
                    *inverse_root = factor;
                },
            );
        });
    Ok(normed)
}

pub(super) fn backward(
    kept: &Kept,
    upstream: &Tensor,
    added: Branch,
    gradient: &Tensor,
    scaled: Option<&Tensor>,
) -> Result<()> {
    let ([_, hidden], weight) = (gradient.dims(), kept.weights.weight.value()?);
    let (rows, weight) = (rows_per_task(hidden), &*weight.read::<f32>());
    if let Some((sum_gradient, _)) = added {
        gradient.copy_from(sum_gradient)?;
    }
    // Tasks are fixed stretches of rows, added in order, so the result does not depend on the number of threads.
    let partials: Vec<Vec<f32>> = (
        kept.input.read().par_chunks(rows * hidden),
        upstream.read().par_chunks(rows * hidden),
        kept.inverse_roots.read().par_chunks(rows),
        gradient.write().par_chunks_mut(rows * hidden),
    )
        .into_par_iter()
        .map(|(inputs, upstreams, inverse_roots, gradients)| {
            let mut partial = vec![0.0; hidden];
            for (token, gradient) in gradients.chunks_mut(hidden).enumerate() {
                let row = token * hidden..(token + 1) * hidden;
                if added.is_none() {
                    gradient.fill(0.0);
                }
                add_row_gradients(
                    &inputs[row.clone()],
                    &upstreams[row],
                    weight,
                    inverse_roots[token],
                    gradient,
                    &mut partial,
                );
            }
            partial
        })
        .collect();
    let mut total = vec![0f32; hidden];
    partials.iter().for_each(|partial| total.iter_mut().zip(partial).for_each(|(total, partial)| *total += partial));
    if let (Some(scaled), Some((_, scale))) = (scaled, added) {
        scaled
            .write()
            .iter_mut()
            .zip(gradient.read::<f32>().iter())
            .for_each(|(scaled, value): (&mut f32, _)| *scaled = scale * value);
    }
    kept.weights.weight.add_gradient(&Tensor::from_slice(Device::Cpu, &[hidden], &total)?)
}

fn add_row_gradients(
    input: &[f32],
    upstream: &[f32],
    weight: &[f32],
    inverse_root: f32,
    gradient: &mut [f32],
    weight_gradient: &mut [f32],
) {
    vectorized(
        #[inline(always)]
        || {
            let weighted: Vec<f32> = upstream.iter().zip(weight).map(|(upstream, weight)| upstream * weight).collect();
            let projection = dot(&weighted, input) / input.len() as f32 * inverse_root * inverse_root;
            for ((gradient, weighted), x) in gradient.iter_mut().zip(&weighted).zip(input) {
                *gradient += inverse_root * (weighted - x * projection);
            }
            for ((gradient, upstream), x) in weight_gradient.iter_mut().zip(upstream).zip(input) {
                *gradient += upstream * x * inverse_root;
            }
        },
    );
}
