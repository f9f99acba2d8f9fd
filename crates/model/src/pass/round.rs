//! Trains on a round of batches: all go up through one layer before the next, and then down again the same way.

use anyhow::{Context, Result};
use flashover_backend::{Movable, Tensor};
use flashover_slots::HeadLoss;

use super::descent::Descent;
use super::head::Goal;
use super::tapes::{Kept, Recording, record, record_entry, run_unrecorded};
use super::{PassOutput, StepOptions};
use crate::decoder::{Decoder, Stream};
use crate::model::Model;

/// What a round's forward pass leaves. Each innermost list has an entry for each batch.
struct Forward {
    entries: Vec<Recording>,
    /// From the lowest trainable layer up.
    kept: Vec<Vec<Kept>>,
    streams: Vec<Stream<Tensor>>,
}

impl Model {
    /// In a step's last round, `departed_squares` gets the sums of the squares of the gradients that go to the host.
    pub(super) fn train_round(
        &self,
        passes: &[(Decoder, Goal)],
        options: &StepOptions,
        departed_squares: Option<&mut Vec<Tensor>>,
    ) -> Result<Vec<PassOutput>> {
        let lowest = self.lowest_trainable_layer().context("the model has no trainable parameter")?;
        let decoders = Vec::from_iter(passes.iter().map(|(decoder, _)| decoder));
        let Forward { entries, mut kept, streams } = self.forward(&decoders, lowest, options.recomputed_layers)?;
        let fetch_next = |descent: &Descent, kept: &[Vec<Kept>]| match kept.last() {
            Some(top) => descent.fetch(lowest + kept.len() - 1, &inputs_of(top)),
            None => Ok(()),
        };

        let mut descent = Descent::new(self, lowest, departed_squares)?;
        fetch_next(&descent, &kept)?;
        let (mut outputs, mut gradients) = (Vec::new(), Vec::new());
        for ((Decoder { routers, .. }, goal), stream) in passes.iter().zip(streams) {
            let balance_loss = routers.settle(self.mesh().context())?;
            let HeadLoss { losses, correct, hidden_gradient, .. } = self.head_loss(stream, goal)?;
            let expert_load = routers.expert_load().filter(|_| options.count_expert_load);
            outputs.push(PassOutput { losses, correct, balance_loss, router_loss: routers.own_loss(), expert_load });
            gradients.push([None, Some(hidden_gradient.context("the head gave no gradient")?)]);
        }
        self.pass_gradient_on(self.head().name())?;

        while let Some(of_layer) = kept.pop() {
            let index = lowest + kept.len();
            fetch_next(&descent, &kept)?;
            descent.enter()?;
            for ((decoder, kept), upstream) in decoders.iter().zip(of_layer).zip(std::mem::take(&mut gradients)) {
                gradients.push(kept.into_recording(decoder, index)?.backward(upstream)?);
            }
            self.held[self.run_by(index)].iter().try_for_each(|held| self.pass_gradient_on(&held.spec.name))?;
            descent.leave(index)?;
        }
        entries.into_iter().zip(gradients).try_for_each(|(entry, upstream)| entry.backward(upstream).map(drop))?;
        self.pass_gradient_on("embedding")?;
        descent.finish().map(|()| outputs)
    }

    fn forward(&self, decoders: &[&Decoder], lowest: usize, recomputed_layers: usize) -> Result<Forward> {
        let frozen = if lowest == 0 { Vec::new() } else { Decoder::infer_together(self, decoders, lowest, &mut [])? };
        let mut frozen = frozen.into_iter();
        let entered = decoders.iter().map(|decoder| record_entry(decoder, lowest, frozen.next()));
        let ((entries, mut streams), mut kept) = (entered.collect::<Result<(Vec<_>, Vec<_>)>>()?, Vec::new());
        let (owed, top) = (self.take_owed_update(), self.config().layer_count());
        self.ascend(lowest..top, |index| {
            let _updated = owed.as_ref().map(|changes| changes.make_one(index, top)).transpose()?;
            let run = |(decoder, [residual, normed]): (&&Decoder, Stream<Tensor>)| {
                if index - lowest >= recomputed_layers {
                    return record(decoder, index, [residual, normed]).map(|(tape, output)| (Kept::Tape(tape), output));
                }
                drop(normed);
                Ok((Kept::Input(self.kept_input(index, residual.clone())), run_unrecorded(decoder, index, residual)?))
            };
            let of_layer: Vec<_>;
            (of_layer, streams) = decoders.iter().zip(std::mem::take(&mut streams)).map(run).collect::<Result<_>>()?;
            let leaving = inputs_of(&of_layer);
            kept.push(of_layer);
            Ok(leaving)
        })?;
        Ok(Forward { entries, kept, streams })
    }

    /// 0 if the embedding trains, and the number of layers if only what is above them does.
    fn lowest_trainable_layer(&self) -> Option<usize> {
        let lowest = self.held.iter().find(|held| held.parameter.is_trainable())?;
        let above_layers = lowest.spec.layer.unwrap_or(self.config().layer_count());
        Some(if lowest.spec.is_below_layers { 0 } else { above_layers })
    }
}

fn inputs_of(kept: &[Kept]) -> Vec<Movable> {
    kept.iter().filter_map(Kept::input).collect()
}
