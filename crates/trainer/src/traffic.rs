//! Estimates what a rank sends to the others.

use std::fmt;

use flashover_core::Setup;
use flashover_model::LoadOptions;

use crate::memory::{GIB, Habits};

/// The bytes that one rank sends in one step, with ring collectives and even routing. It receives as many.
pub(crate) struct Traffic {
    gradients: f64,
    weights: f64,
    tokens: f64,
}

impl Traffic {
    /// For a rank that runs `tokens` in so many `rounds`, each of one pass unless layers are offloaded.
    pub(crate) fn of(
        setup: &Setup,
        options: &LoadOptions,
        tokens: usize,
        rounds: usize,
        recomputed_layers: usize,
    ) -> Self {
        let (Setup { config, .. }, sharding) = (setup, options.sharding);
        let (value, mut traffic) =
            (Habits::of(setup).compute.bytes(), Self { gradients: 0.0, weights: 0.0, tokens: 0.0 });
        for spec in config.parameters().iter().filter(|spec| spec.is_trainable(options.trainable_layers.as_ref())) {
            let (role, replicas) = (spec.role(), sharding.replicas(spec.role()) as f64);
            let of_others = (value * sharding.held(role, spec.padded_count(), 0).len()) as f64 * (1.0 - 1.0 / replicas);
            // An all-reduce is a reduce-scatter and an all-gather.
            let reductions =
                if sharding.divides_gradient(role) { rounds } else { 2 - usize::from(sharding.divides_state(role)) };
            traffic.gradients += of_others * reductions as f64;
            traffic.weights += if sharding.divides_state(role) { of_others } else { 0.0 };
        }
        if let Some(experts) = &config.experts {
            let copies = (sharding.ep_degree() - 1) as f64 * experts.chance_of_visiting(sharding.ep_degree());
            // Hidden states go out and come back in each direction, and logits or their gradient go one way.
            let per_direction = 2 * value * experts.width + size_of::<f32>() * experts.count;
            let directions = 2 * config.sparse_layer_count() + recomputed_layers.min(config.sparse_layer_count());
            traffic.tokens = copies * (tokens * per_direction * directions) as f64;
        }
        traffic
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [gradients, weights, tokens] = [self.gradients, self.weights, self.tokens].map(|bytes| bytes / GIB);
        write!(formatter, "{gradients:.1} GiB of gradients, {weights:.1} GiB of weights and {tokens:.1} GiB of tokens")
    }
}
