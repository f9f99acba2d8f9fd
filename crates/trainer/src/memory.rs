//! Fits the token budget and recomputation to the memory that a run may use, before any weight loads.

mod estimate;

use std::fmt;

use anyhow::Result;
use flashover_core::Setup;
use flashover_data::{BatchLimits, Example, TrainingData};
use flashover_files::refuse;
use flashover_model::{ActivationMemory, LoadOptions};

use self::estimate::Estimate;
pub(crate) use self::estimate::Habits;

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
    resident: usize,
    peak: usize,
    capacity: usize,
}

impl MemoryPlan {
    /// All ranks come to the same plan for a step of `micro_batches` among them.
    ///
    /// `recorded_budget` is that of the run being resumed. It stays if it fits, so that steps are split as before.
    pub(crate) fn fit(
        setup: &Setup,
        options: &LoadOptions,
        data: &TrainingData,
        micro_batches: usize,
        recorded_budget: Option<usize>,
    ) -> Result<Self> {
        let Setup { job, config, .. } = setup;
        let (habits, longest) = (Habits::of(setup), data.longest());
        let estimate = Estimate::new(setup, options, longest)?;
        let keeps_micro_batches = config.depends_on_batch();
        let follows_budget = !keeps_micro_batches && regroups(setup);

        let examples = data.counts().map_or(usize::MAX, |counts| counts.examples);
        let micro_batch = job.per_device_train_batch_size.min(examples) * longest;
        let step = micro_batch.saturating_mul(micro_batches.div_ceil(setup.ranks));
        let pass_of = |budget: usize| if follows_budget { budget.min(step).max(longest) } else { micro_batch };

        let all_layers = estimate.activations.recomputable_layers();
        let recomputed_layers = match job.gradient_checkpointing {
            Some(recomputes) => usize::from(recomputes) * all_layers,
            None => {
                let pass = pass_of(job.token_budget.unwrap_or(habits.efficient_tokens));
                (0..all_layers).find(|&layers| estimate.fits(pass, layers)).unwrap_or(all_layers)
            }
        };
        let fits = |budget: usize| estimate.fits(pass_of(budget), recomputed_layers);
        let token_budget = job.token_budget.or(recorded_budget.filter(|&budget| fits(budget))).unwrap_or_else(|| {
            // Frozen weights count as if they trained: it is their number that makes large passes pay.
            let as_if_trained = 4 * habits.compute.bytes() * config.parameter_count() / setup.ranks;
            let is_dwarfed =
                |tokens| estimate.activations.bytes(tokens, longest, 0) <= estimate.resident.max(as_if_trained);
            let is_worthwhile = |tokens| tokens <= habits.ample_tokens || (habits.is_gpu && is_dwarfed(tokens));
            largest_budget(|tokens| is_worthwhile(tokens) && (!follows_budget || fits(tokens)))
        });

        let largest_pass = pass_of(token_budget);
        Ok(Self {
            limits: BatchLimits::new(token_budget, keeps_micro_batches),
            recomputed_layers,
            largest_pass,
            largest_step: step,
            resident: estimate.resident,
            peak: estimate.peak(largest_pass, recomputed_layers),
            capacity: estimate.capacity,
        })
    }

    /// Refuses a job that cannot fit, with the keys that would help.
    pub(crate) fn check(&self, setup: &Setup, data: &TrainingData) -> Result<()> {
        if self.peak <= self.capacity {
            return Ok(());
        }
        let has_room_for_weights = self.resident + Habits::of(setup).overhead < self.capacity;
        let advice = remedies(setup, has_room_for_weights).join(", or ");
        // Streams and flattened micro-batches are reckoned at a worst case that may never come.
        let is_only_a_bound = data.counts().is_none() || (self.limits.keep_micro_batches && regroups(setup));
        if has_room_for_weights && is_only_a_bound {
            tracing::warn!("the longest possible batch would run out of memory; if one does, {advice}");
            return Ok(());
        }
        refuse!("this job does not fit: {self}. To make it fit, {advice}")
    }
}

/// The token budget of a model that only evaluates.
pub(crate) fn evaluation_budget(setup: &Setup, options: &LoadOptions) -> Result<usize> {
    let estimate = Estimate::new(setup, options, 0)?;
    if !estimate.fits(0, 0) {
        let [needed, capacity] = [estimate.peak(0, 0), estimate.capacity].map(|bytes| bytes as f64 / GIB);
        refuse!("the model needs {needed:.1} GiB, and {capacity:.1} GiB are allowed; see memory_limit_gib and device");
    }
    // One trainable layer's pass holds more than any pass without gradients.
    let mut top_layer = options.clone();
    top_layer.trainable_layers = Some([setup.config.layers.len().saturating_sub(1)].into());
    let Habits { compute, ample_tokens: ample, .. } = Habits::of(setup);
    let estimate =
        Estimate { activations: ActivationMemory::new(&setup.config, &setup.slots, &top_layer, compute), ..estimate };
    Ok(setup.job.token_budget.unwrap_or_else(|| largest_budget(|tokens| tokens <= ample && estimate.fits(tokens, 0))))
}

/// In steps of 128 tokens, so that small changes in free memory leave it alone.
fn largest_budget(is_allowed: impl Fn(usize) -> bool) -> usize {
    (128..=LARGEST_BUDGET).step_by(128).take_while(|&tokens| is_allowed(tokens)).last().unwrap_or(1)
}

/// Whether the batching splits a micro-batch to keep to the budget.
fn regroups(setup: &Setup) -> bool {
    let micro_batch = vec![Example::new(vec![0, 0], vec![0, 0]); 2];
    setup.batching.batches(&[micro_batch], BatchLimits::new(2, false)).len() > 1
}

fn remedies(setup: &Setup, has_room_for_weights: bool) -> Vec<&'static str> {
    let (Setup { job, config, .. }, is_gpu) = (setup, Habits::of(setup).is_gpu);
    let follows_budget = !config.depends_on_batch() && regroups(setup);
    let shrinks_activations = [
        (job.gradient_checkpointing == Some(false), "set gradient_checkpointing to true"),
        (follows_budget && job.token_budget.is_some(), "lower token_budget"),
        (!follows_budget, "lower per_device_train_batch_size and raise gradient_accumulation_steps"),
        (!regroups(setup), "turn on padding_free"),
        (true, "lower max_seq_length"),
    ];
    let keeps_master = job.torch_dtype == Some(flashover_core::TorchDtype::Float32) && is_gpu;
    let others = [
        (keeps_master, "set torch_dtype to bfloat16"),
        (setup.ranks > 1 && job.zero_stage < 2, "raise zero_stage"),
        (config.experts.is_some() && setup.ep_degree < setup.ranks, "raise ep_degree with fast_moe"),
        (is_gpu, "use more GPUs with num_processes"),
        (!job.has_eight_bit_moments(), "set optim to adamw_8bit"),
        (config.adapter.is_none(), "set peft_method to lora"),
        (config.adapter.is_some() && job.bnb_qlora.is_none() && config.quantization.is_none(), "set bnb_qlora to nf4"),
        (true, "train fewer layers with trainable_layers"),
        (job.memory_limit_gib.is_some() || !is_gpu, "raise memory_limit_gib"),
    ];
    let all = shrinks_activations.into_iter().filter(|_| has_room_for_weights).chain(others);
    all.filter_map(|(helps, remedy)| helps.then_some(remedy)).collect()
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [peak, capacity, resident] = [self.peak, self.capacity, self.resident].map(|bytes| bytes as f64 / GIB);
        write!(
            formatter,
            "it needs about {peak:.1} GiB of the {capacity:.1} GiB allowed, {resident:.1} of them for weights, \
             gradients and optimizer state, with passes of up to {} tokens and {} layers recomputed",
            self.largest_pass, self.recomputed_layers
        )
    }
}
