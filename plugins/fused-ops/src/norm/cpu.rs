//! The norms' loops on the CPU.

use anyhow::Result;
use flashover_backend::host::{dot, sum, vectorized};
use flashover_backend::{Device, Parameter, Tensor};
use rayon::prelude::*;

use super::{Branch, Kept};
use crate::rows_per_task;

pub(super) fn forward(residual: &Tensor, branch: Branch, kept: &Kept) -> Result<Tensor> {
    let ([_, hidden], normed, weight) = (residual.dims(), residual.empty_like()?, multipliers(kept)?);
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
    let (weight, epsilon) = (&weight[..], kept.weights.epsilon);
    let bias = kept.weights.bias.as_ref().map(Parameter::value).transpose()?;
    let bias = bias.as_ref().map(Tensor::read::<f32>);
    let bias = bias.as_deref();
    let means: Vec<f32> = (
        kept.input.read().par_chunks(hidden),
        normed.write().par_chunks_mut(hidden),
        kept.inverse_roots.write().par_iter_mut(),
    )
        .into_par_iter()
        .with_min_len(rows_per_task(hidden))
        .map(|(input, normed, inverse_root): (&[f32], &mut [f32], &mut f32)| {
            vectorized(
                #[inline(always)]
                || {
                    let mean = if bias.is_some() { sum(input) / hidden as f32 } else { 0.0 };
                    normed.iter_mut().zip(input).for_each(|(normed, x)| *normed = x - mean);
                    let factor = (dot(normed, normed) / hidden as f32 + epsilon).sqrt().recip();
                    normed.iter_mut().zip(weight).for_each(|(normed, weight)| *normed = *normed * factor * weight);
                    normed.iter_mut().zip(bias.unwrap_or_default()).for_each(|(normed, bias)| *normed += bias);
                    *inverse_root = factor;
                    mean
                },
            )
        })
        .collect();
    kept.means.iter().for_each(|kept| kept.write().copy_from_slice(&means));
    Ok(normed)
}

pub(super) fn backward(
    kept: &Kept,
    upstream: &Tensor,
    added: Branch,
    gradient: &Tensor,
    scaled: Option<&Tensor>,
) -> Result<()> {
    let ([_, hidden], weight) = (gradient.dims(), multipliers(kept)?);
    let (rows, weight) = (rows_per_task(hidden), &weight[..]);
    if let Some((sum_gradient, _)) = added {
        gradient.copy_from(sum_gradient)?;
    }
    let means = kept.means.as_ref().map(Tensor::read::<f32>);
    let means = means.as_deref();
    // Tasks are fixed stretches of rows, added in order, so the result does not depend on the number of threads.
    let partials: Vec<[Vec<f32>; 2]> = (
        kept.input.read().par_chunks(rows * hidden),
        upstream.read().par_chunks(rows * hidden),
        kept.inverse_roots.read().par_chunks(rows),
        gradient.write().par_chunks_mut(rows * hidden),
    )
        .into_par_iter()
        .enumerate()
        .map(|(task, (inputs, upstreams, inverse_roots, gradients))| {
            let [mut partials, mut scratch] = [(); 2].map(|()| [vec![0.0; hidden], vec![0.0; hidden]]);
            for (token, gradient) in gradients.chunks_mut(hidden).enumerate() {
                if added.is_none() {
                    gradient.fill(0.0);
                }
                let row = Row {
                    input: &inputs[token * hidden..][..hidden],
                    upstream: &upstreams[token * hidden..][..hidden],
                    mean: means.map(|means| means[task * rows + token]),
                    inverse_root: inverse_roots[token],
                };
                row.add_gradients(weight, &mut scratch, gradient, &mut partials);
            }
            partials
        })
        .collect();
    if let (Some(scaled), Some((_, scale))) = (scaled, added) {
        scaled
            .write()
            .iter_mut()
            .zip(gradient.read::<f32>().iter())
            .for_each(|(scaled, value): (&mut f32, _)| *scaled = scale * value);
    }
    for (index, parameter) in [&kept.weights.weight].into_iter().chain(&kept.weights.bias).enumerate() {
        let mut total = vec![0f32; hidden];
        for partials in &partials {
            total.iter_mut().zip(&partials[index]).for_each(|(total, partial)| *total += partial);
        }
        parameter.add_gradient(&Tensor::from_slice(Device::Cpu, &[hidden], &total)?)?;
    }
    Ok(())
}

/// One token in the backward pass.
struct Row<'a> {
    input: &'a [f32],
    upstream: &'a [f32],
    mean: Option<f32>,
    inverse_root: f32,
}

impl Row<'_> {
    /// Adds to the input's `gradient`, and to the weight's and the bias's.
    fn add_gradients(
        &self,
        weight: &[f32],
        [unit, weighted]: &mut [Vec<f32>; 2],
        gradient: &mut [f32],
        [weight_gradient, bias_gradient]: &mut [Vec<f32>; 2],
    ) {
        let Self { input, upstream, mean, inverse_root } = *self;
        vectorized(
            #[inline(always)]
            || {
                let (centre, hidden) = (mean.unwrap_or(0.0), input.len() as f32);
                unit.iter_mut().zip(input).for_each(|(unit, x)| *unit = (x - centre) * inverse_root);
                for ((weighted, upstream), weight) in weighted.iter_mut().zip(upstream).zip(weight) {
                    *weighted = upstream * weight;
                }
                let projection = dot(weighted, unit) / hidden;
                let drift = if mean.is_some() { sum(weighted) / hidden } else { 0.0 };
                for ((gradient, weighted), unit) in gradient.iter_mut().zip(&*weighted).zip(&*unit) {
                    *gradient += inverse_root * (weighted - unit * projection - drift);
                }
                for ((gradient, upstream), unit) in weight_gradient.iter_mut().zip(upstream).zip(&*unit) {
                    *gradient += upstream * unit;
                }
                if mean.is_some() {
                    bias_gradient.iter_mut().zip(upstream).for_each(|(gradient, upstream)| *gradient += upstream);
                }
            },
        );
    }
}

fn multipliers(kept: &Kept) -> Result<Vec<f32>> {
    Ok(kept.weights.weight.value()?.read::<f32>().iter().map(|weight| weight + kept.weights.offset).collect())
}
