//! Chooses how the ranks divide a model, where the job leaves that open.

mod cards;
mod pace;
mod traffic;

use anyhow::Result;
use flashover_core::Setup;
use flashover_data::ValidationSet;
use flashover_distributed::Sharding;
use flashover_model::LoadOptions;

pub use self::cards::Card;
pub(crate) use self::pace::Pace;
pub(crate) use self::traffic::Traffic;
use crate::memory::{MemoryPlan, ScoringPlan, Workload};

/// The estimates cannot tell layouts apart that are closer than this, so the simpler one is taken.
const NOTICEABLE: f64 = 1.05;

/// A way to run a job, which may not fit.
pub(crate) struct Layout {
    pub(crate) sharding: Sharding,
    pub(crate) plan: MemoryPlan,
    pub(crate) pace: Pace,
    pub(crate) fits: bool,
}

/// Those that the job allows, from the simplest to the most divided.
pub(crate) fn candidates(setup: &Setup) -> Result<Vec<Sharding>> {
    let experts = setup.config.experts.map_or(1, |experts| experts.count);
    let divides = |degree: &usize| setup.ranks.is_multiple_of(*degree) && experts.is_multiple_of(*degree);
    let degrees =
        if setup.is_ep_degree_open { (1..=setup.ranks).filter(divides).collect() } else { vec![setup.ep_degree] };
    let stages =
        setup.job.zero_stage.map_or_else(|| (2..=2 + u8::from(setup.ranks > 1)).collect(), |stage| vec![stage]);
    let all =
        stages.iter().flat_map(|&stage| degrees.iter().map(move |&degree| Sharding::new(setup.ranks, degree, stage)));
    all.map(|sharding| sharding?.with_context_size(setup.context_size)).collect()
}

impl Layout {
    /// The fastest on that `card` of those that fit, without offloading if any does; on the CPU, the simplest. If none fits,
    /// it is the one that comes nearest. All ranks call it, and get the same.
    pub(crate) fn best(setup: &Setup, options: &LoadOptions, workload: &Workload, card: Card) -> Result<Self> {
        let try_out = |sharding| {
            let mut options = options.clone();
            options.sharding = sharding;
            let plan = MemoryPlan::tentative(setup, &options, workload)?;
            let (pace, fits) =
                (Pace::of(setup, &options, &plan, workload, card), plan.require_fit(setup, workload).is_ok());
            anyhow::Ok(Self { sharding, plan, pace, fits })
        };
        let cost = |layout: &Self| match layout.fits {
            true if setup.is_for_a_gpu() => layout.pace.seconds,
            true => 1.0 + layout.plan.host_peak() as f64,
            false => (layout.plan.peak() + layout.plan.host_peak()) as f64,
        };
        let mut all = candidates(setup)?.into_iter().map(try_out).collect::<Result<Vec<_>>>()?;
        let standing = |layout: &Self| (layout.fits, layout.fits && layout.plan.is_resident());
        let highest = all.iter().map(standing).max();
        all.retain(|layout| Some(standing(layout)) == highest);
        // A resumed run ends on the same bits only in the same layout.
        if let Some(at) = all.iter().position(|layout| layout.fits && workload.ran_in(layout.sharding)) {
            return Ok(all.swap_remove(at));
        }
        let least = all.iter().map(cost).fold(f64::INFINITY, f64::min);
        Ok(all.swap_remove(all.iter().position(|layout| cost(layout) <= NOTICEABLE * least).unwrap_or(0)))
    }
}

/// `options` with the layout that a run takes, which it logs if there was a choice.
pub(crate) fn for_training(setup: &Setup, options: &LoadOptions, workload: &Workload) -> Result<LoadOptions> {
    let mut options = options.clone();
    if candidates(setup)?.len() > 1 {
        let card = Card::ALL[options.world.on_leader(|| Ok(Card::index_of(setup.device)))?];
        options.sharding = Layout::best(setup, &options, workload, card)?.sharding;
        tracing::info!("layout: {}; to choose another, set zero_stage and fast_moe", describe(options.sharding));
    }
    Ok(options)
}

/// The same for a model that does not train: the simplest that holds it, or else the most divided.
pub(crate) fn for_scoring(setup: &Setup, options: &LoadOptions, sets: &[ValidationSet]) -> Result<LoadOptions> {
    let (mut options, candidates) = (options.clone(), candidates(setup)?);
    for &sharding in &candidates {
        options.sharding = sharding;
        if candidates.len() == 1 || ScoringPlan::is_ample(setup, &options, sets)? {
            break;
        }
    }
    Ok(options)
}

pub(crate) fn describe(sharding: Sharding) -> String {
    let divided =
        [("expert", sharding.ep_degree()), ("context", sharding.context_size())].into_iter().filter(|it| it.1 > 1);
    divided.fold(format!("ZeRO stage {}", sharding.zero_stage()), |text, (kind, ranks)| {
        format!("{text}, {kind} parallelism over {ranks}")
    })
}
