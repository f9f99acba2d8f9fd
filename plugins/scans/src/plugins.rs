//! The three plugins, each of which fills one slot of a model that has it.

use std::sync::Arc;

use anyhow::Result;
use flashover_backend::Device;
use flashover_core::{AccelerationPlugin, Registration, Setup, register_plugin};
use flashover_files::refuse;
use flashover_slots::check::{self, Finding};
use flashover_slots::{Recurrence, Slot};
use serde::Deserialize;

use crate::check::scan_findings;
use crate::convolution::SlidingConvolution;
use crate::scan::ChunkedScan;

register_plugin!(
    Registration::new::<CausalConvolution>("causal_conv1d")
        .described_as("the short causal convolution of recurrent layers, with its activation, in one pass")
        .any_of(&["training.scans.causal_conv1d"])
        .on_by_default("{}")
);
register_plugin!(
    Registration::new::<GatedDeltaNet>("gated_delta_net")
        .described_as("gated DeltaNet in chunks, on tensor cores")
        .any_of(&["training.scans.gated_delta_net"])
        .on_by_default("{}")
);
register_plugin!(
    Registration::new::<Mamba>("mamba2")
        .described_as("Mamba-2's scan in chunks, on tensor cores")
        .any_of(&["training.scans.mamba2"])
        .on_by_default("{}")
);

fn require(setup: &Setup, slot: Slot, layers: &str) -> Result<()> {
    if !setup.config.uses(slot) {
        refuse!("the model has no {layers} layers");
    }
    Ok(())
}

#[derive(Deserialize)]
struct CausalConvolution {}

impl AccelerationPlugin for CausalConvolution {
    fn check(&self, setup: &Setup) -> Result<()> {
        require(setup, Slot::Convolution, "recurrent or convolutional")
    }

    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.slots.convolution = Arc::new(SlidingConvolution);
        Ok(())
    }

    fn self_test(device: Device) -> Result<Vec<Finding>> {
        check::convolution(&SlidingConvolution, device)
    }
}

#[derive(Deserialize)]
struct GatedDeltaNet {}

impl AccelerationPlugin for GatedDeltaNet {
    fn check(&self, setup: &Setup) -> Result<()> {
        require(setup, Slot::DeltaNet, "gated DeltaNet")
    }

    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.slots.delta_net = Arc::new(ChunkedScan);
        Ok(())
    }

    fn self_test(device: Device) -> Result<Vec<Finding>> {
        scan_findings(Recurrence::GatedDeltaNet, device)
    }
}

#[derive(Deserialize)]
struct Mamba {}

impl AccelerationPlugin for Mamba {
    fn check(&self, setup: &Setup) -> Result<()> {
        require(setup, Slot::Mamba, "Mamba-2")
    }

    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.slots.mamba = Arc::new(ChunkedScan);
        Ok(())
    }

    fn self_test(device: Device) -> Result<Vec<Finding>> {
        scan_findings(Recurrence::Mamba2, device)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_all_pass(device: Device) {
        for self_test in [CausalConvolution::self_test, GatedDeltaNet::self_test, Mamba::self_test] {
            check::assert_passed(&self_test(device).unwrap());
        }
    }

    #[test]
    fn the_cpu_loops_match_the_plain_slots() {
        assert_all_pass(Device::Cpu);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_kernels_match_the_plain_slots() {
        assert_all_pass(Device::cuda().unwrap());
    }
}
