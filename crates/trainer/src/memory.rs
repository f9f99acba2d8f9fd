//! Fits the token budget and recomputation to the memory that a run may use, before any weight loads.

mod estimate;
mod extent;
mod remedies;

use std::fmt;
use std::ops::RangeInclusive;

use anyhow::Result;
use flashover_core::Setup;
use flashover_data::{Batch, BatchLimits, StepSize, TrainingData, ValidationSet};
use flashover_distributed::Group;
use flashover_files::refuse;
use flashover_model::LoadOptions;

use self::estimate::Estimate;
pub(crate) use self::estimate::Habits;
use self::extent::{Extent, Grouping};

pub(crate) const GIB: f64 = (1u64 << 30) as f64;
const LARGEST_BUDGET: usize = 1 << 16;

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

impl MemoryPlan {
    /// All ranks come to the same plan for a step of `micro_batches` among them. It is made for batches that are full
    /// of the longest example, or if those do not fit, for the ones that the run really has.
    ///
    /// `recorded_budget` is that of the run being resumed. It stays if it can fit, so that steps are split as before.
    pub(crate) fn fit(
        setup: &Setup,
        options: &LoadOptions,
        data: &TrainingData,
        micro_batches: usize,
        recorded_budget: Option<usize>,
    ) -> Result<Self> {
        let (estimate, grouping) = (Estimate::new(setup, options)?, Grouping::in_training(setup));
        let examples = data.counts().map_or(usize::MAX, |counts| counts.examples);
        let batch_size = setup.job.per_device_train_batch_size;
        let step = (batch_size.min(examples) * data.longest()).saturating_mul(micro_batches.div_ceil(setup.ranks));
        let plan_for = |undivided| Self::for_passes(setup, estimate.clone(), undivided, step, recorded_budget);

        let at_worst = plan_for(Extent::of_sequences(grouping.inseparable().min(examples), data.longest()));
        if at_worst.fits() || !estimate.fits(Extent::default(), 0) {
            return Ok(at_worst);
        }
        let size = StepSize::new(batch_size, micro_batches);
        Ok(plan_for(options.world.agree(grouping.measure_training(setup, data, size))?))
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
                estimate.activations.bytes(tokens, undivided.longest, 0) <= estimate.resident.max(as_if_trained)
            };
            let is_worthwhile = |tokens| tokens <= habits.ample_tokens || (habits.is_gpu && is_dwarfed(tokens));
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
    pub(crate) fn require_fit(&self, setup: &Setup, validation: &[ValidationSet]) -> Result<()> {
        if !self.fits() {
            let advice = remedies::for_training(setup, &self.estimate, self.pass(), self.recomputed_layers);
            refuse!("this job does not fit: {self}. To make it fit, {advice}");
        }
        validation.iter().try_for_each(|set| check_scoring(setup, &self.estimate, self.limits.token_budget, set, true))
    }

    /// How many layers a step must recompute, given this rank's `batches` of it. All ranks call it, and get the same.
    ///
    /// That is the plan's number, unless a stream or a mixer has brought a larger batch than was planned for. One that
    /// cannot fit at all is refused, while the run can still be saved.
    pub(crate) fn admit(&self, setup: &Setup, world: &Group, batches: &[Batch]) -> Result<usize> {
        let pass = world.gather(&Extent::of_batches(batches))?.into_iter().fold(Extent::default(), Extent::max);
        let most = *recomputation_choices(setup, &self.estimate).end();
        if let Some(layers) = self.estimate.fewest_recomputed(pass, self.recomputed_layers..=most) {
            return Ok(layers);
        }
        let [peak, capacity] = [self.estimate.peak(pass, most), self.estimate.capacity].map(in_gib);
        refuse!(
            "the next step has a batch of {} tokens, which needs about {peak:.1} GiB of the {capacity:.1} GiB allowed. \
             To make it fit, {}",
            pass.tokens,
            remedies::for_training(setup, &self.estimate, pass, most)
        )
    }

    fn pass(&self) -> Extent {
        Extent { tokens: self.largest_pass, longest: self.longest_sequence }
    }

    fn fits(&self) -> bool {
        self.estimate.fits(self.pass(), self.recomputed_layers)
    }
}

/// The token budget of a model that only evaluates.
pub(crate) fn evaluation_budget(setup: &Setup, options: &LoadOptions) -> Result<usize> {
    evaluation_budget_for(setup, options, &[])
}

/// The same, refusing any of `sets` that does not fit.
pub(crate) fn evaluation_budget_for(setup: &Setup, options: &LoadOptions, sets: &[ValidationSet]) -> Result<usize> {
    let estimate = Estimate::new(setup, options)?;
    if !estimate.fits(Extent::default(), 0) {
        let [needed, capacity] = [estimate.peak(Extent::default(), 0), estimate.capacity].map(in_gib);
        refuse!("the model needs {needed:.1} GiB, and {capacity:.1} GiB are allowed; see memory_limit_gib and device");
    }
    let (ample, longest) = (Habits::of(setup).ample_tokens, sets.iter().map(|set| set.counts().longest).max());
    let fits = |tokens| tokens <= ample && estimate.fits_scoring(Extent { tokens, longest: longest.unwrap_or(0) });
    let budget = setup.job.token_budget.unwrap_or_else(|| largest_budget(fits));
    sets.iter().try_for_each(|set| check_scoring(setup, &estimate, budget, set, false))?;
    Ok(budget)
}

fn check_scoring(
    setup: &Setup,
    estimate: &Estimate,
    budget: usize,
    set: &ValidationSet,
    is_training: bool,
) -> Result<()> {
    let (grouping, counts) = (Grouping::in_evaluation(setup), set.counts());
    let pass_of = |undivided| grouping.pass(undivided, budget, counts.tokens);
    if estimate.fits_scoring(pass_of(Extent::of_sequences(grouping.inseparable(), counts.longest))) {
        return Ok(());
    }
    let pass = pass_of(grouping.measure_validation(setup, set)?);
    if !estimate.fits_scoring(pass) {
        let [peak, capacity] = [estimate.scoring_peak(pass), estimate.capacity].map(in_gib);
        refuse!(
            "the validation data `{}` does not fit: a batch of {} tokens needs about {peak:.1} GiB of the \
             {capacity:.1} GiB allowed. To make it fit, {}",
            set.name(),
            pass.tokens,
            remedies::for_scoring(setup, estimate, pass, is_training)
        );
    }
    Ok(())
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
        let Estimate { capacity, resident, .. } = self.estimate;
        let peak = self.estimate.peak(self.pass(), self.recomputed_layers);
        let [peak, capacity, resident] = [peak, capacity, resident].map(in_gib);
        write!(
            formatter,
            "it needs about {peak:.1} GiB of the {capacity:.1} GiB allowed, {resident:.1} of them for weights, \
             gradients and optimizer state, with passes of up to {} tokens and {} layers recomputed",
            self.largest_pass, self.recomputed_layers
        )
    }
}
