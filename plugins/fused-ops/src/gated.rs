//! SwiGLU and GeGLU, keeping only their input.

use anyhow::Result;
use flashover_backend::host::vectorized;
use flashover_backend::{Device, Tensor};
use flashover_cuda::Launch;
use flashover_slots::{Activation, Plain, Traced};
use rayon::prelude::*;

use crate::shares::{POINTWISE, silu_share, tanh_share};
use crate::{VECTOR, can_fuse, rows_per_task};

/// From a gate to its share, with the derivative of that.
trait Share: Fn(f32) -> (f32, f32) + Sync + Copy + 'static {}

impl<F: Fn(f32) -> (f32, f32) + Sync + Copy + 'static> Share for F {}

pub(crate) fn swiglu(gate_up: Tensor) -> Result<Traced<1, 1>> {
    match can_fuse("SwiGLU", &gate_up, &[gate_up.shape()[1] / 2]) {
        true => gated(gate_up, ["swiglu", "swiglu_backward"], silu_share),
        false => Plain.swiglu(gate_up),
    }
}

pub(crate) fn geglu(gate_up: Tensor) -> Result<Traced<1, 1>> {
    match can_fuse("GeGLU", &gate_up, &[gate_up.shape()[1] / 2]) {
        true => gated(gate_up, ["geglu", "geglu_backward"], tanh_share),
        false => Plain.geglu(gate_up),
    }
}

fn gated(gate_up: Tensor, kernels: [&'static str; 2], share: impl Share) -> Result<Traced<1, 1>> {
    let (tokens, width) = (gate_up.shape()[0], gate_up.shape()[1] / 2);
    assert_eq!(gate_up.shape()[1], 2 * width, "{gate_up:?} has no two halves");
    let output = Tensor::empty(gate_up.device(), &[tokens, width], gate_up.dtype())?;
    let (launch, bytes) = (Launch::over(output.len() / VECTOR), output.byte_len());
    let (outputs, columns) = (output.len() as i64, width as i32);
    match gate_up.device() {
        Device::Cpu => forward_on_cpu(share, &gate_up.read(), width, &mut output.write()),
        // SAFETY: `gate_up` has two values for each of the `outputs`.
        Device::Cuda(gpu) => unsafe {
            gpu.launch(&POINTWISE, kernels[0], launch.bytes(3 * bytes), &[&gate_up, &outputs, &columns, &output])?
        },
    }
    Ok(Traced::new([output], move |[upstream]| {
        upstream.assert_is(gate_up.device(), &[tokens, width], gate_up.dtype());
        let gradient = gate_up.empty_like()?;
        match gate_up.device() {
            Device::Cpu => backward_on_cpu(share, &gate_up.read(), &upstream.read(), width, &mut gradient.write()),
            // SAFETY: as above, and `gradient` has the shape of `gate_up`.
            Device::Cuda(gpu) => unsafe {
                gpu.launch(
                    &POINTWISE,
                    kernels[1],
                    launch.bytes(5 * bytes),
                    &[&gate_up, &upstream, &outputs, &columns, &gradient],
                )?
            },
        }
        Ok([gradient])
    }))
}

fn forward_on_cpu(share: impl Share, gate_up: &[f32], width: usize, output: &mut [f32]) {
    let rows = gate_up.par_chunks(2 * width).zip(output.par_chunks_mut(width));
    rows.with_min_len(rows_per_task(width)).for_each(|(gate_up, output)| {
        vectorized(
            #[inline(always)]
            || {
                for ((output, gate), up) in output.iter_mut().zip(gate_up).zip(&gate_up[width..]) {
                    *output = gate * share(*gate).0 * up;
                }
            },
        );
    });
}

fn backward_on_cpu(share: impl Share, gate_up: &[f32], upstream: &[f32], width: usize, gradient: &mut [f32]) {
    let rows = (gate_up.par_chunks(2 * width), upstream.par_chunks(width), gradient.par_chunks_mut(2 * width));
    rows.into_par_iter().with_min_len(rows_per_task(width)).for_each(|(gate_up, upstream, gradient)| {
        let ((gates, ups), (gate_gradients, up_gradients)) = (gate_up.split_at(width), gradient.split_at_mut(width));
        vectorized(
            #[inline(always)]
            || {
                let inputs = gates.iter().zip(ups).zip(upstream);
                for ((gate_gradient, up_gradient), ((gate, up), upstream)) in
                    gate_gradients.iter_mut().zip(up_gradients).zip(inputs)
                {
                    let (share, slope) = share(*gate);
                    *gate_gradient = upstream * up * (share + gate * slope);
                    *up_gradient = upstream * gate * share;
                }
            },
        );
    });
}
