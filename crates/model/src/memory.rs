//! Estimates, from the config alone, what a training pass needs beyond weights, gradients and optimizer state.

use flashover_slots::{Footprint, Hardware, HeadSizes, Slots};

use crate::blocks::Sizing;
use crate::blueprint::Layer;
use crate::config::Config;
use crate::options::LoadOptions;
use crate::placement::Placement;
use crate::spec::Part;

/// The peak memory of a training pass, as a function of its size. Each block counts the tensors between its slots, and
/// asks each slot for the rest.
#[derive(Clone, Debug)]
pub struct ActivationMemory {
    /// From the lowest trainable layer up.
    layers: Vec<LayerMemory>,
    /// Those below it, which only run forward.
    frozen_layers: Vec<LayerMemory>,
    /// Bytes for each token of one `[T, H]` tensor.
    stream: usize,
    /// Bytes for each token that last through a pass, whatever is recomputed.
    lasting: usize,
    head: Footprint,
}

#[derive(Clone, Debug)]
struct LayerMemory {
    /// Bytes for each token, from the forward pass to the backward.
    kept: usize,
    /// Its parts, which run one at a time.
    parts: Vec<Footprint>,
    built: usize,
}

/// Batches that go through one layer before the next.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    /// Of the largest batch, padding included.
    pub pass_tokens: usize,
    /// Of all of them.
    pub tokens: usize,
    /// The longest sequence's.
    pub longest: usize,
}

/// The tensors of `[T, H]` that a waiting batch has beside what it keeps: the stream or its gradient, and two inputs that
/// arrive or leave.
const WAITING_STREAMS: usize = 4;

impl ActivationMemory {
    /// For a model that will be loaded with `options` and given `slots`.
    pub fn new(config: &Config, slots: &Slots, options: &LoadOptions, hardware: Hardware) -> Self {
        let mut trained = config.parameters();
        trained.retain(|spec| spec.is_trainable(options.trainable_layers.as_ref()));
        let lowest = trained.first().and_then(|spec| spec.layer.or(spec.is_below_layers.then_some(0)));
        let lowest = lowest.unwrap_or(usize::MAX);
        let changes_tokens = trained.iter().any(|spec| spec.changes_a_token_matrix());
        let trains_head = changes_tokens || trained.iter().any(|spec| spec.has_a_row_per_token());
        let (value, vocabulary) = (hardware.compute.bytes(), config.padded_vocabulary());
        let (ep_degree, sparse_layers) = (options.sharding.ep_degree(), config.sparse_layer_count());
        let trains_experts =
            trained.iter().any(|spec| spec.is_expert() && !matches!(spec.part, Some(Part::A | Part::B)));
        let (sizing, stream) = (
            Sizing {
                slots,
                hardware,
                value,
                ep_degree,
                context_size: options.sharding.context_size(),
                sparse_layers,
                trains_experts,
            },
            value * config.hidden,
        );
        let head = HeadSizes::new(vocabulary, config.hidden, trains_head, config.needs_float32());
        // A frozen matrix with trained rows or factors has a whole gradient for a moment.
        let whole_gradient = usize::from(changes_tokens) * value * vocabulary * config.hidden;
        let mut head = slots.head.memory(hardware, head);
        (head.scratch, head.fixed) = (head.scratch + stream, head.fixed + whole_gradient);
        // Each loan has a gradient, and the entry's norm keeps one tensor.
        let loans: usize = config.blueprint.blocks().map(|block| 2 * value * block.lent_columns()).sum();
        let entry = config.blueprint.entry.iter().flat_map(|entry| entry.memory(&sizing));
        let lasting = stream + loans + entry.map(|part| part.kept).sum::<usize>();
        let layers = || config.blueprint.layers.iter().map(|layer| LayerMemory::new(layer, &sizing, stream));
        Self {
            layers: layers().skip(lowest).collect(),
            frozen_layers: layers().take(lowest).collect(),
            stream,
            lasting,
            head,
        }
    }

    /// With weights of so many bytes that are built for a moment within any layer, as packed ones are.
    pub fn building(mut self, bytes: usize) -> Self {
        self.layers.iter_mut().chain(&mut self.frozen_layers).for_each(|layer| layer.built = bytes);
        self
    }

    /// How many layers have a backward pass, and so could be recomputed.
    pub fn recomputable_layers(&self) -> usize {
        self.layers.len()
    }

    /// The bytes for each token that a recomputed layer keeps.
    pub fn input_bytes(&self) -> usize {
        self.stream
    }

    /// The peak during each layer's backward pass, from the lowest up, and last during the head's. The first
    /// `recomputed_layers` that have one keep only their inputs, and none of those that `placement` has on the host. No
    /// peak falls as the round grows.
    pub fn peaks(&self, round: Round, recomputed_layers: usize, placement: &Placement) -> Vec<usize> {
        let Round { pass_tokens, tokens, longest } = round;
        let (others, first) = (tokens - pass_tokens, self.frozen_layers.len());
        let in_transit =
            if placement.layers.iter().any(|layer| layer.inputs) { 2 * self.stream * pass_tokens } else { 0 };
        let mut below = self.lasting * tokens + WAITING_STREAMS * self.stream * others + in_transit;
        let mut peaks =
            Vec::from_iter(self.frozen_layers.iter().map(|it| below + it.bytes_forward(pass_tokens, longest)));
        for (index, layer) in self.layers.iter().enumerate() {
            // A layer's peak is at the start of its backward pass, above all below it.
            let is_recomputed = index < recomputed_layers;
            peaks.push(below + layer.bytes(pass_tokens, longest) + if is_recomputed { 0 } else { layer.kept * others });
            below += match is_recomputed {
                true if placement.of(Some(first + index)).inputs => 0,
                true => self.stream * tokens,
                false => layer.kept * tokens,
            };
        }
        peaks.push(below + self.head.while_running(pass_tokens, longest));
        peaks
    }

    /// A bound on the peak of a round without gradients: training any one layer holds more.
    pub fn scoring_bytes(&self, Round { pass_tokens, tokens, longest }: Round) -> usize {
        let layers = self.frozen_layers.iter().chain(&self.layers).map(|layer| layer.bytes(pass_tokens, longest));
        let waiting = self.lasting * tokens + 2 * self.stream * (tokens - pass_tokens);
        waiting + layers.fold(self.head.while_running(pass_tokens, longest), usize::max)
    }
}

impl LayerMemory {
    fn new(layer: &Layer, sizing: &Sizing, stream: usize) -> Self {
        let parts = layer.0.iter().flat_map(|it| [vec![it.norm.memory(sizing)], it.block.memory(sizing)].concat());
        let mut parts: Vec<_> = parts.collect();
        // The gradients of the residual stream and of the branch are alive throughout.
        parts.iter_mut().for_each(|part| part.scratch += 2 * stream);
        Self { kept: parts.iter().map(|part| part.kept).sum(), parts, built: 0 }
    }

    fn bytes(&self, tokens: usize, longest: usize) -> usize {
        self.kept * tokens + self.bytes_forward(tokens, longest)
    }

    /// The same if it keeps nothing.
    fn bytes_forward(&self, tokens: usize, longest: usize) -> usize {
        self.built + self.parts.iter().map(|part| part.while_running(tokens, longest)).max().unwrap_or(0)
    }
}
