//! Fits the token budget, recomputation and offloading to the memory that a run may use, before any weight loads.

mod capacity;
mod estimate;
mod extent;
mod holdings;
mod host;
mod offloading;
mod remedies;
mod scoring;
mod workload;

use std::fmt;
use std::ops::RangeInclusive;

use anyhow::Result;
use flashover_backend::Device;
use flashover_core::Setup;
use flashover_data::{Batch, BatchLimits};
use flashover_distributed::Group;
use flashover_files::refuse;
use flashover_model::{GenerationLimits, LoadOptions, Placement, Round};
use flashover_slots::Precision;
use tracing::info;

pub(crate) use self::estimate::Habits;
use self::estimate::{Estimate, Rounds};
use self::extent::{Extent, Grouping};
pub(crate) use self::host::GPUS_IN_A_MACHINE;
use self::offloading::{Demand, placements};
use self::scoring::check_scoring;
pub(crate) use self::scoring::{ScoringPlan, ScoringSize};
pub(crate) use self::workload::Workload;

pub(crate) const GIB: f64 = (1u64 << 30) as f64;
const LARGEST_BUDGET: usize = 1 << 16;
/// In FP8 every pass converts all the weights, so passes of up to so many tokens pay.
const WORTHWHILE_IN_FP8: usize = 1 << 15;

/// How a run's steps are split and what they keep. It displays as its line of the log.
#[derive(Clone, Debug)]
pub(crate) struct MemoryPlan {
    pub(crate) limits: BatchLimits,
    pub(crate) recomputed_layers: usize,
    pub(crate) largest_pass: usize,
    /// The most tokens that a rank has in a step.
    pub(crate) largest_step: usize,
    longest_sequence: usize,
    estimate: Estimate,
}

/// What a plan keeps on the host.
#[derive(Default)]
pub(crate) struct Offloaded {
    pub(crate) placement: Placement,
    /// At the most.
    pub(crate) host_bytes: usize,
}

/// How one step runs.
#[derive(Clone, Copy)]
pub(crate) struct Admitted {
    pub(crate) recomputed_layers: usize,
    pub(crate) batches_in_a_round: usize,
}

impl MemoryPlan {
    /// All ranks come to the same plan. It is made for batches that are full of the longest example, or if those do not
    /// fit, for the ones that the run really has. If those do not fit either, it offloads what it may, and logs that.
    pub(crate) fn fit(setup: &Setup, options: &LoadOptions, workload: &Workload) -> Result<Self> {
        let on_offloading = |plan: &Self| info!("the job does not fit the device without offloading: {plan}");
        Self::fit_with(setup, &options.world, Estimate::new(setup, options)?, workload, on_offloading)
    }

    /// The same in silence, for a layout that may not be chosen.
    pub(crate) fn tentative(setup: &Setup, options: &LoadOptions, workload: &Workload) -> Result<Self> {
        Self::fit_with(setup, &options.world, Estimate::tentative(setup, options)?, workload, |_| ())
    }

    fn fit_with(
        setup: &Setup,
        world: &Group,
        estimate: Estimate,
        workload: &Workload,
        on_offloading: impl Fn(&Self),
    ) -> Result<Self> {
        let (largest_step, recorded_budget, placements) =
            (workload.largest_step(setup), workload.recorded_budget(), placements(setup));
        let plan_for = |undivided| Self::for_passes(setup, estimate.clone(), undivided, largest_step, recorded_budget);
        if placements[0].is_resident() {
            let mut plan = plan_for(workload.worst_pass(setup));
            if !plan.fits() && estimate.fits(Extent::default(), 0) {
                plan = plan_for(workload.real_pass(setup, world)?);
            }
            if placements.iter().all(Placement::is_resident) || plan.require_fit(setup, workload).is_ok() {
                return Ok(plan);
            }
            on_offloading(&plan);
        }
        let (undivided, scored) = (workload.real_pass(setup, world)?, workload.scored_pass(setup, world)?);
        let usual_step = workload.usual_step(setup) as usize;
        Ok(Self::offloaded(setup, &estimate, Demand { undivided, scored, largest_step, usual_step, recorded_budget }))
    }

    /// `undivided` is the largest pass that no budget makes smaller.
    fn for_passes(
        setup: &Setup,
        estimate: Estimate,
        undivided: Extent,
        largest_step: usize,
        recorded_budget: Option<usize>,
    ) -> Self {
        let (Setup { job, config, .. }, habits, grouping) = (setup, Habits::of(setup), Grouping::in_training(setup));
        let pass_of = |budget| grouping.pass(undivided, budget, largest_step);
        let choices = recomputation_choices(setup, &estimate);
        let fewest_for = |budget| estimate.fewest_recomputed(pass_of(budget), choices.clone());

        let fixed_budget = job.token_budget.or(recorded_budget.filter(|&budget| fewest_for(budget).is_some()));
        let recomputed_layers = fewest_for(fixed_budget.unwrap_or(habits.efficient_tokens)).unwrap_or(*choices.end());
        let token_budget = fixed_budget.unwrap_or_else(|| {
            // Frozen weights count as if they trained: it is their number that makes large passes pay.
            let as_if_trained = 4 * habits.compute.bytes() * config.parameter_count() / setup.ranks;
            let is_dwarfed = |tokens| {
                let round = Round { pass_tokens: tokens, tokens, longest: undivided.longest };
                let peaks = estimate.activations.peaks(round, 0, &estimate.placement);
                peaks.into_iter().all(|peak| peak <= estimate.resident().max(as_if_trained))
            };
            // A second model has room for ample passes only.
            let may_exceed = habits.is_gpu && setup.second_model_bytes == 0;
            let pays =
                |tokens| (setup.slots.precision == Precision::Fp8 && tokens <= WORTHWHILE_IN_FP8) || is_dwarfed(tokens);
            let is_worthwhile = |tokens| tokens <= habits.ample_tokens || (may_exceed && pays(tokens));
            // Evaluation fills the budget even where a step does not.
            let fits = |tokens| {
                estimate.fits(pass_of(tokens), recomputed_layers)
                    && estimate.fits_scoring(Extent { tokens, ..undivided })
            };
            largest_budget(|tokens| is_worthwhile(tokens) && fits(tokens))
        });
        Self {
            limits: BatchLimits::new(token_budget, grouping.keeps_micro_batches),
            recomputed_layers,
            largest_pass: pass_of(token_budget).tokens,
            largest_step,
            longest_sequence: undivided.longest,
            estimate,
        }
    }

    /// Refuses a job whose steps or evaluations cannot fit, with the keys that would help.
    pub(crate) fn require_fit(&self, setup: &Setup, workload: &Workload) -> Result<()> {
        if !self.fits() {
            let advice = remedies::for_training(setup, &self.estimate, self.pass(), self.recomputed_layers);
            let place = match self.estimate.fits_host(self.pass(), self.recomputed_layers) {
                true => "",
                false if self.peak() <= self.estimate.capacity => " the host",
                false => " the host, nor the device",
            };
            refuse!("this job does not fit{place}: {self}. To make it fit, {advice}");
        }
        workload
            .validation
            .iter()
            .try_for_each(|set| check_scoring(setup, &self.estimate, self.limits.token_budget, set, true))
    }

    /// How a step runs, given this rank's `batches` of it. All ranks call it, and get the same.
    ///
    /// It recomputes the plan's number of layers, unless a stream or a mixer has brought a larger batch than was planned
    /// for. One that cannot fit at all is refused, while the run can still be saved.
    pub(crate) fn admit(&self, setup: &Setup, world: &Group, batches: &[Batch]) -> Result<Admitted> {
        let own = (Extent::of_batches(batches), batches.iter().map(|batch| batch.ids.len()).sum::<usize>());
        let larger = |one: (Extent, usize), other: (Extent, usize)| (one.0.max(other.0), one.1.max(other.1));
        let (pass, tokens) = world.gather(&own)?.into_iter().fold(own, larger);
        let most = *recomputation_choices(setup, &self.estimate).end();
        let admitted = match self.estimate.placement.streams_layers() {
            true => self
                .batches_in_a_round(pass, tokens)
                .map(|it| Admitted { recomputed_layers: most, batches_in_a_round: it }),
            false => self
                .estimate
                .fewest_recomputed(pass, self.recomputed_layers..=most)
                .map(|it| Admitted { recomputed_layers: it, batches_in_a_round: 1 }),
        };
        if let Some(admitted) = admitted {
            return Ok(admitted);
        }
        let [peak, capacity] = [self.estimate.peak(pass, most), self.estimate.capacity].map(in_gib);
        refuse!(
            "the next step has a batch of {} tokens, which needs about {peak:.1} GiB of the {capacity:.1} GiB allowed. \
             To make it fit, {}",
            pass.tokens,
            remedies::for_training(setup, &self.estimate, pass, most)
        )
    }

    pub(crate) fn offloaded_tensors(&self) -> Offloaded {
        Offloaded { placement: self.estimate.placement.clone(), host_bytes: self.host_peak() }
    }

    pub(crate) fn scoring_size(&self) -> ScoringSize {
        ScoringSize { token_budget: self.limits.token_budget, round_tokens: self.estimate.rounds.tokens }
    }

    /// Between two steps, the caches take the place of the activations.
    pub(crate) fn generation_limits(&self, setup: &Setup) -> GenerationLimits {
        scoring::generation_limits(setup, &self.estimate)
    }

    /// How many passes, and how many rounds, a rank takes for a step of so many `tokens`.
    pub(crate) fn passes_and_rounds(&self, setup: &Setup, workload: &Workload, tokens: usize) -> [usize; 2] {
        let passes = workload.passes(setup, tokens, self.limits.token_budget);
        [passes, passes.min(tokens.div_ceil(self.estimate.rounds.tokens.max(1)))]
    }

    pub(crate) fn is_resident(&self) -> bool {
        self.estimate.placement.is_resident()
    }

    pub(crate) fn layers_run_backward(&self) -> usize {
        self.estimate.activations.recomputable_layers()
    }

    /// What offloading brings to the device in a step of so many `rounds`: while it computes, and while it waits.
    pub(crate) fn fetched_in_a_step(&self, rounds: usize) -> [usize; 2] {
        self.estimate.fetched_in_a_step(rounds)
    }

    /// The bytes of the host that each rank has left for the copy of a checkpoint.
    pub(crate) fn spare_on_host(&self, setup: &Setup) -> usize {
        let Estimate { host, capacity, .. } = self.estimate;
        let free = match setup.device {
            Device::Cuda(gpu) if !gpu.is_integrated() => host.free,
            _ => host.free.min(capacity).saturating_sub(self.peak()),
        };
        free.min(host.allowed).saturating_sub(self.host_peak())
    }

    /// Of the device.
    pub(crate) fn peak(&self) -> usize {
        self.either_way().map(|estimate| estimate.peak(self.pass(), self.recomputed_layers)).max().unwrap_or(0)
    }

    pub(crate) fn host_peak(&self) -> usize {
        self.either_way().map(|estimate| estimate.host_peak(self.pass(), self.recomputed_layers)).max().unwrap_or(0)
    }

    /// With the rounds that it is made for, and if a step may be larger than those cover, with a pass at a time.
    fn either_way(&self) -> impl Iterator<Item = Estimate> {
        let Estimate { placement, rounds, .. } = &self.estimate;
        let may_exceed = rounds.cover_a_step && rounds.tokens < self.largest_step;
        std::iter::once(self.estimate.clone())
            .chain(may_exceed.then(|| self.estimate.placed(placement, Rounds::default())))
    }

    fn pass(&self) -> Extent {
        Extent { tokens: self.largest_pass, longest: self.longest_sequence }
    }

    fn fits(&self) -> bool {
        self.either_way().all(|estimate| estimate.fits(self.pass(), self.recomputed_layers))
    }
}

/// The numbers of recomputed layers that the job allows.
fn recomputation_choices(setup: &Setup, estimate: &Estimate) -> RangeInclusive<usize> {
    let all = estimate.activations.recomputable_layers();
    match setup.job.gradient_checkpointing {
        Some(true) => all..=all,
        Some(false) => 0..=0,
        None => 0..=all,
    }
}

/// In steps of 128 tokens, so that small changes in free memory leave it alone.
fn largest_budget(is_allowed: impl Fn(usize) -> bool) -> usize {
    (128..=LARGEST_BUDGET).step_by(128).take_while(|&tokens| is_allowed(tokens)).last().unwrap_or(1)
}

fn in_gib(bytes: usize) -> f64 {
    bytes as f64 / GIB
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [peak, capacity, resident] = [self.peak(), self.estimate.capacity, self.estimate.resident()].map(in_gib);
        write!(
            formatter,
            "it needs about {peak:.1} GiB of the {capacity:.1} GiB allowed, {resident:.1} of them for weights, \
             gradients and optimizer state, with passes of up to {} tokens and {} layers recomputed",
            self.largest_pass, self.recomputed_layers
        )?;
        if !self.is_resident() {
            formatter.write_str(&offloading::describe(&self.estimate, self.host_peak()))?;
        }
        Ok(())
    }
}
