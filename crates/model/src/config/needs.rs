//! What a model asks of the device and of the slots.

use flashover_backend::Device;
use flashover_slots::{Feature, Slot};

use crate::config::Config;

impl Config {
    /// Whether bf16 is too coarse for this model, so that it computes in float32 on a GPU as on the CPU.
    ///
    /// Pythia's attention scores are small differences of huge numbers. No part of it can spare the bits: rounding
    /// only the weights, only the input of the queries and keys, or only the other activations each leaves some gradient
    /// a cosine below 0.99 with the exact one.
    pub fn needs_float32(&self) -> bool {
        self.gpt_neox.is_some()
    }

    /// What this model asks of its slots beyond what every model does.
    pub fn features(&self, is_on_gpu: bool) -> impl Iterator<Item = Feature> + use<> {
        (is_on_gpu && self.needs_float32()).then_some(Feature::Float32OnGpu).into_iter()
    }

    /// Whether the decoder has an operation of its own in place of that slot's.
    #[doc(hidden)]
    pub fn bypasses(&self, slot: Slot) -> bool {
        (slot == Slot::Rotary && self.gpt_neox.is_some()) || (slot == Slot::Experts && self.openmoe.is_some())
    }

    /// `device`, computing in the format that this model needs.
    pub fn device_for(&self, device: Device) -> Device {
        if self.needs_float32() { device.in_float32() } else { device }
    }
}
