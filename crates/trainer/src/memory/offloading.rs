//! Finds what must lie on the host for a job to fit, among the placements that a plugin offers.

use flashover_core::Setup;
use flashover_data::BatchLimits;
use flashover_model::Placement;

use super::estimate::{Estimate, Habits, Rounds};
use super::extent::{Extent, Grouping};
use super::{MemoryPlan, in_gib, recomputation_choices};

/// A layer's arithmetic on this many tokens takes longer than its transfers, even in a sparse mixture.
pub(super) const AMPLE_ROUND: usize = 1 << 17;
/// Halving a round of this many passes costs about as much speed as halving the passes does.
const PASSES_IN_A_ROUND: usize = 8;
const SMALLEST_BUDGET: usize = 128;

/// Those that the job allows, from the first choice to the last resort. Without a plugin, that is the resident one.
pub(super) fn placements(setup: &Setup) -> Vec<Placement> {
    let offered = setup.offloading.as_ref().map(|offloading| offloading.placements(setup.config.layer_count()));
    offered.filter(|all| !all.is_empty()).unwrap_or_else(|| vec![Placement::default()])
}

/// What a job asks of memory, whatever is offloaded.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// The largest pass that no budget makes smaller.
    pub(super) undivided: Extent,
    /// The same of evaluation, with the most tokens that it has to fill one.
    pub(super) scored: Option<(Extent, usize)>,
    pub(super) largest_step: usize,
    pub(super) usual_step: usize,
    pub(super) recorded_budget: Option<usize>,
}

impl MemoryPlan {
    /// The fastest sizes of passes and rounds for which both memories suffice, with as little on the host as those allow.
    /// If there are none, it is the plan that comes nearest, for the refusal.
    pub(super) fn offloaded(setup: &Setup, resident: &Estimate, demand: Demand) -> Self {
        let (placements, mut nearest) = (placements(setup), None::<(_, Self)>);
        for (budget, rounds) in sizes(setup, demand) {
            let plan_for = |placement| Self::placed(setup, resident.placed(placement, rounds), budget, demand);
            let scored = demand.scored.map(|(pass, tokens)| Grouping::in_evaluation(setup).pass(pass, budget, tokens));
            let card_bytes = |plan: &Self| plan.peak().max(scored.map_or(0, |pass| plan.estimate.scoring_peak(pass)));
            let first_fitting = placements.iter().map(plan_for).find(|plan| card_bytes(plan) <= resident.capacity);
            let plan = first_fitting.unwrap_or_else(|| plan_for(&placements[placements.len() - 1]));
            let lack = (card_bytes(&plan).saturating_sub(resident.capacity), plan.host_peak());
            if lack.0 == 0 && plan.fits() {
                return plan;
            } else if nearest.as_ref().is_none_or(|(least, _)| lack < *least) {
                nearest = Some((lack, plan));
            }
        }
        nearest.expect("there is a size").1
    }

    /// The most that fit, for a step of so many `tokens` on a rank. They take no more of the host than was planned, since
    /// the copy of a checkpoint may have the rest.
    pub(super) fn batches_in_a_round(&self, pass: Extent, tokens: usize) -> Option<usize> {
        let (layers, on_host) = (self.recomputed_layers, self.host_peak());
        let fits = |rounds: &Rounds| {
            let estimate = self.estimate.placed(&self.estimate.placement, *rounds);
            estimate.fits(pass, layers) && (rounds.tokens == 0 || estimate.host_peak(pass, layers) <= on_host)
        };
        let parts = halving(AMPLE_ROUND).chain([0]).map(|tokens| Rounds { tokens, cover_a_step: false });
        let rounds = [Rounds { tokens, cover_a_step: true }].into_iter().chain(parts).find(fits)?;
        Some(if rounds.cover_a_step { usize::MAX } else { (rounds.tokens / pass.tokens.max(1)).max(1) })
    }

    fn placed(setup: &Setup, estimate: Estimate, budget: usize, demand: Demand) -> Self {
        let (grouping, mut choices) = (Grouping::in_training(setup), recomputation_choices(setup, &estimate));
        let (pass, most) = (grouping.pass(demand.undivided, budget, demand.largest_step), *choices.end());
        // A round's activations take far more room than a layer that stays would.
        let may_keep = !estimate.placement.streams_layers() && estimate.peak(pass, most) <= estimate.capacity;
        let fewest = may_keep.then(|| choices.find(|&layers| estimate.peak(pass, layers) <= estimate.capacity));
        Self {
            limits: BatchLimits::new(budget, grouping.keeps_micro_batches),
            recomputed_layers: fewest.flatten().unwrap_or(most),
            largest_pass: pass.tokens,
            largest_step: demand.largest_step,
            longest_sequence: demand.undivided.longest,
            estimate,
        }
    }
}

fn halving(most: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(most), |&size| Some(size / 2).filter(|&half| half >= SMALLEST_BUDGET))
}

/// Token budgets with their rounds, fastest first. A resumed run's budget goes before all others.
fn sizes(setup: &Setup, Demand { largest_step, usual_step, recorded_budget, .. }: Demand) -> Vec<(usize, Rounds)> {
    let budgets = match setup.job.token_budget {
        Some(budget) => vec![budget],
        None => recorded_budget.into_iter().chain(halving(Habits::of(setup).ample_tokens)).collect(),
    };
    // With examples of uneven length, nearly all steps are far smaller than the largest that there could be.
    let usual = largest_step.min(usual_step.saturating_add(usual_step / 4));
    let parts =
        halving(AMPLE_ROUND).filter(|&tokens| tokens < usual).map(|tokens| Rounds { tokens, cover_a_step: false });
    let rounds = parts.chain([Rounds { tokens: usual, cover_a_step: true }]);
    let mut sizes = Vec::from_iter(rounds.flat_map(|rounds| budgets.iter().map(move |&budget| (budget, rounds))));
    let slowness = |budget: usize, Rounds { tokens, .. }| {
        AMPLE_ROUND / budget.max(1) + PASSES_IN_A_ROUND * AMPLE_ROUND / tokens.clamp(1, AMPLE_ROUND)
    };
    sizes.sort_by_key(|&(budget, rounds)| (recorded_budget.is_some_and(|it| it != budget), slowness(budget, rounds)));
    sizes
}

/// What lies on the host, as the end of a plan's line.
pub(super) fn describe(estimate: &Estimate, host_peak: usize) -> String {
    let Estimate { placement: Placement { layers, .. }, rounds, host, .. } = estimate;
    let counts = [
        ("optimizer state", layers.iter().filter(|layer| layer.state).count()),
        ("weights", layers.iter().filter(|layer| layer.weights).count()),
        ("gradients", layers.iter().filter(|layer| layer.gradients).count()),
        ("inputs", layers.iter().filter(|layer| layer.inputs).count()),
    ];
    let held = counts.iter().filter(|(_, count)| *count > 0).map(|(kind, count)| format!("{count} layers' {kind}"));
    let rounds = match rounds.tokens {
        0 => String::new(),
        tokens => format!("; up to {tokens} tokens go through a layer together"),
    };
    let [needed, allowed] = [host_peak, host.allowed].map(in_gib);
    format!(
        "; offloading needs about {needed:.1} GiB of the {allowed:.1} GiB allowed on the host, for {}{rounds}",
        Vec::from_iter(held).join(", ")
    )
}
