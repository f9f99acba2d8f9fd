//! One decoder layer. Its attention and its experts are Flashover's, and all else is burn's.

use burn::module::{Initializer, Module, Param};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig};
use burn::tensor::backend::{AutodiffBackend, Backend as BurnBackend};
use burn::tensor::{Int, Tensor};
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};
use flashover_burn::{AttentionOptions, Backend, Heads, Routing, attention, experts};

const HIDDEN: usize = 32;
const INTERMEDIATE: usize = 32;
const EXPERTS: usize = 4;
const HEAD_SIZE: usize = 16;

/// Sequences end to end, with no padding.
#[derive(Clone, Debug)]
pub struct Batch<B: BurnBackend> {
    /// `[tokens]`.
    pub ids: Tensor<B, 1, Int>,
    /// `[tokens]`: what each should be followed by.
    pub targets: Tensor<B, 1, Int>,
    pub lengths: Vec<usize>,
}

#[derive(Module, Debug)]
pub struct Model<B: BurnBackend> {
    embedding: Embedding<B>,
    norms: [RmsNorm<B>; 2],
    qkv: Linear<B>,
    router: Linear<B>,
    /// `[experts, 2 * intermediate, hidden]`.
    gate_up: Param<Tensor<B, 3>>,
    /// `[experts, hidden, intermediate]`.
    down: Param<Tensor<B, 3>>,
    head: Linear<B>,
}

fn heads() -> Heads {
    Heads::new(HIDDEN / HEAD_SIZE, 1, HEAD_SIZE)
}

impl<B: Backend> Model<B> {
    pub fn new(vocabulary: usize, device: &B::Device) -> Self {
        let small = Initializer::Normal { mean: 0.0, std: 0.15 };
        Self {
            embedding: EmbeddingConfig::new(vocabulary, HIDDEN).init(device),
            norms: [(); 2].map(|()| RmsNormConfig::new(HIDDEN).init(device)),
            qkv: LinearConfig::new(HIDDEN, heads().qkv_width()).init(device),
            router: LinearConfig::new(HIDDEN, EXPERTS).init(device),
            gate_up: small.init([EXPERTS, 2 * INTERMEDIATE, HIDDEN], device),
            down: small.init([EXPERTS, HIDDEN, INTERMEDIATE], device),
            head: LinearConfig::new(HIDDEN, vocabulary).init(device),
        }
    }

    pub fn score(&self, Batch { ids, targets, lengths }: Batch<B>) -> ClassificationOutput<B> {
        let states: Tensor<B, 2> = self.embedding.forward(ids.unsqueeze()).squeeze_dim(0);

        let qkv = self.qkv.forward(self.norms[0].forward(states.clone()));
        let options = AttentionOptions::new((HEAD_SIZE as f32).sqrt().recip(), None);
        let states = states + attention(qkv, &lengths, heads(), options);

        let normed = self.norms[1].forward(states.clone());
        let router_logits = self.router.forward(normed.clone());
        let states =
            states + experts(normed, router_logits, self.gate_up.val(), self.down.val(), Routing::new(2, true));

        let logits = self.head.forward(states);
        let loss = CrossEntropyLossConfig::new().init(&logits.device()).forward(logits.clone(), targets.clone());
        ClassificationOutput::new(loss, logits, targets)
    }
}

impl<B: Backend + AutodiffBackend> TrainStep for Model<B> {
    type Input = Batch<B>;
    type Output = ClassificationOutput<B>;

    fn step(&self, batch: Batch<B>) -> TrainOutput<Self::Output> {
        let scored = self.score(batch);
        TrainOutput::new(self, scored.loss.backward(), scored)
    }
}

impl<B: Backend> InferenceStep for Model<B> {
    type Input = Batch<B>;
    type Output = ClassificationOutput<B>;

    fn step(&self, batch: Batch<B>) -> Self::Output {
        self.score(batch)
    }
}
