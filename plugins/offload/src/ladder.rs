//! The order in which a model's tensors leave the card.

use flashover_core::Offloading;
use flashover_model::{OnHost, Placement};

/// Starts with nothing on the host, and adds one layer's tensors of one kind at a time.
///
/// 1. The optimizer's state goes first, since only the update needs it.
/// 2. Then go the weights, from the top down, so that a step starts on layers that are at hand.
/// 3. Gradients and kept inputs go last, since on the card they share their room: inputs are freed as gradients come. The
///    top layers' gradients and the lowest layers' inputs wait longest for their next use.
pub(crate) struct Ladder;

/// Only the last of those.
pub(crate) struct Everything;

impl Offloading for Ladder {
    fn placements(&self, layers: usize) -> Vec<Placement> {
        let mut rungs = vec![Placement::default()];
        rungs[0].layers = vec![OnHost::default(); layers];
        let mut climb = |change: &dyn Fn(&mut Placement)| {
            let mut next = rungs[rungs.len() - 1].clone();
            change(&mut next);
            rungs.push(next);
        };
        (0..layers).for_each(|layer| climb(&|it| it.layers[layer].state = true));
        climb(&|it| it.other_state = true);
        (0..layers).rev().for_each(|layer| climb(&|it| it.layers[layer].weights = true));
        for (low, high) in (0..layers).zip((0..layers).rev()) {
            climb(&|it| (it.layers[low].inputs, it.layers[high].gradients) = (true, true));
        }
        rungs
    }
}

impl Offloading for Everything {
    fn placements(&self, layers: usize) -> Vec<Placement> {
        Vec::from_iter(Ladder.placements(layers).pop())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ladder_runs_from_nothing_to_everything_and_streams_layers_only_after_all_state_has_gone() {
        let rungs = Ladder.placements(3);
        let has_all = |it: &OnHost| it.weights && it.gradients && it.state && it.inputs;
        assert!(rungs[0].is_resident() && !rungs[1].is_resident());
        assert!(Everything.placements(3)[0].layers.iter().all(has_all));
        for rung in rungs.iter().filter(|rung| rung.streams_layers()) {
            assert!(rung.other_state && rung.layers.iter().all(|layer| layer.state), "{rung:?}");
        }
    }
}
