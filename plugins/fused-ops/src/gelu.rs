//! GELU, keeping only its input.

use anyhow::Result;
use flashover_backend::host::{GRAIN, exp, sigmoid, vectorized};
use flashover_backend::{Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{Activation, Gelu, Plain, Traced};
use rayon::prelude::*;

use crate::{VECTOR, can_fuse};

kernel_module!(static GELU = Module::new("gelu", include_str!("../kernels/gelu.cu")).also_float32());

pub(crate) fn gelu(input: Tensor, form: Gelu) -> Result<Traced<1, 1>> {
    let exact = match form {
        _ if !can_fuse("GELU", &input, &[input.shape()[1]]) => return Plain.gelu(input, form),
        Gelu::Exact => true,
        Gelu::Tanh => false,
        _ => return Plain.gelu(input, form),
    };
    let (output, count, flag) = (input.empty_like()?, input.len() as i64, i32::from(exact));
    let (launch, bytes) = (Launch::over(input.len() / VECTOR), input.byte_len());
    match input.device() {
        Device::Cpu if exact => update(&output, &input, |_, x| x * exact_share(x).0),
        Device::Cpu => update(&output, &input, |_, x| x * tanh_share(x).0),
        // SAFETY: both tensors hold `count` values.
        Device::Cuda(gpu) => unsafe {
            gpu.launch(&GELU, "gelu", launch.bytes(2 * bytes), &[&input, &count, &flag, &output])?
        },
    }
    Ok(Traced::new([output], move |[upstream]| {
        upstream.assert_like(&input);
        let (gradient, derivative) = (upstream.into_unique()?, |x: f32, (share, slope): (f32, f32)| share + x * slope);
        match input.device() {
            Device::Cpu if exact => update(&gradient, &input, |upstream, x| upstream * derivative(x, exact_share(x))),
            Device::Cpu => update(&gradient, &input, |upstream, x| upstream * derivative(x, tanh_share(x))),
            // SAFETY: as above.
            Device::Cuda(gpu) => unsafe {
                gpu.launch(&GELU, "gelu_backward", launch.bytes(3 * bytes), &[&input, &count, &flag, &gradient])?
            },
        }
        Ok([gradient])
    }))
}

/// Replaces each value of `target` with `new(that value, the input's)`.
fn update(target: &Tensor, input: &Tensor, new: impl Fn(f32, f32) -> f32 + Sync) {
    let (mut target, input) = (target.write::<f32>(), input.read::<f32>());
    target.par_chunks_mut(GRAIN).zip(input.par_chunks(GRAIN)).for_each(|(target, input)| {
        vectorized(
            #[inline(always)]
            || {
                for (target, &x) in target.iter_mut().zip(input) {
                    *target = new(*target, x);
                }
            },
        );
    });
}

/// `Φ(x)` and its derivative. Zelen and Severo's series is as close as float32, and vectorizes where `erf` does not.
#[inline(always)]
fn exact_share(x: f32) -> (f32, f32) {
    let (t, density) = (1.0 / (1.0 + 0.231_641_9 * x.abs()), 0.398_942_3 * exp(-0.5 * x * x));
    let series = 0.319_381_54 + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_255_9 + t * 1.330_274_5)));
    let tail = density * t * series;
    (if x < 0.0 { tail } else { 1.0 - tail }, density)
}

/// The same for [`Gelu::Tanh`], by `(1 + tanh(y)) / 2 = sigmoid(2y)`.
#[inline(always)]
fn tanh_share(x: f32) -> (f32, f32) {
    const LINEAR: f32 = 1.595_769_2; // 2 * sqrt(2 / π)
    const CUBIC: f32 = 0.044715 * LINEAR;
    let share = sigmoid(x * (LINEAR + CUBIC * x * x));
    (share, share * (1.0 - share) * (LINEAR + 3.0 * CUBIC * x * x))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_is_the_integral_of_the_normal_density() {
        let (step, mut integral) = (1e-4, 0.0);
        for index in -90_000..90_000 {
            let middle = (f64::from(index) + 0.5) * step;
            integral += step * (-0.5 * middle * middle).exp() / std::f64::consts::TAU.sqrt();
            let x = (middle + 0.5 * step) as f32;
            assert!((f64::from(exact_share(x).0) - integral).abs() < 4e-7, "at {x}");
        }
        assert_eq!([exact_share(-1e20), exact_share(1e20)], [(0.0, 0.0), (1.0, 0.0)]);
    }
}
