//! The activations without a gate, GELU and the squared ReLU, keeping only its input.

use anyhow::Result;
use flashover_backend::host::{GRAIN, exp, sigmoid, vectorized};
use flashover_backend::{Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{Activation, Gelu, Plain, Traced};
use rayon::prelude::*;

use crate::{VECTOR, can_fuse};

kernel_module!(static POINTWISE = Module::new("pointwise", include_str!("../kernels/pointwise.cu")).also_float32());

/// Each is its input times a share.
#[derive(Clone, Copy)]
enum Form {
    Exact,
    Tanh,
    SquaredRelu,
}

pub(crate) fn gelu(input: Tensor, form: Gelu) -> Result<Traced<1, 1>> {
    match form {
        _ if !can_fuse("GELU", &input, &[input.shape()[1]]) => Plain.gelu(input, form),
        Gelu::Exact => activate(input, Form::Exact),
        Gelu::Tanh => activate(input, Form::Tanh),
        _ => Plain.gelu(input, form),
    }
}

pub(crate) fn squared_relu(input: Tensor) -> Result<Traced<1, 1>> {
    match can_fuse("the squared ReLU", &input, &[input.shape()[1]]) {
        true => activate(input, Form::SquaredRelu),
        false => Plain.squared_relu(input),
    }
}

fn activate(input: Tensor, form: Form) -> Result<Traced<1, 1>> {
    let (output, count, flag) = (input.empty_like()?, input.len() as i64, form as i32);
    let (launch, bytes) = (Launch::over(input.len() / VECTOR), input.byte_len());
    match input.device() {
        Device::Cpu => update_by(form, &output, &input, |_, x, (share, _)| x * share),
        // SAFETY: both tensors hold `count` values.
        Device::Cuda(gpu) => unsafe {
            gpu.launch(&POINTWISE, "activate", launch.bytes(2 * bytes), &[&input, &count, &flag, &output])?
        },
    }
    Ok(Traced::new([output], move |[upstream]| {
        upstream.assert_like(&input);
        let gradient = upstream.into_unique()?;
        match input.device() {
            Device::Cpu => {
                update_by(form, &gradient, &input, |upstream, x, (share, slope)| upstream * (share + x * slope))
            }
            // SAFETY: as above.
            Device::Cuda(gpu) => unsafe {
                gpu.launch(
                    &POINTWISE,
                    "activate_backward",
                    launch.bytes(3 * bytes),
                    &[&input, &count, &flag, &gradient],
                )?
            },
        }
        Ok([gradient])
    }))
}

/// As [`update`], where `new` also gets the share and its derivative.
fn update_by(form: Form, target: &Tensor, input: &Tensor, new: impl Fn(f32, f32, (f32, f32)) -> f32 + Sync) {
    match form {
        Form::Exact => update(target, input, |old, x| new(old, x, exact_share(x))),
        Form::Tanh => update(target, input, |old, x| new(old, x, tanh_share(x))),
        Form::SquaredRelu => update(target, input, |old, x| new(old, x, if x < 0.0 { (0.0, 0.0) } else { (x, 1.0) })),
    }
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
