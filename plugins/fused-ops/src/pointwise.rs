//! The activations without a gate, GELU and the squared ReLU, keeping only its input.

use anyhow::Result;
use flashover_backend::host::{GRAIN, vectorized};
use flashover_backend::{Device, Tensor};
use flashover_cuda::Launch;
use flashover_slots::{Activation, Gelu, Plain, Traced};
use rayon::prelude::*;

use crate::shares::{Form, POINTWISE, exact_share, tanh_share};
use crate::{VECTOR, can_fuse};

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
