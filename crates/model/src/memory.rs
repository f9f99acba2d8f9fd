//! Estimates, from the config alone, what a training pass needs beyond weights, gradients and optimizer state.

use flashover_slots::{ExpertSizes, Footprint, Hardware, HeadSizes, Heads, Slots};

use crate::config::{Config, ExpertsConfig, LayerConfig};
use crate::model::LoadOptions;

const FLOAT: usize = size_of::<f32>();

/// The peak memory of a training pass, as a function of its size. The model counts the tensors between its slots, and
/// asks each slot for the rest.
#[derive(Clone, Debug)]
pub struct ActivationMemory {
    /// From the lowest trainable layer up.
    layers: Vec<LayerMemory>,
    /// Those below it, which only run forward.
    frozen_layers: Vec<LayerMemory>,
    /// Bytes for each token of one `[T, H]` tensor.
    stream: usize,
    head: Footprint,
}

#[derive(Clone, Debug)]
struct LayerMemory {
    /// Bytes for each token, from the forward pass to the backward.
    kept: usize,
    /// Its parts, which run one at a time.
    parts: Vec<Footprint>,
}

/// `slot` with what the model holds around it: bytes for each token that are kept and that are not, and fixed bytes.
fn beside(mut slot: Footprint, kept: usize, scratch: usize, fixed: usize) -> Footprint {
    slot.kept += kept;
    slot.scratch += scratch;
    slot.fixed += fixed;
    slot
}

impl ActivationMemory {
    /// For a model that will be loaded with `options` and given `slots`.
    pub fn new(config: &Config, slots: &Slots, options: &LoadOptions, hardware: Hardware) -> Self {
        let mut trained = config.parameters();
        trained.retain(|spec| spec.is_trainable(options.trainable_layers.as_ref()));
        let lowest = trained.first().map_or(usize::MAX, |spec| spec.layer.unwrap_or(0));
        let changes_tokens = trained.iter().any(|spec| spec.changes_a_token_matrix());
        let trains_head = changes_tokens || trained.iter().any(|spec| spec.has_a_row_per_token());
        let (value, vocabulary) = (hardware.compute.bytes(), config.padded_vocabulary());
        let sizes = Sizes { config, slots, hardware, ep_degree: options.sharding.ep_degree(), value };
        let head = HeadSizes::new(vocabulary, config.hidden, trains_head, config.needs_float32());
        // A frozen matrix with trained rows or factors has a whole gradient for a moment.
        let whole_gradient = usize::from(changes_tokens) * value * vocabulary * config.hidden;
        Self {
            layers: config.layers.iter().skip(lowest).map(|layer| sizes.layer(layer)).collect(),
            frozen_layers: config.layers.iter().take(lowest).map(|layer| sizes.layer(layer)).collect(),
            stream: value * config.hidden,
            head: beside(slots.head.memory(hardware, head), 0, value * config.hidden, whole_gradient),
        }
    }

    /// How many layers have a backward pass, and so could be recomputed.
    pub fn recomputable_layers(&self) -> usize {
        self.layers.len()
    }

    /// The peak for a pass of `tokens`, padding included, whose longest sequence has `longest`. It never falls as
    /// `tokens` rises.
    pub fn bytes(&self, tokens: usize, longest: usize, recomputed_layers: usize) -> usize {
        // The entry's norm keeps one tensor. A layer's peak is at the start of its backward pass, above all below it.
        let (mut below, mut peak) = (self.stream * tokens, 0);
        for (index, layer) in self.layers.iter().enumerate() {
            peak = peak.max(below + layer.bytes(tokens, longest));
            below += tokens * if index < recomputed_layers { self.stream } else { layer.kept };
        }
        peak.max(below + self.head.while_running(tokens, longest))
    }

    /// A bound on the peak of a pass without gradients: training any one layer holds more.
    pub fn scoring_bytes(&self, tokens: usize, longest: usize) -> usize {
        let layers = self.frozen_layers.iter().chain(&self.layers).map(|layer| layer.bytes(tokens, longest));
        self.stream * tokens + layers.fold(self.head.while_running(tokens, longest), usize::max)
    }
}

impl LayerMemory {
    fn bytes(&self, tokens: usize, longest: usize) -> usize {
        self.kept * tokens + self.parts.iter().map(|part| part.while_running(tokens, longest)).max().unwrap_or(0)
    }
}

impl ExpertsConfig {
    /// The chance that a token has an expert on one given rank of `ep_degree`, if the routing is even.
    pub fn chance_of_visiting(&self, ep_degree: usize) -> f64 {
        let elsewhere = self.count - self.count / ep_degree;
        let misses =
            (0..self.top_k).map(|choice| elsewhere.saturating_sub(choice) as f64 / (self.count - choice) as f64);
        1.0 - misses.product::<f64>()
    }
}

struct Sizes<'a> {
    config: &'a Config,
    slots: &'a Slots,
    ep_degree: usize,
    /// The bytes of one activation.
    value: usize,
    hardware: Hardware,
}

impl Sizes<'_> {
    fn layer(&self, layer: &LayerConfig) -> LayerMemory {
        let Config { hidden, intermediate, .. } = *self.config;
        // Each of the two norms keeps its input, and the projection after it keeps its output.
        let norm = beside(self.slots.norm.memory(self.hardware, hidden), 2 * self.value * hidden, 0, 0);
        let mut parts = [[norm; 2], self.attention()].concat();
        match (&self.config.openmoe, layer.sparse) {
            (Some(settings), is_sparse) => {
                parts.push(self.triple(if is_sparse { settings.training_capacity } else { 0.0 }))
            }
            (None, true) => parts.extend(self.mixture()),
            (None, false) => parts.push(self.mlp(intermediate)),
        }
        // The gradients of the residual stream and of the branch are alive throughout.
        parts.iter_mut().for_each(|part| part.scratch += 2 * self.value * hidden);
        LayerMemory { kept: parts.iter().map(|part| part.kept).sum(), parts }
    }

    /// The rotary embedding, and attention itself.
    fn attention(&self) -> [Footprint; 2] {
        let (&Self { slots, hardware, value, .. }, shape) = (self, &self.config.attention);
        let heads = Heads::new(shape.query_heads, shape.key_value_heads, shape.head_size);
        let kept = value * ((1 + usize::from(shape.qk_norm.is_some())) * shape.qkv_width() + shape.query_width());
        let split = usize::from(hardware.splits_products()) * FLOAT * (shape.qkv_width() + self.config.hidden);
        let scratch = value * (shape.qkv_width() + shape.query_width()) + split;
        let fixed = hardware.product_bytes(shape.qkv_width() * self.config.hidden);
        [
            beside(slots.rotary.memory(hardware, &heads), 0, scratch, fixed),
            beside(slots.attention.memory(hardware, &heads), kept, scratch, fixed),
        ]
    }

    fn mlp(&self, width: usize) -> Footprint {
        let kept = if self.config.gpt_neox.is_some() { 2 } else { 3 } * self.value * width;
        let fixed = self.hardware.product_bytes(2 * width * self.config.hidden);
        beside(self.slots.activation.memory(self.hardware, width), kept, 2 * self.value * width, fixed)
    }

    /// OpenMoE's MLP, and experts that are padded to this capacity factor.
    fn triple(&self, capacity: f64) -> Footprint {
        let Config { hidden, intermediate, .. } = *self.config;
        let experts = self.config.experts.as_ref();
        let rows = 1.0 + capacity * experts.map_or(0, |experts| experts.top_k) as f64;
        let per_token = (rows * (self.value * (4 * intermediate + 2 * hidden)) as f64) as usize;
        let held = experts.filter(|_| capacity > 0.0).map_or(1, |experts| experts.count / self.ep_degree);
        beside(
            Footprint::default(),
            per_token,
            per_token,
            self.hardware.product_bytes(held * 2 * intermediate * hidden),
        )
    }

    /// The routed experts, and any shared one.
    fn mixture(&self) -> Vec<Footprint> {
        let (experts, hidden) = (self.config.experts.as_ref().expect("a sparse layer has experts"), self.config.hidden);
        let mut sizes = ExpertSizes::new(experts.count, experts.top_k, hidden, experts.intermediate);
        sizes.held /= self.ep_degree;
        let mut routed = self.slots.experts.memory(self.hardware, sizes);
        if self.ep_degree > 1 {
            let copies = self.ep_degree as f64 * experts.chance_of_visiting(self.ep_degree);
            let travelling = (copies * (self.value * hidden + FLOAT * experts.count) as f64) as usize;
            routed = self.unevenly(beside(routed, travelling, 2 * travelling, 0), sizes.held);
        }
        routed.kept += FLOAT * experts.count;
        let Some(width) = experts.shared_intermediate else { return vec![routed] };
        let gated = self.config.family.moe.is_some_and(|names| names.shared_expert_gate.is_some());
        let shared = self.mlp(width);
        // The shared expert's backward pass comes first, and frees what it kept.
        routed.scratch = routed.scratch.saturating_sub(shared.kept);
        let output = self.value * hidden;
        vec![beside(routed, 0, output, 0), beside(shared, usize::from(gated) * output, output, 0)]
    }

    /// With room for a rank whose `held` experts are popular. One expert may get twice its share of the tokens; that
    /// evens out over a rank's experts, and for what is kept over the layers too.
    fn unevenly(&self, mut even: Footprint, held: usize) -> Footprint {
        let with_excess = |bytes: usize, experts: usize| bytes + (bytes as f64 / (experts as f64).sqrt()) as usize;
        let layers = self.config.layers.iter().filter(|layer| layer.sparse).count();
        (even.scratch, even.kept) = (with_excess(even.scratch, held), with_excess(even.kept, held * layers));
        even
    }
}
