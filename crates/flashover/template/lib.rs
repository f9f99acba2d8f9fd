//! A Flashover plugin that fills the activation slot with its own SwiGLU.

use std::sync::Arc;

use anyhow::{Result, ensure};
use flashover_backend::host::sigmoid;
use flashover_backend::{Device, Tensor};
use flashover_core::{AccelerationPlugin, Registration, Setup, register_plugin};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::check::{self, Finding};
use flashover_slots::{Activation, Traced};

const NAME: &str = "plugin_name";
const PATH: &str = "custom.plugin_name";

register_plugin!(Registration::new::<Plugin>(NAME).any_of(&[PATH]).described_as("a SwiGLU of its own"));
kernel_module!(static KERNELS = Module::new(NAME, include_str!("swiglu.cu")));

/// The settings under [`PATH`] in a framework file.
#[derive(Clone, serde::Deserialize)]
#[serde(default)]
struct Plugin {
    /// In each block on the GPU.
    threads: usize,
}

impl Default for Plugin {
    fn default() -> Self {
        Self { threads: 256 }
    }
}

impl AccelerationPlugin for Plugin {
    fn check(&self, _: &Setup) -> Result<()> {
        ensure!((1..=1024).contains(&self.threads), "threads must be from 1 to 1024");
        Ok(())
    }

    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.slots.activation = Arc::new(self.clone());
        Ok(())
    }

    fn self_test(device: Device) -> Result<Vec<Finding>> {
        check::activation(&Self::default(), device)
    }
}

impl Activation for Plugin {
    /// `[tokens, 2 * width]` to `[tokens, width]`.
    fn swiglu(&self, gate_up: Tensor) -> Result<Traced<1, 1>> {
        let (tokens, width) = (gate_up.shape()[0], gate_up.shape()[1] / 2);
        let output = Tensor::empty(gate_up.device(), &[tokens, width], gate_up.dtype())?;
        let launch = Launch::new(output.len().div_ceil(self.threads), self.threads);
        let (outputs, columns) = (output.len() as i64, width as i64);
        match gate_up.device() {
            Device::Cpu => forward(&gate_up.read(), width, &mut output.write()),
            // SAFETY: `gate_up` has two values for each of the `outputs`.
            Device::Cuda(gpu) => unsafe {
                gpu.launch(&KERNELS, "forward", launch, &[&gate_up, &outputs, &columns, &output])?
            },
        }
        // The closure keeps what the backward pass needs: here, only the input.
        Ok(Traced::new([output], move |[upstream]| {
            let gradient = gate_up.empty_like()?;
            match gate_up.device() {
                Device::Cpu => backward(&gate_up.read(), &upstream.read(), width, &mut gradient.write()),
                // SAFETY: `upstream` has the shape of the output, and `gradient` that of `gate_up`.
                Device::Cuda(gpu) => unsafe {
                    gpu.launch(&KERNELS, "backward", launch, &[&gate_up, &upstream, &outputs, &columns, &gradient])?
                },
            }
            Ok([gradient])
        }))
    }
}

fn forward(gate_up: &[f32], width: usize, output: &mut [f32]) {
    for (at, output) in output.iter_mut().enumerate() {
        let gate_at = at + at / width * width;
        *output = gate_up[gate_at] * sigmoid(gate_up[gate_at]) * gate_up[gate_at + width];
    }
}

fn backward(gate_up: &[f32], upstream: &[f32], width: usize, gradient: &mut [f32]) {
    for (at, upstream) in upstream.iter().enumerate() {
        let gate_at = at + at / width * width;
        let (gate, up) = (gate_up[gate_at], gate_up[gate_at + width]);
        let share = sigmoid(gate);
        gradient[gate_at] = upstream * up * share * (1.0 + gate * (1.0 - share));
        gradient[gate_at + width] = upstream * gate * share;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_matches_the_plain_slot_on_the_cpu() {
        check::assert_passed(&Plugin::self_test(Device::Cpu).unwrap());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn it_matches_the_plain_slot_on_the_gpu() {
        check::assert_passed(&Plugin::self_test(Device::cuda().unwrap()).unwrap());
    }
}
