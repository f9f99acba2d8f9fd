//! The optimizer step on the CPU.

use anyhow::Result;
use rayon::prelude::*;

use super::{Moments, Step};
use crate::host::{GRAIN, dot, vectorized};
use crate::{Device, Tensor};

pub(super) fn update(all_moments: &[Moments], gradients: &[Tensor], squares: &Tensor, step: Step) -> Result<Tensor> {
    let norm = squares.read::<f32>()[0].sqrt();
    if norm.is_finite() {
        let clip = (step.max_norm / (norm + 1e-6)).min(1.0);
        for (moments, gradient) in all_moments.iter().zip(gradients) {
            let step = if moments.parameter.decays() { step } else { Step { kept_share: 1.0, ..step } };
            let weight = moments.parameter.exact()?;
            (
                weight.write().par_chunks_mut(GRAIN),
                moments.first.write().par_chunks_mut(GRAIN),
                moments.second.write().par_chunks_mut(GRAIN),
                gradient.read().par_chunks(GRAIN),
            )
                .into_par_iter()
                .for_each(|(weight, first, second, gradient)| {
                    update_chunk(weight, first, second, gradient, clip, step)
                });
        }
    }
    Tensor::from_slice(Device::Cpu, &[1], &[norm])
}

/// The chunks' sums are added in order, so the result does not depend on the number of threads.
pub(super) fn sum_of_squares(tensor: &Tensor) -> f64 {
    let square = |chunk: &[f32]| {
        vectorized(
            #[inline(always)]
            || f64::from(dot(chunk, chunk)),
        )
    };
    tensor.read().par_chunks(GRAIN).map(square).collect::<Vec<_>>().iter().sum()
}

fn update_chunk(
    weights: &mut [f32],
    firsts: &mut [f32],
    seconds: &mut [f32],
    gradients: &[f32],
    clip: f32,
    step: Step,
) {
    vectorized(
        #[inline(always)]
        move || {
            for (((weight, first), second), gradient) in weights.iter_mut().zip(firsts).zip(seconds).zip(gradients) {
                let gradient = gradient * clip;
                *first += step.rates[0] * (gradient - *first);
                *second += step.rates[1] * (gradient * gradient - *second);
                let denominator = second.sqrt() * step.root_correction + step.epsilon;
                *weight = *weight * step.kept_share - step.step_size * *first / denominator;
            }
        },
    );
}
