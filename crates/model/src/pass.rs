//! A step's batches through the decoder. Nothing here waits for the device, except to route tokens to other ranks or
//! within a capacity.

mod descent;
mod head;
mod round;
mod tapes;

use anyhow::{Context, Result, ensure};
use flashover_backend::{Tensor, noise_seed};
use flashover_distributed::Collective;
use flashover_slots::{HeadLoss, Targets};

pub use self::head::Criterion;
use self::head::Goal;
use crate::blocks::{Mode, RouterLog};
use crate::decoder::Decoder;
use crate::model::Model;
use crate::ops::RouterStatistics;

/// The tokens of one pass, flat: `T` rows in all, of which `N` predict a target.
///
/// Ranks that share a batch each have as many of its rows, in order, and only their own targets. Their `bounds` are those of
/// the whole batch, and any rows past the last are padding.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// `[T]` token ids.
    pub ids: &'a [u32],
    /// The row where each sequence starts, then where the last one ends.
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
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct StepOptions<'a> {
    /// What each target's loss is.
    pub criterion: Criterion<'a>,
    /// Multiplies the routers' losses, if the model has any, on top of their coefficients. One over the step's
    /// micro-batches keeps them from growing with accumulation.
    pub balance_weight: f32,
    /// How many layers, from the lowest trainable one up, keep only their input and run again in the backward pass.
    pub recomputed_layers: usize,
    /// How many batches make a round, which goes through one layer before the next. A layer that lies on the host comes
    /// to the device twice in each round, and all of the round's activations are kept at once.
    pub batches_in_a_round: usize,
    /// Whether to fill [`PassOutput::expert_load`].
    pub count_expert_load: bool,
    /// NEFTune's alpha.
    pub embedding_noise: f32,
    /// For that noise and an adapter's dropout: the job's seed and the step's number. Without it, nothing is dropped.
    pub seed: Option<[u64; 2]>,
}

impl Default for StepOptions<'_> {
    fn default() -> Self {
        Self {
            criterion: Criterion::default(),
            balance_weight: 1.0,
            recomputed_layers: 0,
            batches_in_a_round: 1,
            count_expert_load: false,
            embedding_noise: 0.0,
            seed: Some([0; 2]),
        }
    }
}

/// A pass's results, still on the device.
#[derive(Debug)]
#[non_exhaustive]
pub struct PassOutput {
    /// F32 `[N]`: each target's loss, unweighted.
    pub losses: Tensor,
    /// F32 `[N]`: one where the target has the largest logit, else zero.
    pub correct: Tensor,
    /// F32 `[1]`: the balance loss without its coefficient or weight, in training, if the model has one. Ranks that
    /// share a batch each have an equal share of it.
    pub balance_loss: Option<Tensor>,
    /// The mean over the layers of the losses of routers with a capacity, with their factors, in training; otherwise zero.
    pub router_loss: f64,
    /// I32 `[sparse layers, experts]`: how many tokens, padding aside, each expert took.
    pub expert_load: Option<Tensor>,
}

/// A step's results, still on the device.
#[derive(Debug)]
#[non_exhaustive]
pub struct StepOutput {
    /// One for each batch.
    pub passes: Vec<PassOutput>,
    /// F32 `[1]`: the sum of the squares of all ranks' gradients, with each value counted once.
    pub gradient_squares: Tensor,
}

impl Model {
    /// Scores a batch's targets.
    pub fn evaluate(&self, batch: &Batch) -> Result<PassOutput> {
        Ok(self.evaluate_round(std::slice::from_ref(batch), Criterion::default())?.remove(0))
    }

    /// The same for several, which all go through one layer before the next.
    pub fn evaluate_round(&self, batches: &[Batch], criterion: Criterion) -> Result<Vec<PassOutput>> {
        let prepare = |batch| {
            let (decoder, targets) = self.prepare(batch, Mode::Scoring)?;
            Ok((decoder, Goal { batch: *batch, targets, criterion }))
        };
        let passes = batches.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        let decoders = Vec::from_iter(passes.iter().map(|(decoder, _)| decoder));
        let streams = Decoder::infer_together(self, &decoders, self.config().layer_count(), &mut [])?;
        let score = |(stream, (_, goal)): (_, &(_, Goal))| {
            let HeadLoss { losses, correct, .. } = self.head_loss(stream, goal)?;
            Ok(PassOutput { losses, correct, balance_loss: None, router_loss: 0.0, expert_load: None })
        };
        streams.into_iter().zip(&passes).map(score).collect()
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
    pub fn train_step(&self, batches: &[(Batch, Vec<f32>)], options: &StepOptions) -> Result<StepOutput> {
        let prepare = |index: usize| {
            let (batch, weights) = &batches[index];
            let (mut decoder, targets) = self.prepare(batch, Mode::Training)?;
            let place = [self.mesh().world().rank() as u64, index as u64];
            decoder.dropout_seed = options.seed.map(|seed| noise_seed(&[seed, place].concat()).into());
            (decoder.embedding_noise, decoder.routers) = (options.embedding_noise, self.router_log(batch, options)?);
            anyhow::Ok((
                decoder,
                Goal { batch: *batch, targets: targets.with_weights(weights)?, criterion: options.criterion },
            ))
        };
        let (mut passes, mut departed_squares) = (Vec::new(), Vec::new());
        for start in (0..batches.len()).step_by(options.batches_in_a_round) {
            let end = batches.len().min(start.saturating_add(options.batches_in_a_round));
            let squares = (end == batches.len()).then_some(&mut departed_squares);
            passes.extend(self.train_round(
                &(start..end).map(prepare).collect::<Result<Vec<_>>>()?,
                options,
                squares,
            )?);
        }
        let staying = self.held.iter().filter(|held| !self.placement.of_parameter(&held.spec).gradients);
        let gradient_squares = self.owned_squares(staying)?;
        departed_squares.iter().try_for_each(|squares| gradient_squares.accumulate(squares, None))?;
        self.mesh().world().run(Collective::Sum(gradient_squares.clone()))?;
        Ok(StepOutput { passes, gradient_squares })
    }

    fn prepare<'a>(&'a self, batch: &Batch<'a>, mode: Mode) -> Result<(Decoder<'a>, Targets)> {
        self.check_ids(batch.ids)?;
        self.check_ids(batch.target_ids)?;
        let tokens = batch.ids.len();
        let is_whole = |&end: &usize| end.div_ceil(self.mesh().context().size()) == tokens;
        let consistent = batch.bounds.last().is_some_and(is_whole) && batch.padding.len() == tokens;
        ensure!(
            consistent && batch.target_rows.iter().all(|&row| row < tokens),
            "the parts of a batch disagree on its length"
        );
        let decoder = Decoder::of_batch(self, batch, mode)?;
        Ok((decoder, Targets::new(self.device(), batch.target_rows, batch.target_ids)?))
    }

    fn router_log(&self, batch: &Batch, options: &StepOptions) -> Result<RouterLog> {
        let (config, layers) = (self.config(), self.config().sparse_layer_count());
        let Some(experts) = &config.experts else { return Ok(RouterLog::default()) };
        let counts = config.balance_coefficient().is_some() || options.count_expert_load;
        let statistics = counts.then(|| RouterStatistics::new(self.device(), layers, experts.count, batch.padding));
        Ok(RouterLog::new(experts, layers, statistics.transpose()?, options.balance_weight))
    }
}
