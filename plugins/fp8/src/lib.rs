//! Flashover plugin: the matrix products of MLPs and experts in FP8.
//!
//! It fills the linear slot, and asks whatever fills that of the experts for the same precision. This crate is internal:
//! linking it registers the plugin.

mod linear;

use std::sync::Arc;

use anyhow::Result;
use flashover_backend::{Device, Fp8};
use flashover_core::{AccelerationPlugin, PluginKey, Registration, Setup, register_plugin};
use flashover_files::refuse;
use flashover_slots::check::{self, Finding};
use flashover_slots::{Precision, Slot, notice_once};
use serde::Deserialize;

use crate::linear::Fp8Linear;

const PATH: &str = "training.precision.fp8";
const KEYS: &[PluginKey] = &[PluginKey::new::<bool>(
    "fp8",
    "Multiplies in FP8 in the MLPs and the experts (`training.precision.fp8`), on an H100 or H200. Weights are \
     stored as without it.",
)
.sets(PATH, |switch| Ok(switch.clone()))];

register_plugin!(
    Registration::new::<Fp8Plugin>("fp8")
        .described_as("the products of MLPs and experts in FP8, with a scale for each token")
        .any_of(&[PATH])
        .with_keys(KEYS)
        .changing_results()
);

#[derive(Deserialize)]
struct Fp8Plugin {}

impl AccelerationPlugin for Fp8Plugin {
    fn check(&self, setup: &Setup) -> Result<()> {
        let (Setup { config, device, .. }, parts) = (setup, setup.config.widths_for_fp8());
        if config.needs_float32() {
            refuse!("{} needs float32, and FP8 is coarser than bf16; remove fp8", config.architecture());
        } else if config.encoding.is_some() && config.adapter.is_none() {
            refuse!(
                "the model's weights are published in MXFP4 or FP8, so rounding them to FP8 would undo small updates; \
                 remove fp8, or train an adapter"
            );
        } else if parts.is_empty() {
            refuse!(
                "nothing in this job would use FP8, which leaves attention and experts with an adapter alone; remove fp8"
            );
        } else if setup.is_for_a_gpu() && !parts.iter().any(|sizes| Fp8::takes_sizes(sizes)) {
            refuse!("nothing in this job would use FP8, which needs multiples of 16, not {:?}; remove fp8", parts[0]);
        }
        match device {
            Device::Cuda(gpu) if !gpu.use_hopper_kernels() => {
                refuse!(
                    "its kernels are for the FP8 of Hopper cards (H100, H200), and this run is on {gpu:?} without those; remove fp8"
                )
            }
            _ => Ok(()),
        }
    }

    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        if setup.config.bypasses(Slot::Experts) {
            notice_once(format!("{} has its own experts, which do not use FP8", setup.config.architecture()));
        }
        (setup.slots.linear, setup.slots.precision) = (Arc::new(Fp8Linear), Precision::Fp8);
        // The model's card lists the job's keys, and a framework file may have named the plugin.
        setup.job.set_plugin_key("fp8", &true.into())
    }

    fn self_test(device: Device) -> Result<Vec<Finding>> {
        if Fp8::has_kernels(device, &[]) { check::linear_in_fp8(&Fp8Linear, device) } else { Ok(Vec::new()) }
    }
}
