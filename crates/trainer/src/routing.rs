//! How a run's routers have loaded their experts, and whether that has collapsed.

use serde::{Deserialize, Serialize};

/// A run keeps about so many snapshots, evenly spread.
const SNAPSHOTS: usize = 16;
/// With fewer choices for each expert, chance alone would leave many idle.
const FEWEST_CHOICES: u64 = 16;
/// One unusual batch is no collapse.
const JUDGED_TOGETHER: usize = 3;

/// The routing of one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) step: usize,
    /// `[sparse layers, experts]`: the tokens that each took.
    pub(crate) load: Vec<Vec<u64>>,
}

/// The first step's is the base model's, since no update has come before it.
pub(crate) fn is_snapshot_due(step: usize, total: usize) -> bool {
    step == 1 || step * SNAPSHOTS / total > (step - 1) * SNAPSHOTS / total
}

/// Adds to `history`, and warns if the routing has collapsed since the last snapshot.
pub(crate) fn note(history: &mut Vec<Snapshot>, snapshot: Snapshot) {
    let had_collapsed = collapse(history).is_some();
    // A run that was made longer thins out its earlier ones.
    if history.len() >= 2 * SNAPSHOTS {
        *history = std::mem::take(history).into_iter().step_by(2).collect();
    }
    history.push(snapshot);
    collapse(history).filter(|_| !had_collapsed).into_iter().for_each(|words| tracing::warn!("{words}"));
}

/// In words, if any layer uses fewer than half as many experts as it did at first, over the last snapshots together.
pub(crate) fn collapse(history: &[Snapshot]) -> Option<String> {
    let (first, later) = history.split_first()?;
    let [earlier @ .., last] = later.last_chunk::<JUDGED_TOGETHER>()?;
    let mut last = last.clone();
    for snapshot in earlier {
        last.load.iter_mut().flatten().zip(snapshot.load.iter().flatten()).for_each(|(sum, tokens)| *sum += tokens);
    }
    let is_telling = |load: &[u64]| load.iter().sum::<u64>() >= FEWEST_CHOICES * load.len() as u64;
    let layers =
        first.load.iter().zip(&last.load).enumerate().filter(|(_, (then, now))| is_telling(then) && is_telling(now));
    let used = layers.map(|(layer, (then, now))| (layer, experts_in_use(then), experts_in_use(now)));
    let collapsed = Vec::from_iter(used.filter(|(_, then, now)| 2.0 * now < *then));
    let &(layer, then, now) = collapsed.iter().min_by(|one, other| (one.2 / one.1).total_cmp(&(other.2 / other.1)))?;
    Some(format!(
        "The routing has collapsed in {} of {} MoE layers by step {}. In MoE layer {layer} the tokens go to about {now:.0} \
         of {} experts, where they went to {then:.0} at step {}, and {} get none. Lower learning_rate, set \
         router_aux_loss_coef, or leave the routers out of what trains.",
        collapsed.len(),
        last.load.len(),
        last.step,
        last.load[layer].len(),
        first.step,
        last.load[layer].iter().filter(|&&tokens| tokens == 0).count()
    ))
}

/// How many experts with even loads would have the same entropy.
fn experts_in_use(load: &[u64]) -> f64 {
    let all = load.iter().sum::<u64>() as f64;
    let shares = load.iter().filter(|&&tokens| tokens > 0).map(|&tokens| tokens as f64 / all);
    shares.map(|share| -share * share.ln()).sum::<f64>().exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_layer_that_has_lost_most_of_its_experts_has_collapsed() {
        let after = |first: [u64; 8], last: [u64; 8]| {
            collapse(
                &[(1, first), (7, last), (8, last), (9, last)]
                    .map(|(step, load)| Snapshot { step, load: vec![vec![50; 8], load.into()] }),
            )
        };
        let narrow = [0, 200, 0, 0, 200, 0, 0, 0];
        let words = after([50; 8], narrow).unwrap();
        for part in
            ["1 of 2 MoE layers by step 9", "layer 1 the tokens go to about 2 of 8", "8 at step 1, and 6 get none"]
        {
            assert!(words.contains(part), "{words}");
        }
        for (first, last) in
            [(narrow, narrow), ([50; 8], [90, 80, 70, 60, 50, 40, 0, 0]), ([1; 8], [8, 0, 0, 0, 0, 0, 0, 0])]
        {
            assert_eq!(after(first, last), None);
        }
    }
}
