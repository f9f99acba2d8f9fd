//! The optimizer step on the CPU.

use anyhow::Result;
use rayon::prelude::*;

use super::eight_bit::{BLOCK, blocks};
use super::{Moment, Moments, Step};
use crate::Tensor;
use crate::host::{GRAIN, dot, noise, vectorized};

/// Each parameter comes with its number among all of the optimizer's.
pub(super) fn update(numbered: &[(usize, &Moments)], gradients: &[Tensor], norm: &Tensor, step: Step) -> Result<()> {
    let norm = norm.read::<f32>()[0];
    if norm.is_finite() {
        let clip = (step.max_norm / (norm + 1e-6)).min(1.0);
        for (&(number, moments), gradient) in numbered.iter().zip(gradients) {
            let step = if moments.parameter.decays() { step } else { Step { kept_share: 1.0, ..step } };
            let [weight, first, second] = moments.to_update()?;
            if moments.is_eight_bit() {
                let step = Step { seed: noise(step.seed, number), ..step };
                update_eight_bit(
                    &mut weight.write(),
                    [&mut first.write(), &mut second.write()],
                    &gradient.read(),
                    clip,
                    step,
                );
                continue;
            }
            (
                weight.write().par_chunks_mut(GRAIN),
                first.write().par_chunks_mut(GRAIN),
                second.write().par_chunks_mut(GRAIN),
                gradient.read().par_chunks(GRAIN),
            )
                .into_par_iter()
                .for_each(|(weight, first, second, gradient)| {
                    update_chunk(weight, first, second, gradient, clip, step)
                });
        }
    }
    Ok(())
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

fn update_eight_bit(weights: &mut [f32], [firsts, seconds]: [&mut [i32]; 2], gradients: &[f32], clip: f32, step: Step) {
    let all = (weights.par_chunks_mut(BLOCK), blocks(firsts), blocks(seconds), gradients.par_chunks(BLOCK));
    all.into_par_iter().enumerate().for_each(|(number, (weights, mut firsts, mut seconds, gradients))| {
        let (first, second) = (&mut [0.0; BLOCK][..weights.len()], &mut [0.0; BLOCK][..weights.len()]);
        firsts.decode(Moment::First, first);
        seconds.decode(Moment::Second, second);
        update_chunk(weights, first, second, gradients, clip, step);
        firsts.encode(Moment::First, first, |at| noise(step.seed, 4 * BLOCK * number + at));
        seconds.encode(Moment::Second, second, |at| noise(step.seed, 4 * BLOCK * number + 2 * BLOCK + at));
    });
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
