//! A step's batches through the decoder. Training has a tape for each layer, and runs them backward from the top.
//! Nothing here waits for the device, except to route tokens to other ranks or within a capacity.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use flashover_backend::{Tensor, noise_seed};
use flashover_slots::{HeadLoss, HeadWeights, Sequences, Tape, Targets, Var, VarId};

use crate::blocks::{Mode, RouterLog};
use crate::decoder::{Decoder, Stream};
use crate::model::{Held, Model, Reduction};
use crate::ops::RouterStatistics;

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

/// How a training step runs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepOptions {
    /// Multiplies the routers' losses, if the model has any, on top of their coefficients. One over the step's
    /// micro-batches keeps them from growing with accumulation.
    pub balance_weight: f32,
    /// How many layers, from the lowest trainable one up, keep only their input and run again in the backward pass.
    pub recomputed_layers: usize,
    /// Whether to fill [`PassOutput::expert_load`].
    pub count_expert_load: bool,
    /// For an adapter's dropout: the job's seed and the step's number.
    pub seed: [u64; 2],
}

impl Default for StepOptions {
    fn default() -> Self {
        Self { balance_weight: 1.0, recomputed_layers: 0, count_expert_load: false, seed: [0; 2] }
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
    /// The mean over the layers of the losses of routers with a capacity, with their factors, in training; otherwise zero.
    pub router_loss: f64,
    /// I32 `[sparse layers, experts]`: how many tokens, padding aside, each expert took.
    pub expert_load: Option<Tensor>,
}

impl Model {
    /// Scores a batch's targets.
    pub fn evaluate(&self, batch: &Batch) -> Result<PassOutput> {
        let (decoder, targets) = self.prepare(batch, Mode::Scoring)?;
        let stream = decoder.infer(self.config().layer_count(), &mut [])?;
        let HeadLoss { losses, correct, .. } = self.head_loss(stream, &targets)?;
        Ok(PassOutput { losses, correct, balance_loss: None, router_loss: 0.0, expert_load: None })
    }

    /// I32 `[sparse layers, experts]`: how many of a batch's tokens, padding aside, each expert takes.
    pub fn expert_load(&self, batch: &Batch) -> Result<Tensor> {
        let (mut decoder, _) = self.prepare(batch, Mode::Scoring)?;
        decoder.routers = self.router_log(batch, &StepOptions { count_expert_load: true, ..StepOptions::default() })?;
        decoder.infer(self.config().layer_count(), &mut [])?;
        decoder.routers.expert_load().context("the model has no experts")
    }

    /// Takes a whole step: each batch with a weight for each of its targets. It adds the gradient of the weighted sum
    /// of their losses to every trainable parameter, and adds up the ranks' gradients. All ranks have as many batches.
    pub fn train_step(&self, batches: &[(Batch, Vec<f32>)], options: &StepOptions) -> Result<Vec<PassOutput>> {
        let pass = |(index, (batch, weights)): (usize, &(Batch, Vec<f32>))| {
            let (mut decoder, targets) = self.prepare(batch, Mode::Training)?;
            let place = [self.mesh().world().rank() as u64, index as u64];
            decoder.dropout_seed = Some(noise_seed(&[options.seed, place].concat()).into());
            decoder.routers = self.router_log(batch, options)?;
            let reduction = Reduction::new(self, index + 1 == batches.len());
            self.train_pass(&decoder, &targets.with_weights(weights)?, options, reduction)
        };
        batches.iter().enumerate().map(pass).collect()
    }

    fn train_pass(
        &self,
        decoder: &Decoder,
        targets: &Targets,
        options: &StepOptions,
        mut reduction: Reduction,
    ) -> Result<PassOutput> {
        let lowest = self.lowest_trainable_layer().context("the model has no trainable parameter")?;
        let layers = lowest..self.config().layer_count();
        let (entry, mut stream) = record_entry(decoder, lowest)?;
        let mut kept = Vec::new();
        for index in layers.clone() {
            let layer;
            (layer, stream) = match index - lowest < options.recomputed_layers {
                true => run_unrecorded(decoder, index, stream)?,
                false => record(decoder, index, stream).map(|(recording, output)| (Kept::Tape(recording), output))?,
            };
            kept.push(layer);
        }
        let balance_loss = decoder.routers.settle()?;
        let HeadLoss { losses, correct, hidden_gradient, .. } = self.head_loss(stream, targets)?;
        self.pass_gradient_on(self.head().name())?;

        let mut gradients = [None, Some(hidden_gradient.context("the head gave no gradient")?)];
        for (index, layer) in layers.zip(kept).rev() {
            let recording = match layer {
                Kept::Tape(recording) => recording,
                Kept::Input(residual) => record(decoder, index, restart(decoder, index, residual)?)?.0,
            };
            gradients = recording.backward(gradients)?;
            let completed = self.completed_by(index);
            self.held[completed.clone()].iter().try_for_each(|held| self.pass_gradient_on(&held.spec.name))?;
            reduction.start_from(completed.start)?;
        }
        entry.backward(gradients)?;
        self.pass_gradient_on("embedding")?;
        reduction.finish()?;

        let expert_load = decoder.routers.expert_load().filter(|_| options.count_expert_load);
        Ok(PassOutput { losses, correct, balance_loss, router_loss: decoder.routers.own_loss(), expert_load })
    }

    fn prepare<'a>(&'a self, batch: &Batch<'a>, mode: Mode) -> Result<(Decoder<'a>, Targets)> {
        self.check_ids(batch.ids)?;
        self.check_ids(batch.target_ids)?;
        let tokens = batch.ids.len();
        let consistent = batch.bounds.last() == Some(&tokens) && batch.padding.len() == tokens;
        ensure!(
            consistent && batch.target_rows.iter().all(|&row| row < tokens),
            "the parts of a batch disagree on its length"
        );
        let decoder = Decoder::new(self, batch.ids, Sequences::new(self.device(), batch.bounds)?, batch.padding, mode);
        Ok((decoder, Targets::new(self.device(), batch.target_rows, batch.target_ids)?))
    }

    fn router_log(&self, batch: &Batch, options: &StepOptions) -> Result<RouterLog> {
        let (config, layers) = (self.config(), self.config().sparse_layer_count());
        let Some(experts) = &config.experts else { return Ok(RouterLog::default()) };
        let counts = config.balance_coefficient().is_some() || options.count_expert_load;
        let statistics = counts.then(|| RouterStatistics::new(self.device(), layers, experts.count, batch.padding));
        Ok(RouterLog::new(experts, layers, statistics.transpose()?, options.balance_weight))
    }

    /// 0 if the embedding trains, and the number of layers if only what is above them does.
    fn lowest_trainable_layer(&self) -> Option<usize> {
        let lowest = self.held.iter().find(|held| held.parameter.is_trainable())?;
        let above_layers = lowest.spec.layer.unwrap_or(self.config().layer_count());
        Some(if lowest.spec.is_below_layers { 0 } else { above_layers })
    }

    /// Those of `held` whose gradients a layer's tape completes: all of its own but its first norm's, whose backward
    /// pass is on the tape below.
    fn completed_by(&self, layer: usize) -> Range<usize> {
        let is_own = |held: &Held| held.spec.layer == Some(layer);
        let ends = self.held.iter().position(is_own).zip(self.held.iter().rposition(is_own));
        let (first, last) = ends.expect("a layer has parameters");
        first + self.config().blueprint.layers[layer].0[0].norm.parameters().len()..last + 1
    }

    fn head_loss(&self, [residual, hidden]: Stream<Tensor>, targets: &Targets) -> Result<HeadLoss> {
        drop(residual);
        let blueprint = &self.config().blueprint;
        let mut weights = HeadWeights::new(self.head().clone(), self.config().vocabulary, blueprint.logit_scale);
        (weights.float32_logits, weights.soft_cap) = (blueprint.needs_float32, blueprint.soft_cap);
        // An evaluation reports the plain cross-entropy, so that its perplexity means the same in every family.
        if targets.weights().is_some() {
            (weights.label_smoothing, weights.z_loss) = (blueprint.label_smoothing, blueprint.z_loss);
        }
        self.slots.head.loss(hidden, &weights, targets)
    }
}

/// What a layer leaves for its backward pass.
enum Kept {
    Tape(Recording),
    /// The residual stream below it.
    Input(Tensor),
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

/// Runs all that is below layer `lowest`, recording only the layer's first norm and a trainable embedding.
fn record_entry(decoder: &Decoder, lowest: usize) -> Result<(Recording, Stream<Tensor>)> {
    let mut tape = Tape::recording();
    let residual = if lowest == 0 {
        decoder.embed(&mut tape)?
    } else {
        let [residual, _] = decoder.infer(lowest, &mut [])?;
        tape.input(residual)
    };
    let output = decoder.enter(&mut tape, lowest, residual)?;
    Ok(Recording::finish(tape, None, output))
}

fn record(decoder: &Decoder, index: usize, input: Stream<Tensor>) -> Result<(Recording, Stream<Tensor>)> {
    let mut tape = Tape::recording();
    let input = input.map(|tensor| tape.input(tensor));
    let ids = input.each_ref().map(Var::id);
    let output = decoder.layer(&mut tape, index, input, &mut [])?;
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
    Ok((Kept::Input(residual), decoder.layer(tape, index, input, &mut [])?.map(Var::into_value)))
}

/// A layer's input, again. The norm's backward pass is on the tape of the layer below.
fn restart(decoder: &Decoder, index: usize, residual: Tensor) -> Result<Stream<Tensor>> {
    let tape = &mut Tape::discarding();
    let residual = tape.input(residual);
    Ok(decoder.enter(tape, index, residual)?.map(Var::into_value))
}
