//! A Flashover plugin that fills the activation slot with its own SwiGLU, written in burn.

use std::sync::Arc;

use anyhow::{Result, ensure};
use flashover_backend::{Device, Tensor};
use flashover_core::{AccelerationPlugin, Registration, Setup, register_plugin};
use flashover_slots::check::{self, Finding};
use flashover_slots::formula::burn::tensor::activation::sigmoid;
use flashover_slots::formula::{Backend, Formula, Matrix};
use flashover_slots::{Activation, Feature, Traced};

const NAME: &str = "plugin_name";
const PATH: &str = "custom.plugin_name";

register_plugin!(Registration::new::<Plugin>(NAME).any_of(&[PATH]).described_as("a SwiGLU of its own"));

/// The settings under [`PATH`] in a framework file.
#[derive(Clone, serde::Deserialize)]
#[serde(default)]
struct Plugin {
    /// The gate's steepness. At 1 this is the usual SwiGLU.
    beta: f32,
}

impl Default for Plugin {
    fn default() -> Self {
        Self { beta: 1.0 }
    }
}

/// The forward pass, from which burn derives the backward pass, on the CPU and on a GPU.
impl Formula for Plugin {
    /// `[tokens, 2 * width]` to `[tokens, width]`.
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let width = inputs[0].dims()[1] / 2;
        let [gate, up] = [0, width].map(|start| inputs[0].clone().narrow(1, start, width));
        sigmoid(gate.clone() * self.beta) * gate * up
    }
}

impl Activation for Plugin {
    fn swiglu(&self, gate_up: Tensor) -> Result<Traced<1, 1>> {
        self.clone().trace([gate_up], &[])
    }

    fn supports(&self, feature: Feature) -> bool {
        feature == Feature::Float32OnGpu
    }
}

impl AccelerationPlugin for Plugin {
    fn check(&self, _: &Setup) -> Result<()> {
        ensure!(self.beta > 0.0, "beta must be above 0");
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
