//! Estimates how long a step takes on a GPU.
//!
//! The shares and sizes here are a least-squares fit to the speeds of the benchmark's shapes on one H100, which
//! `tests/benchmark_speeds.json` records. Those of the links are assumed.

use flashover_core::Setup;
use flashover_model::{LoadOptions, Work};

use super::{Card, Traffic};
use crate::memory::{GPUS_IN_A_MACHINE, MemoryPlan, Workload};

/// The shares of the card's stated rate that matrix products, attention and the scans reach.
const PRODUCT_SHARE: f64 = 0.68;
const ATTENTION_SHARE: f64 = 0.40;
const SCAN_SHARE: f64 = 0.038;
/// Pythia's products each run as three, and its attention not on the tensor cores.
const FLOAT32_SLOWDOWN: f64 = 5.0;
/// What crosses the card's memory: in a layer's other kernels for each value of the hidden state, in a pass for each
/// weight, and in the update for each weight that trains.
const BYTES_OF_A_VALUE: f64 = 220.0;
const BYTES_OF_A_WEIGHT: f64 = 6.0;
const BYTES_OF_AN_UPDATE: f64 = 16.0;
/// The bytes a second that each GPU can send to other machines, with 400 Gbit/s of its own.
const NETWORK: f64 = 40e9;
/// The share of a step's arithmetic that collectives can hide behind.
const HIDING_SHARE: f64 = 0.8;
/// The share of a hidden collective's time that the arithmetic still loses, since NCCL takes some of its processors.
const CONTENTION: f64 = 0.3;
/// Sending tokens to their experts adds this share to a step's arithmetic, even with an instant network.
const DISPATCH_SHARE: f64 = 0.1;

/// A step of the usual size.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    pub(crate) seconds: f64,
    /// Of each rank.
    pub(crate) traffic: Traffic,
}

impl Pace {
    pub(crate) fn of(setup: &Setup, options: &LoadOptions, plan: &MemoryPlan, workload: &Workload, card: Card) -> Self {
        let (config, sharding, tokens) = (&setup.config, options.sharding, workload.usual_step(setup));
        let ([passes, rounds], layers) =
            (plan.passes_and_rounds(setup, workload, tokens as usize), config.layer_count() as f64);
        let (work, again) =
            (Work::of(config, options, workload.context_length(setup)), plan.recomputed_layers as f64 / layers);
        // An objective first scores the step with the model, or its teacher, and with any reference.
        let again = again + setup.objective.as_ref().map_or(0.0, |it| 1.0 + f64::from(it.needs_reference()));
        // The backward pass stops at the lowest layer that trains.
        let runs = 1.0 + 2.0 * plan.layers_run_backward() as f64 / layers + again;
        let products = work.products * (1.0 + again) + work.backward_products + work.head * workload.target_share();
        let multiply_adds =
            products / PRODUCT_SHARE + runs * (work.attention / ATTENTION_SHARE + work.recurrent / SCAN_SHARE);
        let mut bytes = tokens * runs / 3.0 * layers * config.hidden as f64 * BYTES_OF_A_VALUE;
        for spec in config.parameters() {
            let (role, length) = (spec.role(), spec.padded_count());
            let updated = sharding.updated(role, length, 0).len()
                * usize::from(spec.is_trainable(options.trainable_layers.as_ref()));
            bytes += (passes * sharding.held(role, length, 0).len()) as f64 * BYTES_OF_A_WEIGHT
                + updated as f64 * BYTES_OF_AN_UPDATE;
        }
        let slowdown = if config.needs_float32() { FLOAT32_SLOWDOWN } else { 1.0 };
        let compute = slowdown * (2.0 * tokens * multiply_adds / card.flops + bytes / card.bandwidth);

        let traffic = Traffic::of(setup, options, tokens as usize, rounds, plan.recomputed_layers);
        // A ring crosses the network once for each machine, on all of its GPUs' ports. An all-to-all sends most bytes there.
        let is_spread = |ranks: usize| ranks > GPUS_IN_A_MACHINE;
        let ring = if is_spread(sharding.ranks()) {
            card.link.min(NETWORK * (GPUS_IN_A_MACHINE / sharding.ep_degree()).max(1) as f64)
        } else {
            card.link
        };
        let among = |ranks: usize| if is_spread(ranks) { card.link.min(NETWORK) } else { card.link };
        let [fetched, awaited] = plan.fetched_in_a_step(rounds).map(|bytes| bytes as f64 / card.bus);
        let beside_layers = (traffic.gradients + traffic.weights[0]) / ring;
        // Tokens that travel in the group of all ranks queue behind its other collectives.
        let is_in_the_way = [sharding.ep_degree(), sharding.context_size()].contains(&sharding.ranks());
        let queued = if is_in_the_way { beside_layers } else { CONTENTION * beside_layers };
        let overlapped = fetched.max(beside_layers - queued);
        let dispatch = if sharding.ep_degree() > 1 { DISPATCH_SHARE * compute } else { 0.0 };
        // The experts' tokens count in full, since their halves overlap only in the largest passes.
        let exposed = awaited
            + queued
            + traffic.weights[1] / ring
            + traffic.tokens[0] / among(sharding.ep_degree())
            + traffic.tokens[1] / among(sharding.context_size());
        Self { seconds: compute + dispatch + exposed + (overlapped - HIDING_SHARE * compute).max(0.0), traffic }
    }
}
