//! An activation that multiplies three projections.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor, host};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::Traced;

use super::ROW_THREADS;

kernel_module!(static TRIPLE_GATE = Module::new("triple_gate", include_str!("../../kernels/triple_gate.cu")));

/// `share * linear * silu(gate) * up`. `gates` is `[R, 2I]`, the linear half first, `up` is `[R, I]`, and `shares` is
/// float32 `[R]`.
pub(crate) fn triple_gate(gates: Tensor, up: Tensor, shares: Tensor) -> Result<Traced<3, 1>> {
    let [rows, width] = up.dims();
    let fits = gates.shape() == [rows, 2 * width] && (shares.len(), shares.dtype()) == (rows, DType::F32);
    assert!(fits, "{gates:?} or {shares:?} does not fit {up:?}");
    let (output, launch, columns) = (up.empty_like()?, Launch::new(rows, ROW_THREADS), width as i32);
    match up.device() {
        Device::Cpu => {
            let (gates, up, shares) = (gates.read::<f32>(), up.read::<f32>(), shares.read::<f32>());
            for (at, output) in output.write::<f32>().iter_mut().enumerate() {
                let (row, linear) = (at / width, at + at / width * width);
                let gate = gates[linear + width];
                *output = shares[row] * gates[linear] * gate * host::sigmoid(gate) * up[at];
            }
        }
        // SAFETY: each tensor has a row for each block, of the asserted width.
        Device::Cuda(gpu) => unsafe {
            gpu.launch(
                &TRIPLE_GATE,
                "triple_gate",
                launch.bytes(4 * up.byte_len()),
                &[&output, &gates, &up, &shares, &columns],
            )?;
        },
    }
    Ok(Traced::new([output], move |[upstream]| {
        assert_eq!(upstream.shape(), up.shape());
        let (to_gates, to_up, to_shares) = (gates.empty_like()?, up.empty_like()?, shares.zeros_like()?);
        match upstream.device() {
            Device::Cpu => {
                let (gates, up, shares) = (gates.read::<f32>(), up.read::<f32>(), shares.read::<f32>());
                let (mut to_gates, mut to_up, mut to_shares) =
                    (to_gates.write::<f32>(), to_up.write::<f32>(), to_shares.write::<f32>());
                for (at, &incoming) in upstream.read::<f32>().iter().enumerate() {
                    let (row, first) = (at / width, at + at / width * width);
                    let (linear, gate, scaled) = (gates[first], gates[first + width], shares[row] * incoming);
                    let openness = host::sigmoid(gate);
                    let silu = gate * openness;
                    to_shares[row] += incoming * linear * silu * up[at];
                    to_gates[first] = scaled * silu * up[at];
                    to_gates[first + width] = scaled * linear * up[at] * (openness + silu * (1.0 - openness));
                    to_up[at] = scaled * linear * silu;
                }
            }
            // SAFETY: as above; a gradient has its tensor's shape.
            Device::Cuda(gpu) => unsafe {
                gpu.launch(
                    &TRIPLE_GATE,
                    "triple_gate_backward",
                    launch.bytes(7 * up.byte_len()),
                    &[&to_gates, &to_up, &to_shares, &upstream, &gates, &up, &shares, &columns],
                )?;
            },
        }
        Ok([to_gates, to_up, to_shares])
    }))
}
