//! Adds a shared expert's output to the routed experts', behind a gate for each token.

use anyhow::Result;
use flashover_backend::{Device, Tensor, host};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::Traced;

use super::ROW_THREADS;

kernel_module!(static GATED_SUM = Module::new("gated_sum", include_str!("../../kernels/gated_sum.cu")));

/// `routed + sigmoid(gates) * shared`, of `[T, H]`, `[T, H]` and float32 `[T, 1]`.
pub(crate) fn gated_sum(routed: Tensor, shared: Tensor, gates: Tensor) -> Result<Traced<3, 1>> {
    let [tokens, width] = routed.dims();
    assert!(
        shared.shape() == routed.shape() && gates.len() == tokens,
        "{shared:?} or {gates:?} does not fit {routed:?}"
    );
    let output = routed.empty_like()?;
    let launch = Launch::new(tokens, ROW_THREADS).bytes(3 * output.byte_len());
    match routed.device() {
        Device::Cpu => {
            let (routed, shared, mut output) = (routed.read::<f32>(), shared.read::<f32>(), output.write::<f32>());
            for (token, &gate) in gates.read::<f32>().iter().enumerate() {
                let openness = host::sigmoid(gate);
                (token * width..(token + 1) * width).for_each(|at| output[at] = routed[at] + openness * shared[at]);
            }
        }
        Device::Cuda(gpu) => {
            // SAFETY: each tensor has a row for each block, of the asserted width.
            unsafe {
                gpu.launch(&GATED_SUM, "gated_sum", launch, &[&output, &routed, &shared, &gates, &(width as i32)])
            }?;
        }
    }
    Ok(Traced::new([output], move |[upstream]| {
        let (to_shared, to_gates) = (shared.empty_like()?, gates.empty_like()?);
        match upstream.device() {
            Device::Cpu => {
                let (upstream, shared) = (upstream.read::<f32>(), shared.read::<f32>());
                let (mut to_shared, mut to_gates) = (to_shared.write::<f32>(), to_gates.write::<f32>());
                for (token, &gate) in gates.read::<f32>().iter().enumerate() {
                    let (row, openness) = (token * width..(token + 1) * width, host::sigmoid(gate));
                    to_gates[token] =
                        host::dot(&upstream[row.clone()], &shared[row.clone()]) * openness * (1.0 - openness);
                    row.for_each(|at| to_shared[at] = openness * upstream[at]);
                }
            }
            // SAFETY: as above; a gradient has its tensor's shape.
            Device::Cuda(gpu) => unsafe {
                let width = width as i32;
                gpu.launch(
                    &GATED_SUM,
                    "gated_sum_backward",
                    launch,
                    &[&to_shared, &to_gates, &upstream, &shared, &gates, &width],
                )?;
            },
        }
        Ok([upstream, to_shared, to_gates])
    }))
}
