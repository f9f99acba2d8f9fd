//! Training and evaluation passes. Training has a tape for each layer, and runs them backward from the top.
//! Nothing here waits for the device, except to route tokens to other ranks or within a capacity.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use flashover_backend::{Parameter, Tensor};
use flashover_files::refuse;
use flashover_slots::{HeadLoss, HeadWeights, Sequences, Tape, Targets, Var, VarId};

use crate::decoder::{Decoder, Stream};
use crate::layout::FeedForward;
use crate::model::Model;
use crate::ops::RouterStatistics;
use crate::replicas::Reduction;
use crate::tokens::TokenMatrix;

/// The tokens of one pass, flat: `T` rows in all, of which `N` predict a target.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// `[T]` token ids.
    pub ids: &'a [u32],
    /// The row where each sequence starts, then `T`.
    pub bounds: &'a [usize],
    /// `[T]`: whether the row is padding, which may only end a sequence.
    pub padding: &'a [bool],
    /// `[N]` rows whose output is scored, ascending.
    pub target_rows: &'a [usize],
    /// `[N]`: the token that each of those should predict.
    pub target_ids: &'a [u32],
}

impl Batch<'_> {
    /// One token of padding, which adds nothing to any loss or gradient. A rank with no work left runs it, to take part
    /// in the collectives of the others.
    pub const IDLE: Self = Self { ids: &[0], bounds: &[0, 1], padding: &[true], target_rows: &[], target_ids: &[] };
}

/// What a training pass differentiates, and how.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PassOptions {
    /// Multiplies each target's loss: one over the targets of the whole step gives the mean.
    pub target_weight: f32,
    /// Multiplies the balance loss, if the model has one, on top of its coefficient. One over the step's
    /// micro-batches keeps it from growing with accumulation.
    pub balance_weight: f32,
    /// How many layers, from the lowest trainable one up, keep only their input and run again in the backward pass.
    pub recomputed_layers: usize,
    /// Whether to fill [`PassOutput::expert_load`].
    pub count_expert_load: bool,
    /// Whether it is the step's last, after which the ranks' gradients must have been added up.
    pub ends_step: bool,
    /// Of an adapter's dropout. Each pass of a run should have its own.
    pub dropout_seed: u64,
}

impl PassOptions {
    /// For a pass that is the whole step.
    pub fn new(target_weight: f32) -> Self {
        Self {
            target_weight,
            balance_weight: 1.0,
            recomputed_layers: 0,
            count_expert_load: false,
            ends_step: true,
            dropout_seed: 0,
        }
    }
}

/// A pass's results, still on the device.
#[derive(Debug)]
#[non_exhaustive]
pub struct PassOutput {
    /// F32 `[N]`: each target's cross-entropy, unweighted.
    pub losses: Tensor,
    /// F32 `[N]`: one where the target has the largest logit, else zero.
    pub correct: Tensor,
    /// F32 `[1]`: the balance loss without its coefficient or weight, in training, if the model has one.
    pub balance_loss: Option<Tensor>,
    /// OpenMoE's two router losses with their factors, as the mean over its layers, in training; otherwise zero.
    pub router_loss: f64,
    /// I32 `[sparse layers, experts]`: how many tokens, padding aside, each expert took.
    pub expert_load: Option<Tensor>,
}

impl Model {
    /// Scores a batch's targets.
    pub fn evaluate(&self, batch: &Batch) -> Result<PassOutput> {
        let (mut decoder, targets) = self.prepare(batch)?;
        decoder.capacity = self.config().openmoe.as_ref().and_then(|settings| settings.evaluation_capacity);
        let stream = decoder.infer(batch.ids, self.config().layers.len(), &mut [])?;
        let HeadLoss { losses, correct, .. } = self.head_loss(stream, &targets)?;
        Ok(PassOutput { losses, correct, balance_loss: None, router_loss: 0.0, expert_load: None })
    }

    /// Scores a batch's targets, and adds to the gradient of every trainable parameter.
    pub fn train_pass(&self, batch: &Batch, options: &PassOptions) -> Result<PassOutput> {
        let (mut decoder, targets) = self.prepare(batch)?;
        let targets = targets.with_weights(&vec![options.target_weight; batch.target_ids.len()])?;
        decoder.dropout_seed = Some(options.dropout_seed);
        let (config, coefficient) = (self.config(), self.config().balance_coefficient());
        if let Some(experts) = config.experts.as_ref().filter(|_| coefficient.is_some() || options.count_expert_load) {
            let layers = config.sparse_layer_count();
            decoder.statistics =
                Some(RouterStatistics::new(self.device(), layers, experts.count, experts.top_k, batch.padding)?);
            decoder.balance = coefficient.map(|_| Rc::default());
        }
        let sparse_layers = config.sparse_layer_count().max(1) as f64;
        if let Some(settings) = &config.openmoe {
            decoder.capacity = Some(settings.training_capacity);
            decoder.router_loss_weight = Some(f64::from(options.balance_weight) / sparse_layers);
        }

        let lowest = self.lowest_trainable_layer().context("the model has no trainable parameter")?;
        let (entry, mut stream) = self.record_entry(&decoder, batch.ids, lowest)?;
        let mut kept = Vec::new();
        for index in lowest..config.layers.len() {
            let layer;
            (layer, stream) = match index - lowest < options.recomputed_layers {
                true => run_unrecorded(&decoder, index, stream)?,
                false => record(&decoder, index, stream).map(|(recording, output)| (Kept::Tape(recording), output))?,
            };
            kept.push(layer);
        }

        // Taking the statistics keeps recomputed layers from counting twice.
        let (statistics, mut balance_loss) = (decoder.statistics.take(), None);
        if let (Some(statistics), Some(coefficient), Some(balance)) = (&statistics, coefficient, &decoder.balance) {
            let (loss, gradient) = statistics.loss(coefficient * options.balance_weight)?;
            balance.get_or_init(|| gradient);
            balance_loss = Some(loss);
        }
        let HeadLoss { losses, correct, hidden_gradient, .. } = self.head_loss(stream, &targets)?;
        self.pass_token_gradient_on(self.head())?;

        let mut gradients = [None, Some(hidden_gradient.context("the head gave no gradient")?)];
        let mut reduction = Reduction::new(self, options.ends_step);
        for (index, layer) in (lowest..config.layers.len()).zip(kept).rev() {
            let recording = match layer {
                Kept::Tape(recording) => recording,
                Kept::Input { index, residual } => record(&decoder, index, restart(&decoder, index, residual)?)?.0,
            };
            gradients = recording.backward(gradients)?;
            if let FeedForward::Sparse(mixture) = &self.weights.layers[index].feed_forward {
                [&mixture.gate_up, &mixture.down].into_iter().try_for_each(Parameter::pass_gradient_to_factors)?;
            }
            // A layer starts with the norm before it, whose backward pass is on the tape below.
            reduction.start_from(self.position_of(&self.weights.layers[index].qkv.weight))?;
        }
        entry.backward(gradients)?;
        self.pass_token_gradient_on(&self.weights.embedding)?;
        reduction.finish()?;

        let router_loss = decoder.router_losses.borrow().values().sum::<f64>() / sparse_layers;
        let expert_load = statistics.filter(|_| options.count_expert_load).map(|statistics| statistics.counts);
        Ok(PassOutput { losses, correct, balance_loss, router_loss, expert_load })
    }

    fn prepare<'a>(&'a self, batch: &Batch<'a>) -> Result<(Decoder<'a>, Targets)> {
        self.check_ids(batch.ids)?;
        self.check_ids(batch.target_ids)?;
        let tokens = batch.ids.len();
        let consistent = batch.bounds.last() == Some(&tokens) && batch.padding.len() == tokens;
        ensure!(
            consistent && batch.target_rows.iter().all(|&row| row < tokens),
            "the parts of a batch disagree on its length"
        );
        let decoder = Decoder::new(self, Sequences::new(self.device(), batch.bounds)?, batch.padding)?;
        Ok((decoder, Targets::new(self.device(), batch.target_rows, batch.target_ids)?))
    }

    pub(crate) fn check_ids(&self, ids: &[u32]) -> Result<()> {
        let vocabulary = self.config().vocabulary;
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => refuse!(
                "the token id {id} is outside the model's vocabulary of {vocabulary}; is the tokenizer its own?"
            ),
            None => Ok(()),
        }
    }

    /// 0 if the embedding trains, and the number of layers if only what is above them does.
    fn lowest_trainable_layer(&self) -> Option<usize> {
        let lowest = self.held.iter().find(|held| held.parameter.is_trainable())?;
        let above_layers = lowest.spec.layer.unwrap_or(self.config().layers.len());
        Some(if self.weights.embedding.is_trainable() { 0 } else { above_layers })
    }

    fn pass_token_gradient_on(&self, matrix: &Parameter) -> Result<()> {
        self.token_matrices.get(matrix.name()).map_or(Ok(()), TokenMatrix::pass_gradient_on)
    }

    /// Runs all that is below layer `lowest`, recording only the layer's first norm and a trainable embedding.
    fn record_entry(&self, decoder: &Decoder, ids: &[u32], lowest: usize) -> Result<(Recording, Stream<Tensor>)> {
        let mut tape = Tape::recording();
        let residual = if lowest == 0 {
            decoder.embed(&mut tape, ids)?
        } else {
            let [residual, _] = decoder.infer(ids, lowest, &mut [])?;
            tape.input(residual)
        };
        let output = decoder.enter(&mut tape, lowest, residual)?;
        Ok(Recording::finish(tape, None, output))
    }

    fn position_of(&self, parameter: &Parameter) -> usize {
        self.held.iter().position(|held| held.spec.name == parameter.name()).expect("it is the model's")
    }

    pub(crate) fn head(&self) -> &Parameter {
        self.weights.head.as_ref().unwrap_or(&self.weights.embedding)
    }

    fn head_loss(&self, [residual, hidden]: Stream<Tensor>, targets: &Targets) -> Result<HeadLoss> {
        drop(residual);
        let mut weights = HeadWeights::new(self.head().clone(), self.config().vocabulary, self.config().logit_scale);
        weights.float32_logits = self.config().gpt_neox.is_some();
        // An evaluation reports the plain cross-entropy, so that its perplexity means the same in every family.
        if let Some(settings) = self.config().openmoe.as_ref().filter(|_| targets.weights().is_some()) {
            (weights.label_smoothing, weights.z_loss) = (settings.label_smoothing, settings.output_z_factor);
        }
        self.slots.head.loss(hidden, &weights, targets)
    }
}

/// What a layer leaves for its backward pass.
enum Kept {
    Tape(Recording),
    Input { index: usize, residual: Tensor },
}

/// A tape with the ends that join it to its neighbours.
struct Recording {
    tape: Tape,
    input: Option<Stream<VarId>>,
    output: Stream<VarId>,
}

impl Recording {
    fn finish(tape: Tape, input: Option<Stream<VarId>>, output: Stream) -> (Self, Stream<Tensor>) {
        (Self { tape, input, output: output.each_ref().map(Var::id) }, output.map(Var::into_value))
    }

    fn backward(self, upstream: Stream<Option<Tensor>>) -> Result<Stream<Option<Tensor>>> {
        let seeds = self.output.into_iter().zip(upstream).filter_map(|(id, gradient)| Some((id, gradient?)));
        let mut gradients = self.tape.backward(seeds)?;
        Ok(self.input.map_or([None, None], |input| input.map(|id| gradients.take(id))))
    }
}

fn record(decoder: &Decoder, index: usize, input: Stream<Tensor>) -> Result<(Recording, Stream<Tensor>)> {
    let mut tape = Tape::recording();
    let input = input.map(|tensor| tape.input(tensor));
    let ids = input.each_ref().map(Var::id);
    let output = decoder.layer(&mut tape, index, input, None)?;
    Ok(Recording::finish(tape, Some(ids), output))
}

/// The first run of a recomputed layer. Like the second, it starts from the residual stream alone: a fused norm may
/// round differently, and the routers would then choose other experts in the backward pass than in the forward.
fn run_unrecorded(
    decoder: &Decoder,
    index: usize,
    [residual, normed]: Stream<Tensor>,
) -> Result<(Kept, Stream<Tensor>)> {
    drop(normed);
    let tape = &mut Tape::discarding();
    let input = restart(decoder, index, residual.clone())?.map(|tensor| tape.input(tensor));
    Ok((Kept::Input { index, residual }, decoder.layer(tape, index, input, None)?.map(Var::into_value)))
}

/// A layer's input, again. The norm's backward pass is on the tape of the layer below.
fn restart(decoder: &Decoder, index: usize, residual: Tensor) -> Result<Stream<Tensor>> {
    let tape = &mut Tape::discarding();
    let residual = tape.input(residual);
    Ok(decoder.enter(tape, index, residual)?.map(Var::into_value))
}
