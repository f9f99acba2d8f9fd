//! Estimates what a rank sends to the others.

use std::fmt;

use flashover_core::Setup;
use flashover_model::{LoadOptions, Work};

use crate::memory::{GIB, Habits};

/// The bytes that one rank sends in one step, with ring collectives and even routing. It receives as many.
#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub(super) gradients: f64,
    /// The weights that are gathered while layers compute, and those that are shared after the update.
    pub(super) weights: [f64; 2],
    /// The tokens that go to their experts, and those that ranks which share a batch exchange.
    pub(super) tokens: [f64; 2],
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
        let (value, mut traffic) = (Habits::of(setup).compute.bytes(), Self::default());
        for spec in config.parameters() {
            let (role, is_trainable) = (spec.role(), spec.is_trainable(options.trainable_layers.as_ref()));
            let of_others =
                sharding.held(role, spec.padded_count(), 0).len() as f64 * (1.0 - 1.0 / sharding.replicas(role) as f64);
            let bytes =
                of_others * setup.packed_bits(&spec).filter(|_| !is_trainable).map_or(value as f64, |bits| bits / 8.0);
            if spec.is_divided(sharding) {
                traffic.weights[0] += bytes * (2 * rounds) as f64;
            } else if is_trainable && sharding.divides_state(role) {
                traffic.weights[1] += bytes;
            }
            // An all-reduce is a reduce-scatter and an all-gather.
            let reductions =
                if sharding.divides_gradient(role) { rounds } else { 2 - usize::from(sharding.divides_state(role)) };
            traffic.gradients += if is_trainable { bytes * reductions as f64 } else { 0.0 };
        }
        let directions = 2.0 + recomputed_layers as f64 / config.layer_count() as f64;
        if let Some(experts) = &config.experts {
            let copies = (sharding.ep_degree() - 1) as f64 * experts.chance_of_visiting(sharding.ep_degree());
            // Hidden states go out and come back in each direction, and logits or their gradient go one way.
            let per_direction = 2 * value * experts.width + size_of::<f32>() * experts.count;
            traffic.tokens[0] = copies * (tokens * per_direction * config.sparse_layer_count()) as f64 * directions;
        }
        let mixed = (tokens * value * Work::of(config, options, 1.0).mixed_columns) as f64;
        traffic.tokens[1] = mixed * (1.0 - 1.0 / sharding.context_size() as f64) * directions;
        traffic
    }

    pub(crate) fn total(&self) -> f64 {
        self.gradients + self.weights.iter().chain(&self.tokens).sum::<f64>()
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [gradients, weights, tokens] =
            [self.gradients, self.weights.iter().sum(), self.tokens.iter().sum()].map(|bytes| bytes / GIB);
        write!(formatter, "{gradients:.1} GiB of gradients, {weights:.1} GiB of weights and {tokens:.1} GiB of tokens")
    }
}
