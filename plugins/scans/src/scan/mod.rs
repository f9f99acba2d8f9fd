//! The two scan slots, which pick the implementation for their device.

mod cpu;
mod cuda;

use anyhow::Result;
use flashover_backend::{Device, Tensor};
use flashover_slots::{
    Footprint, Hardware, Plain, Recurrence, Scan, ScanHeads, ScanWeights, Sequences, Traced, notice_once,
};

/// Gated DeltaNet and Mamba-2: in chunks on a GPU's tensor cores, and token by token on the CPU. The backward pass finds
/// the states again, and the results are the same on every run.
#[derive(Debug, Clone, Copy, Default)]
pub struct ChunkedScan;

/// Whether the plain scan has to stand in. If so, it says so once.
fn falls_back(device: Device, heads: &ScanHeads) -> bool {
    let obstacle = cuda::obstacle(heads).filter(|_| device != Device::Cpu);
    obstacle
        .inspect(|it| notice_once(format!("the scan's kernels {it}; using the plain scan, which is slow")))
        .is_some()
}

impl Scan for ChunkedScan {
    fn forward(
        &self,
        inputs: Tensor,
        gates: Tensor,
        weights: &ScanWeights,
        sequences: &Sequences,
    ) -> Result<Traced<2, 1>> {
        weights.assert_fits(&inputs, &gates, sequences.tokens());
        match inputs.device() {
            device if falls_back(device, &weights.heads) => Plain.forward(inputs, gates, weights, sequences),
            Device::Cpu => cpu::forward(inputs, gates, weights, sequences),
            Device::Cuda(gpu) => cuda::forward(gpu, inputs, gates, weights, sequences),
        }
    }

    fn advance(&self, inputs: Tensor, gates: Tensor, weights: &ScanWeights, state: &Tensor) -> Result<Tensor> {
        weights.assert_fits(&inputs, &gates, inputs.shape()[0]);
        weights.assert_is_state(state);
        match inputs.device() {
            device if falls_back(device, &weights.heads) => Plain.advance(inputs, gates, weights, state),
            Device::Cpu => cpu::advance(inputs, gates, weights, state),
            Device::Cuda(gpu) => cuda::advance(gpu, inputs, gates, weights, state),
        }
    }

    fn memory(&self, hardware: Hardware, recurrence: Recurrence, heads: &ScanHeads) -> Footprint {
        match hardware.is_gpu {
            true if cuda::obstacle(heads).is_some() => Scan::memory(&Plain, hardware, recurrence, heads),
            true => cuda::memory(recurrence, heads),
            false => Footprint::per_token(0, size_of::<f32>() * 2 * heads.input_width()),
        }
    }
}
