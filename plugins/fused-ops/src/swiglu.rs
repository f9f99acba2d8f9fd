//! SwiGLU, keeping only its input.

use anyhow::Result;
use flashover_backend::host::{sigmoid, vectorized};
use flashover_backend::{Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{Activation, Plain, Traced};
use rayon::prelude::*;

use crate::{VECTOR, can_fuse, rows_per_task};

kernel_module!(static SWIGLU = Module::new("swiglu", include_str!("../kernels/swiglu.cu")).also_float32());

pub(crate) fn swiglu(gate_up: Tensor) -> Result<Traced<1, 1>> {
    let (tokens, width) = (gate_up.shape()[0], gate_up.shape()[1] / 2);
    assert_eq!(gate_up.shape()[1], 2 * width, "{gate_up:?} has no two halves");
    if !can_fuse("SwiGLU", &gate_up, &[width]) {
        return Plain.swiglu(gate_up);
    }
    let output = Tensor::empty(gate_up.device(), &[tokens, width], gate_up.dtype())?;
    let (launch, bytes) = (Launch::over(output.len() / VECTOR), output.byte_len());
    let (outputs, columns) = (output.len() as i64, width as i32);
    match gate_up.device() {
        Device::Cpu => forward_on_cpu(&gate_up.read(), width, &mut output.write()),
        // SAFETY: `gate_up` has two values for each of the `outputs`.
        Device::Cuda(gpu) => unsafe {
            gpu.launch(&SWIGLU, "swiglu", launch.bytes(3 * bytes), &[&gate_up, &outputs, &columns, &output])?
        },
    }
    Ok(Traced::new([output], move |[upstream]| {
        upstream.assert_is(gate_up.device(), &[tokens, width], gate_up.dtype());
        let gradient = gate_up.empty_like()?;
        match gate_up.device() {
            Device::Cpu => backward_on_cpu(&gate_up.read(), &upstream.read(), width, &mut gradient.write()),
            // SAFETY: as above, and `gradient` has the shape of `gate_up`.
            Device::Cuda(gpu) => unsafe {
                gpu.launch(
                    &SWIGLU,
                    "swiglu_backward",
                    launch.bytes(5 * bytes),
                    &[&gate_up, &upstream, &outputs, &columns, &gradient],
                )?
            },
        }
        Ok([gradient])
    }))
}

fn forward_on_cpu(gate_up: &[f32], width: usize, output: &mut [f32]) {
    let rows = gate_up.par_chunks(2 * width).zip(output.par_chunks_mut(width));
    rows.with_min_len(rows_per_task(width)).for_each(|(gate_up, output)| {
        vectorized(
            #[inline(always)]
            || {
                for ((output, gate), up) in output.iter_mut().zip(gate_up).zip(&gate_up[width..]) {
                    *output = gate * sigmoid(*gate) * up;
                }
            },
        );
    });
}

fn backward_on_cpu(gate_up: &[f32], upstream: &[f32], width: usize, gradient: &mut [f32]) {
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
                    let share = sigmoid(*gate);
                    let silu = gate * share;
                    *gate_gradient = upstream * up * (share + silu * (1.0 - share));
                    *up_gradient = upstream * silu;
                }
            },
        );
    });
}
