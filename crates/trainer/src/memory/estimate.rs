//! How much memory a job takes, from its config alone.

use std::ops::RangeInclusive;

use anyhow::Result;
use flashover_backend::{DType, Device};
use flashover_core::Setup;
use flashover_distributed::Mesh;
use flashover_model::{ActivationMemory, LoadOptions, Placement, Round};
use flashover_slots::Hardware;
use tracing::warn;

use super::capacity::capacity;
use super::extent::Extent;
use super::holdings::{Held, Holdings};
use super::host::HostRoom;
use super::in_gib;

/// The allocator holds this much more than the activations themselves.
const ALLOCATOR_SLACK: f64 = 1.04;
/// Of the gradients that a streaming step frees and allocates again, so much may be lost to gaps between them.
const GAPS_AMONG_GRADIENTS: f64 = 0.35;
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
    pub(crate) ample_tokens: usize,
    /// The most texts that are generated at once.
    pub(super) generated_texts: usize,
}

impl Habits {
    const CPU: Self = Self {
        is_gpu: false,
        compute: DType::F32,
        overhead: 300 << 20,
        already_taken: 0,
        efficient_tokens: 512,
        ample_tokens: 2048,
        generated_texts: 64,
    };
    const GPU: Self = Self {
        is_gpu: true,
        compute: DType::BF16,
        overhead: 900 << 20,
        already_taken: 500 << 20,
        efficient_tokens: 6144,
        ample_tokens: 16384,
        generated_texts: 512,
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
    pub(super) holdings: Holdings,
    overhead: usize,
    /// The part of that which a second model would not need again.
    pub(super) shared_overhead: usize,
    /// Kept from `holdings`, since a search for the budget asks for many peaks.
    whole_in_turn: Vec<usize>,
    has_peers: bool,
    pub(super) activations: ActivationMemory,
    pub(super) capacity: usize,
    /// Whether a higher `memory_limit_gib` would raise the capacity.
    pub(super) can_raise_limit: bool,
    pub(super) host: HostRoom,
    pub(super) placement: Placement,
    pub(super) rounds: Rounds,
}

/// How many of a step's passes go through a layer together. The default is one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rounds {
    /// As many as have this many tokens in all.
    pub(super) tokens: usize,
    /// Whether that is a whole step. Then no gradient exists during a forward pass.
    pub(super) cover_a_step: bool,
}

impl Estimate {
    /// It sets up the ranks' groups, to measure their buffers.
    pub(super) fn new(setup: &Setup, options: &LoadOptions) -> Result<Self> {
        let estimate = if options.world.size() == 1 {
            Self::tentative(setup, options)?
        } else {
            let taken = Mesh::new(&options.world, options.sharding)?.warm_up()?;
            Self::with_buffers(setup, options, taken, taken)?
        };
        if let Some(limit) = setup.job.memory_limit_gib.filter(|_| !estimate.can_raise_limit) {
            let free = in_gib(estimate.capacity);
            warn!("memory_limit_gib is {limit}, but the GPU has only {free:.1} GiB free, so the job is fitted to that");
        }
        Ok(estimate)
    }

    /// For a layout that may not be chosen, and whose groups must take no memory yet. Each is taken to need what the group
    /// of all ranks does.
    pub(super) fn tentative(setup: &Setup, options: &LoadOptions) -> Result<Self> {
        let (sharding, taken) = (options.sharding, options.world.warm_up()?);
        let (ranks, degree, context) = (sharding.ranks(), sharding.ep_degree(), sharding.context_size());
        let groups = 1
            + 2 * usize::from((2..ranks).contains(&degree))
            + usize::from((2..ranks).contains(&context) && context != degree);
        Self::with_buffers(setup, options, groups * if options.world.size() > 1 { taken } else { GROUP_BYTES }, taken)
    }

    /// Of the groups' `buffers`, so many bytes are `taken` already.
    fn with_buffers(setup: &Setup, options: &LoadOptions, buffers: usize, taken: usize) -> Result<Self> {
        let Setup { job, config, device, slots, .. } = setup;
        let habits = Habits::of(setup);
        let free = device.available_bytes()? + habits.already_taken + taken;
        let own = capacity(job.memory_limit_gib, free, *device == Device::Cpu);
        let (capacity, can_raise_limit) = options.world.gather(&own)?.into_iter().min().unwrap_or(own);

        let (sharding, holdings) = (options.sharding, Holdings::of(setup, options));
        let nccl = if habits.is_gpu && sharding.ranks() > 1 { NCCL_BYTES + buffers } else { 0 };
        let activations = ActivationMemory::new(config, slots, options, Hardware::new(habits.is_gpu, habits.compute));
        Ok(Self {
            overhead: habits.overhead + nccl + setup.second_model_bytes,
            whole_in_turn: holdings.whole_in_turn(),
            shared_overhead: habits.overhead + nccl,
            activations: activations.building(holdings.built),
            holdings,
            has_peers: sharding.ranks() > 1,
            capacity,
            can_raise_limit,
            host: HostRoom::measure(setup, &options.world)?,
            placement: Placement::default(),
            rounds: Rounds::default(),
        })
    }

    /// With another placement. Unless that streams layers, rounds would gain nothing.
    pub(super) fn placed(&self, placement: &Placement, rounds: Rounds) -> Self {
        let rounds = if placement.streams_layers() { rounds } else { Rounds::default() };
        Self { placement: placement.clone(), rounds, ..self.clone() }
    }

    /// The weights, gradients and optimizer state that stay on the device.
    pub(super) fn resident(&self) -> usize {
        self.holdings.on_device(&self.placement)
    }

    /// Of a training step whose largest pass this is.
    pub(super) fn peak(&self, pass: Extent, recomputed_layers: usize) -> usize {
        let (away, absent) = (self.holdings.on_host(&self.placement), self.holdings.gradients_below(&self.placement));
        let gaps = self.gaps(pass, absent[away.len() - 1]);
        let (always, layers) = (self.resident() + self.overhead + gaps, &away[..away.len() - 1]);
        // A layer's gradient is computed while the last one's leaves. Ranks hold one more while they add it up, and later
        // rounds fetch one ahead.
        let gradients_in_transit = 2 + usize::from(self.has_peers) + usize::from(!self.rounds.cover_a_step);
        let in_transit = self.weights_in_transit() + in_a_row(&away, gradients_in_transit, |it| it.gradients);
        // The forward pass updates streamed layers as it goes: one arrives while another computes and leaves.
        let in_transit =
            in_transit.max(if self.placement.streams_layers() { in_a_row(layers, 2, Held::updated) } else { 0 });
        let activations = self.activations.peaks(self.round(pass), recomputed_layers, &self.placement);
        let of_passes = activations.into_iter().zip(&absent).zip(&self.whole_in_turn);
        let of_passes = of_passes.map(|((activations, &absent), whole)| {
            always + whole + with_slack(in_transit + activations) - if self.rounds.cover_a_step { absent } else { 0 }
        });
        // In an update by itself, one layer arrives, one is updated and one leaves.
        let of_update = |at: usize| {
            always + away[at.saturating_sub(1)..away.len().min(at + 2)].iter().map(Held::updated).sum::<usize>()
                - absent[at]
        };
        // The other parameters may be updated first, beside all gradients.
        of_passes.chain((0..away.len()).map(of_update)).fold(always + away[layers.len()].updated(), usize::max)
    }

    /// Of a pass without gradients.
    pub(super) fn scoring_peak(&self, pass: Extent) -> usize {
        self.resident()
            + self.overhead
            + self.whole_in_turn.iter().max().unwrap_or(&0)
            + with_slack(self.weights_in_transit() + self.activations.scoring_bytes(self.round(pass)))
    }

    /// The most that such a training step keeps on the host.
    pub(super) fn host_peak(&self, pass: Extent, recomputed_layers: usize) -> usize {
        let away = self.holdings.on_host(&self.placement);
        let lowest = away.len() - 1 - self.activations.recomputable_layers();
        let inputs_up_to = |top: usize| {
            let recomputed = lowest..(lowest + recomputed_layers).min(top + 1);
            let count = recomputed.filter(|&layer| self.placement.of(Some(layer)).inputs).count();
            count * self.activations.input_bytes() * self.round(pass).tokens
        };
        // The inputs' room is free again as the backward pass comes down, and the gradients take it.
        let gradients_from = |layer: usize| {
            away[if self.rounds.cover_a_step { layer } else { 0 }..].iter().map(|it| it.gradients).sum::<usize>()
        };
        let passing = (0..away.len()).map(|layer| inputs_up_to(layer) + gradients_from(layer)).max().unwrap_or(0);
        away.iter().map(|it| it.weights + it.state).sum::<usize>() + passing
    }

    pub(super) fn fits(&self, pass: Extent, recomputed_layers: usize) -> bool {
        self.peak(pass, recomputed_layers) <= self.capacity && self.fits_host(pass, recomputed_layers)
    }

    pub(super) fn fits_host(&self, pass: Extent, recomputed_layers: usize) -> bool {
        self.placement.is_resident() || self.host_peak(pass, recomputed_layers) <= self.host.allowed
    }

    pub(super) fn fits_scoring(&self, pass: Extent) -> bool {
        self.scoring_peak(pass) <= self.capacity
    }

    /// The fewest of these numbers of recomputed layers with which `pass` fits.
    pub(super) fn fewest_recomputed(&self, pass: Extent, mut choices: RangeInclusive<usize>) -> Option<usize> {
        choices.find(|&layers| self.fits(pass, layers))
    }

    /// The bytes that cross the bus to the card in a step of so many `rounds`: beside the passes, and in an update that no
    /// pass hides. About as many, or fewer, go back.
    pub(super) fn fetched_in_a_step(&self, rounds: usize) -> [usize; 2] {
        let away = self.holdings.on_host(&self.placement);
        let of_passes = away.iter().map(|it| rounds * (2 * it.weights + it.gradients)).sum::<usize>();
        match self.placement.streams_layers() && !self.holdings.gathers_weights() {
            true => [of_passes + away.iter().map(|it| it.state).sum::<usize>(), 0],
            false => [of_passes, away.iter().map(Held::updated).sum()],
        }
    }

    /// What the allocator cannot use while so many bytes of `gradients` take turns with the layers' inputs. The two have
    /// other sizes and leave gaps. At worst none of those holds a pass's own tensors, which then need new room.
    fn gaps(&self, Extent { tokens, longest }: Extent, gradients: usize) -> usize {
        let of_a_pass = self.activations.scoring_bytes(Round { pass_tokens: tokens, tokens, longest });
        of_a_pass.min((gradients as f64 * GAPS_AMONG_GRADIENTS) as usize)
    }

    /// Those of the layer that runs and of the next. A part that has yet to be gathered comes a layer earlier.
    fn weights_in_transit(&self) -> usize {
        in_a_row(&self.holdings.on_host(&self.placement), 2 + usize::from(self.holdings.gathers_weights()), |it| {
            it.weights
        })
    }

    fn round(&self, pass: Extent) -> Round {
        Round { pass_tokens: pass.tokens, tokens: pass.tokens.max(self.rounds.tokens), longest: pass.longest }
    }
}

fn with_slack(activations: usize) -> usize {
    (activations as f64 * ALLOCATOR_SLACK) as usize
}

/// The most `bytes` that so many neighbouring layers have.
fn in_a_row(layers: &[Held], count: usize, bytes: fn(&Held) -> usize) -> usize {
    layers.windows(count.min(layers.len())).map(|row| row.iter().map(bytes).sum()).max().unwrap_or(0)
}
