//! What a model asks of the device and of the slots.

use anyhow::Result;
use flashover_backend::Device;
use flashover_files::refuse;
use flashover_slots::{Feature, Slot};

use super::Config;
use crate::blocks::Need;
use crate::spec::{Kind, Part};

impl Config {
    /// Whether bf16 is too coarse for this model, so that it computes in float32 on a GPU as on the CPU.
    pub fn needs_float32(&self) -> bool {
        self.blueprint.needs_float32
    }

    /// What this model asks of `slot` beyond what every model does.
    #[doc(hidden)]
    pub fn features(&self, slot: Slot, is_on_gpu: bool) -> impl Iterator<Item = Feature> {
        let of_blocks = self.blueprint.needs().filter_map(move |need| match need {
            Need::Feature(asked, feature) if asked == slot => Some(feature),
            _ => None,
        });
        (is_on_gpu && self.needs_float32()).then_some(Feature::Float32OnGpu).into_iter().chain(of_blocks)
    }

    /// Whether any part of the model calls that slot.
    #[doc(hidden)]
    pub fn uses(&self, slot: Slot) -> bool {
        matches!(slot, Slot::Linear | Slot::Head) || self.blueprint.needs().any(|need| need == Need::Slot(slot))
    }

    /// Whether a block has an operation of its own in place of that slot's.
    #[doc(hidden)]
    pub fn bypasses(&self, slot: Slot) -> bool {
        self.blueprint.needs().any(|need| need == Need::Own(slot))
    }

    /// The widths of each part that FP8 is asked for: a matrix of an MLP, or a layer's experts unless they have an adapter.
    #[doc(hidden)]
    pub fn widths_for_fp8(&self) -> Vec<Vec<usize>> {
        let specs = self.parameters();
        // Routers and gates, whose outputs are float32, are never packed either.
        let dense = specs.iter().filter(|spec| spec.kind == Kind::Projection && (spec.is_packable || spec.is_whole()));
        let stacks = Vec::from_iter(specs.iter().filter(|spec| spec.kind == Kind::Experts));
        let experts = stacks
            .chunk_by(|one, next| one.layer == next.layer)
            .filter(|layer| !self.bypasses(Slot::Experts) && layer.iter().all(|spec| spec.part != Some(Part::A)))
            .map(|layer| layer.iter().flat_map(|spec| &spec.shape[1..]).copied().collect());
        dense.map(|spec| spec.shape.clone()).chain(experts).collect()
    }

    /// Refuses a number of ranks that cannot share a batch.
    pub fn check_context_size(&self, ranks: usize) -> Result<()> {
        if ranks > 1 && self.has_capacity() {
            refuse!(
                "{} drops tokens by their order in a whole batch, so it cannot take context_parallel_size",
                self.architecture()
            );
        }
        let mut parts = self.blueprint.blocks().filter_map(|block| block.mixing()).map(|mixing| mixing.parts);
        match parts.find(|parts| !parts.is_multiple_of(ranks)) {
            Some(parts) => refuse!(
                "context_parallel_size is {ranks}, which does not divide a layer's {parts} heads; choose one that does"
            ),
            None => Ok(()),
        }
    }

    /// `device`, computing in the format that this model needs.
    pub fn device_for(&self, device: Device) -> Device {
        if self.needs_float32() { device.in_float32() } else { device }
    }
}
