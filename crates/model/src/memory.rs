//! Estimates, from the config alone, what a training pass needs beyond weights, gradients and optimizer state.

use flashover_backend::DType;
use flashover_slots::Slots;
use flashover_slots::plain::is_plain;

use crate::config::{Config, ExpertsConfig, LayerConfig};
use crate::model::LoadOptions;

const FLOAT: usize = size_of::<f32>();
/// The fused head's logits come in chunks of at most this many rows, and this many values on the CPU and on a GPU.
const FUSED_ROWS: usize = 4096;
const FUSED_LOGITS: [usize; 2] = [1 << 25, 1 << 29];
/// The plain head's come in parts of this many, in this many float32 copies.
const PLAIN_LOGITS: usize = 1 << 27;
const PLAIN_LOGIT_COPIES: usize = 6;
/// Plain attention holds this many float32 copies of one sequence's scores.
const PLAIN_SCORE_COPIES: usize = 5;
/// Any other plain slot holds about this many float32 copies of its widest tensor while it is differentiated.
const PLAIN_COPIES: usize = 6;

/// The peak memory of a training pass, as a function of its size. A slot that is not plain is taken to behave as the
/// bundled plugin's does.
#[derive(Clone, Debug)]
pub struct ActivationMemory {
    /// From the lowest trainable layer up.
    layers: Vec<LayerMemory>,
    /// Those below it, which only run forward.
    frozen_layers: Vec<LayerMemory>,
    /// Bytes for each token of one `[T, H]` tensor.
    stream: usize,
    head: Scratch,
    /// Bytes for each token of the head's logits, and the most that it holds at once.
    logits: (usize, usize),
    /// Bytes for each pair of tokens in the longest sequence.
    scores: usize,
}

#[derive(Clone, Debug)]
struct LayerMemory {
    /// Bytes for each token, from the forward pass to the backward.
    kept: usize,
    /// What each of its parts takes besides while it runs.
    scratch: [Scratch; 2],
}

#[derive(Clone, Copy, Debug)]
struct Scratch {
    per_token: usize,
    fixed: usize,
}

impl Scratch {
    fn bytes(self, tokens: usize) -> usize {
        self.fixed + self.per_token * tokens
    }
}

impl ActivationMemory {
    /// For a model that will be loaded with `options` and given `slots`, on a device whose format is `compute`. That is
    /// taken for a GPU if the format is bf16.
    pub fn new(config: &Config, slots: &Slots, options: &LoadOptions, compute: DType) -> Self {
        Self::on(compute != DType::F32, config, slots, options, compute)
    }

    /// The same on a GPU, which may also compute in float32.
    pub fn on_gpu(config: &Config, slots: &Slots, options: &LoadOptions, compute: DType) -> Self {
        Self::on(true, config, slots, options, compute)
    }

    fn on(is_gpu: bool, config: &Config, slots: &Slots, options: &LoadOptions, compute: DType) -> Self {
        let mut trained = config.parameters();
        trained.retain(|spec| spec.is_trainable(options.trainable_layers.as_ref()));
        let lowest = trained.first().map_or(usize::MAX, |spec| spec.layer.unwrap_or(0));
        let changes_tokens = trained.iter().any(|spec| spec.changes_a_token_matrix());
        let trains_head = changes_tokens || trained.iter().any(|spec| spec.has_a_row_per_token());
        let sizes = Sizes { config, slots, ep_degree: options.sharding.ep_degree(), value: compute.bytes(), is_gpu };
        let (stream, vocabulary) = (sizes.value * config.hidden, config.padded_vocabulary());
        let matrix = FLOAT * vocabulary * config.hidden;
        let (mut head, logits) = if is_plain(&*slots.head) {
            let per_logit = PLAIN_LOGIT_COPIES * FLOAT;
            let matrices = if trains_head { 3 } else { 1 };
            (
                Scratch { per_token: 4 * FLOAT * config.hidden, fixed: matrices * matrix },
                (per_logit * vocabulary, per_logit * PLAIN_LOGITS),
            )
        } else {
            let most = FUSED_LOGITS[usize::from(is_gpu)].min(FUSED_ROWS * vocabulary);
            let copied = if trains_head || sizes.splits_products() { vocabulary * config.hidden } else { 0 };
            let scratch = Scratch { per_token: stream, fixed: sizes.float_copy(copied) };
            let per_logit = sizes.value + usize::from(is_gpu && config.needs_float32()) * FLOAT;
            (scratch, (per_logit * vocabulary, per_logit * most))
        };
        // A frozen matrix with trained rows or factors has a whole gradient for a moment.
        head.fixed += usize::from(changes_tokens) * sizes.value * vocabulary * config.hidden;
        Self {
            layers: config.layers.iter().skip(lowest).map(|layer| sizes.layer(layer)).collect(),
            frozen_layers: config.layers.iter().take(lowest).map(|layer| sizes.layer(layer)).collect(),
            stream,
            head,
            logits,
            scores: if is_plain(&*slots.attention) {
                PLAIN_SCORE_COPIES * FLOAT * config.attention.query_heads
            } else {
                0
            },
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
            peak = peak.max(below + self.layer_bytes(layer, tokens, longest));
            below += tokens * if index < recomputed_layers { self.stream } else { layer.kept };
        }
        peak.max(below + self.head_bytes(tokens))
    }

    /// A bound on the peak of a pass without gradients: training any one layer holds more.
    pub fn scoring_bytes(&self, tokens: usize, longest: usize) -> usize {
        let layers =
            self.frozen_layers.iter().chain(&self.layers).map(|layer| self.layer_bytes(layer, tokens, longest));
        self.stream * tokens + layers.fold(self.head_bytes(tokens), usize::max)
    }

    fn layer_bytes(&self, layer: &LayerMemory, tokens: usize, longest: usize) -> usize {
        let [attention, feed_forward] = layer.scratch.map(|scratch| scratch.bytes(tokens));
        layer.kept * tokens + feed_forward.max(attention + self.scores * longest.min(tokens).pow(2))
    }

    fn head_bytes(&self, tokens: usize) -> usize {
        self.stream * tokens + self.head.bytes(tokens) + (self.logits.0 * tokens).min(self.logits.1)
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
    is_gpu: bool,
}

impl Sizes<'_> {
    fn layer(&self, layer: &LayerConfig) -> LayerMemory {
        let Config { hidden, intermediate, .. } = *self.config;
        let (attention_kept, attention) = self.attention();
        let (feed_forward_kept, feed_forward) = match (&self.config.openmoe, layer.sparse) {
            (Some(settings), is_sparse) => self.triple(if is_sparse { settings.training_capacity } else { 0.0 }),
            (None, true) => self.mixture(),
            (None, false) if self.config.gpt_neox.is_some() => {
                (2 * self.value * intermediate, self.mlp(intermediate).1)
            }
            (None, false) => self.mlp(intermediate),
        };
        // Each of the two norms keeps its input, and the projection after it keeps its output.
        let kept = 4 * self.value * hidden + attention_kept + feed_forward_kept;
        // The gradients of the residual stream and of the branch are alive throughout.
        let stream = 2 * self.value * hidden;
        let norm = self.plain_copies(is_plain(&*self.slots.norm), hidden);
        let with_stream = |part: Scratch| Scratch { per_token: stream + part.per_token.max(norm), ..part };
        LayerMemory { kept, scratch: [attention, feed_forward].map(with_stream) }
    }

    fn attention(&self) -> (usize, Scratch) {
        let (shape, plain_rotary) = (&self.config.attention, is_plain(&*self.slots.rotary));
        let copies = 1 + usize::from(shape.qk_norm.is_some()) + usize::from(plain_rotary);
        let log_sums = if is_plain(&*self.slots.attention) { 0 } else { FLOAT * shape.query_heads };
        let kept = self.value * (copies * shape.qkv_width() + shape.query_width()) + log_sums;
        let gradients = self.value * (shape.qkv_width() + shape.query_width());
        let split = usize::from(self.splits_products()) * FLOAT * (shape.qkv_width() + self.config.hidden);
        let per_token = gradients + split + self.plain_copies(plain_rotary, shape.qkv_width());
        (kept, Scratch { per_token, fixed: self.float_copy(shape.qkv_width() * self.config.hidden) })
    }

    fn mlp(&self, width: usize) -> (usize, Scratch) {
        let per_token = 2 * self.value * width + self.plain_copies(is_plain(&*self.slots.activation), 2 * width);
        (3 * self.value * width, Scratch { per_token, fixed: self.float_copy(2 * width * self.config.hidden) })
    }

    /// OpenMoE's MLP, and experts that are padded to this capacity factor.
    fn triple(&self, capacity: f64) -> (usize, Scratch) {
        let Config { hidden, intermediate, .. } = *self.config;
        let experts = self.config.experts.as_ref();
        let rows = 1.0 + capacity * experts.map_or(0, |experts| experts.top_k) as f64;
        let per_token = (rows * (self.value * (4 * intermediate + 2 * hidden)) as f64) as usize;
        let held = experts.filter(|_| capacity > 0.0).map_or(1, |experts| experts.count / self.ep_degree);
        (per_token, Scratch { per_token, fixed: self.float_copy(held * 2 * intermediate * hidden) })
    }

    fn mixture(&self) -> (usize, Scratch) {
        let (experts, hidden) = (self.config.experts.as_ref().expect("a sparse layer has experts"), self.config.hidden);
        let (top_k, width) = (experts.top_k, experts.intermediate);
        let (mut kept, mut scratch) = if is_plain(&*self.slots.experts) {
            // The graph holds each expert's input, output and activations, and ends in float32 copies of the weights.
            let per_token = FLOAT * (top_k * (3 * hidden + 6 * width) + 4 * hidden);
            (0, Scratch { per_token, fixed: FLOAT * experts.count * hidden * width * 8 })
        } else {
            let routing = 4 * FLOAT * top_k;
            (
                self.value * top_k * 2 * width + routing,
                Scratch { per_token: self.value * top_k * (hidden + 3 * width), fixed: 0 },
            )
        };
        kept += FLOAT * experts.count;
        if self.ep_degree > 1 {
            let copies = self.ep_degree as f64 * experts.chance_of_visiting(self.ep_degree);
            let travelling = (copies * (self.value * hidden + FLOAT * experts.count) as f64) as usize;
            kept += travelling;
            scratch.per_token += 2 * travelling;
        }
        if let Some(width) = experts.shared_intermediate {
            let (shared_kept, shared) = self.mlp(width);
            let gated = self.config.family.moe.is_some_and(|names| names.shared_expert_gate.is_some());
            kept += shared_kept + usize::from(gated) * self.value * hidden;
            // The shared expert's backward pass comes first, and frees what it kept.
            let per_token = shared.per_token.max(scratch.per_token.saturating_sub(shared_kept)) + self.value * hidden;
            scratch = Scratch { per_token, fixed: scratch.fixed.max(shared.fixed) };
        }
        (kept, scratch)
    }

    fn plain_copies(&self, plain: bool, width: usize) -> usize {
        usize::from(plain) * PLAIN_COPIES * FLOAT * width
    }

    /// Whether a product first copies each factor into two of bf16.
    fn splits_products(&self) -> bool {
        self.is_gpu && self.value == FLOAT
    }

    /// A bf16 gradient is added to by way of a float32 product, and a float32 weight is split for its products.
    fn float_copy(&self, weights: usize) -> usize {
        usize::from(self.is_gpu) * FLOAT * weights
    }
}
