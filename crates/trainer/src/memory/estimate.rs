//! How much memory a job takes, from its config alone.

use std::ops::RangeInclusive;

use anyhow::Result;
use flashover_backend::{DType, Device};
use flashover_core::Setup;
use flashover_distributed::Mesh;
use flashover_model::{ActivationMemory, LoadOptions};
use flashover_slots::Hardware;

use super::GIB;
use super::extent::Extent;

/// The allocator holds this much more than the activations themselves.
const ALLOCATOR_SLACK: f64 = 1.04;
/// What NCCL takes on each rank when it joins.
const NCCL_BYTES: usize = 400 << 20;
/// What it then takes for each group of ranks on NVSwitch, which is the most known. A real run measures it.
const GROUP_BYTES: usize = 3_300_000_000;

/// What differs between devices.
pub(crate) struct Habits {
    pub(crate) is_gpu: bool,
    /// The format of weights and activations.
    pub(crate) compute: DType,
    /// Held outside tensors: the GPU's context, loaded kernels and workspaces, or the process itself.
    pub(super) overhead: usize,
    /// The part of `overhead` that is taken before free memory is measured.
    already_taken: usize,
    /// Passes smaller than this lose more speed than recomputation costs.
    pub(super) efficient_tokens: usize,
    /// Passes larger than this gain little, so they are used only while the weights dwarf them.
    pub(super) ample_tokens: usize,
}

impl Habits {
    const CPU: Self = Self {
        is_gpu: false,
        compute: DType::F32,
        overhead: 300 << 20,
        already_taken: 0,
        efficient_tokens: 512,
        ample_tokens: 2048,
    };
    const GPU: Self = Self {
        is_gpu: true,
        compute: DType::BF16,
        overhead: 900 << 20,
        already_taken: 500 << 20,
        efficient_tokens: 6144,
        ample_tokens: 16384,
    };

    pub(crate) fn of(setup: &Setup) -> Self {
        match setup.is_for_a_gpu() {
            false => Self::CPU,
            true if setup.config.needs_float32() => Self { compute: DType::F32, ..Self::GPU },
            true => Self::GPU,
        }
    }
}

/// The memory of one job as a function of its passes.
#[derive(Clone, Debug)]
pub(super) struct Estimate {
    /// Weights, gradients and optimizer state.
    pub(super) resident: usize,
    pub(super) overhead: usize,
    pub(super) activations: ActivationMemory,
    pub(super) capacity: usize,
}

impl Estimate {
    pub(super) fn new(setup: &Setup, options: &LoadOptions) -> Result<Self> {
        let Setup { job, config, device, slots, .. } = setup;
        let habits = Habits::of(setup);
        let has_peers = options.world.size() > 1;
        let measured = if has_peers { Mesh::new(&options.world, options.sharding)?.warm_up()? } else { 0 };
        let free = device.available_bytes()? + habits.already_taken + measured;
        let capacity = match job.memory_limit_gib.map(|gib| (gib * GIB) as usize) {
            None => free,
            // The host can swap, or stands in for a GPU, so there the user's figure stands.
            Some(limit) if *device == Device::Cpu => limit,
            Some(limit) => limit.min(free),
        };
        let capacity = options.world.gather(&capacity)?.into_iter().min().unwrap_or(capacity);

        let (sharding, value) = (options.sharding, habits.compute.bytes());
        let has_master = options.master_weights && habits.compute != DType::F32;
        let master = if has_master { size_of::<f32>() } else { 0 };
        let state = |count: usize| match job.has_eight_bit_moments() {
            true => master * count + 2 * (count + count / 64),
            false => (master + 2 * master.max(value)) * count,
        };
        // A packed or adapted weight is built for each use, and the CPU has a layer's two at once.
        let mut built = 0;
        // Under ZeRO-2, whole gradients come and go: a token matrix's, a layer's, and that of the layer in flight.
        let (mut resident, mut token_matrix, mut layers) = (0, 0, vec![0; config.layer_count()]);
        let mut previous_bytes = 0;
        for spec in config.parameters() {
            let (role, length) = (spec.role(), spec.padded_count());
            let (held, updated) = (sharding.held(role, length, 0).len(), sharding.updated(role, length, 0).len());
            let bits = setup.packed_bits(&spec).filter(|_| !spec.is_trainable(options.trainable_layers.as_ref()));
            resident += bits.map_or(held * value, |bits| (held as f64 * bits / 8.0) as usize);
            // A token matrix with factors is kept as it was loaded too.
            if spec.changes_a_token_matrix() && spec.name.ends_with("lora_B") {
                resident += value * config.padded_vocabulary() * config.hidden;
            }
            if bits.is_some() || (spec.is_expert() && config.adapter.is_some()) {
                built = built.max(held * value * if habits.is_gpu { 2 } else { 3 } / 2);
            }
            // A chosen part follows its parameter, whose whole gradient lasts until the end of its layer.
            let whole_bytes = std::mem::replace(&mut previous_bytes, held * value);
            if spec.is_chosen_part() {
                built = built.max(2 * whole_bytes + held * value);
            }
            if !spec.is_trainable(options.trainable_layers.as_ref()) {
                continue;
            }
            resident += state(updated) + value * if sharding.divides_gradient(role) { updated } else { held };
            match spec.layer {
                _ if !sharding.divides_gradient(role) => {}
                Some(layer) => layers[layer] += held * value,
                None => token_matrix = token_matrix.max(held * value),
            }
        }
        let in_passing = token_matrix + 2 * layers.into_iter().max().unwrap_or(0);
        let groups = if (2..sharding.ranks()).contains(&sharding.ep_degree()) { 3 } else { 1 };
        let buffers = if has_peers { measured } else { groups * GROUP_BYTES };
        let nccl = if habits.is_gpu && sharding.ranks() > 1 { NCCL_BYTES + buffers } else { 0 };
        let activations = ActivationMemory::new(config, slots, options, Hardware::new(habits.is_gpu, habits.compute));
        Ok(Self {
            resident,
            overhead: habits.overhead + nccl + in_passing,
            activations: activations.building(built),
            capacity,
        })
    }

    /// Of a training pass.
    pub(super) fn peak(&self, pass: Extent, recomputed_layers: usize) -> usize {
        self.beside(self.activations.bytes(pass.tokens, pass.longest, recomputed_layers))
    }

    /// Of a pass without gradients.
    pub(super) fn scoring_peak(&self, pass: Extent) -> usize {
        self.beside(self.activations.scoring_bytes(pass.tokens, pass.longest))
    }

    pub(super) fn fits(&self, pass: Extent, recomputed_layers: usize) -> bool {
        self.peak(pass, recomputed_layers) <= self.capacity
    }

    pub(super) fn fits_scoring(&self, pass: Extent) -> bool {
        self.scoring_peak(pass) <= self.capacity
    }

    /// The fewest of these numbers of recomputed layers with which `pass` fits.
    pub(super) fn fewest_recomputed(&self, pass: Extent, mut choices: RangeInclusive<usize>) -> Option<usize> {
        choices.find(|&layers| self.fits(pass, layers))
    }

    fn beside(&self, activations: usize) -> usize {
        self.resident + self.overhead + (activations as f64 * ALLOCATOR_SLACK) as usize
    }
}
