//! The tapes of one batch: one for what lies below the lowest trainable layer, and one for each layer from there up.

use anyhow::Result;
use flashover_backend::{Movable, Tensor};
use flashover_slots::{Tape, Var, VarId};

use crate::decoder::{Decoder, Stream};

/// What a layer leaves for its backward pass.
pub(super) enum Kept {
    Tape(Recording),
    /// The residual stream below it.
    Input(Movable),
}

impl Kept {
    pub(super) fn input(&self) -> Option<Movable> {
        if let Self::Input(residual) = self { Some(residual.clone()) } else { None }
    }

    /// The tape of layer `index`, which runs again if it kept only its input.
    pub(super) fn into_recording(self, decoder: &Decoder, index: usize) -> Result<Recording> {
        match self {
            Self::Tape(recording) => Ok(recording),
            Self::Input(residual) => Ok(record(decoder, index, restart(decoder, index, residual.take()?)?)?.0),
        }
    }
}

/// A tape with the ends that join it to its neighbours.
pub(super) struct Recording {
    tape: Tape,
    input: Option<Stream<VarId>>,
    output: Stream<VarId>,
}

impl Recording {
    fn finish(tape: Tape, input: Option<Stream<VarId>>, output: Stream) -> (Self, Stream<Tensor>) {
        (Self { tape, input, output: output.each_ref().map(Var::id) }, output.map(Var::into_value))
    }

    pub(super) fn backward(self, upstream: Stream<Option<Tensor>>) -> Result<Stream<Option<Tensor>>> {
        let seeds = self.output.into_iter().zip(upstream).filter_map(|(id, gradient)| Some((id, gradient?)));
        let mut gradients = self.tape.backward(seeds)?;
        Ok(self.input.map_or([None, None], |input| input.map(|id| gradients.take(id))))
    }
}

/// Records the first norm of layer `lowest`, on the stream from the frozen layers `below` it, or else on the embedding.
pub(super) fn record_entry(
    decoder: &Decoder,
    lowest: usize,
    below: Option<Stream<Tensor>>,
) -> Result<(Recording, Stream<Tensor>)> {
    let mut tape = Tape::recording();
    let residual = match below.map(|[residual, _]| residual) {
        Some(residual) => tape.input(residual),
        None => decoder.embed(&mut tape)?,
    };
    let output = decoder.enter(&mut tape, lowest, residual)?;
    Ok(Recording::finish(tape, None, output))
}

pub(super) fn record(decoder: &Decoder, index: usize, input: Stream<Tensor>) -> Result<(Recording, Stream<Tensor>)> {
    let mut tape = Tape::recording();
    let input = input.map(|tensor| tape.input(tensor));
    let ids = input.each_ref().map(Var::id);
    let output = decoder.layer(&mut tape, index, input, &mut [])?;
    Ok(Recording::finish(tape, Some(ids), output))
}

/// The first run of a recomputed layer. Like the second, it starts from the residual stream alone: a fused norm may
/// round differently, and the routers would then choose other experts in the backward pass than in the forward.
pub(super) fn run_unrecorded(decoder: &Decoder, index: usize, residual: Tensor) -> Result<Stream<Tensor>> {
    let tape = &mut Tape::discarding();
    let input = restart(decoder, index, residual)?.map(|tensor| tape.input(tensor));
    Ok(decoder.layer(tape, index, input, &mut [])?.map(Var::into_value))
}

/// A layer's input, again. The norm's backward pass is on the tape of the layer below.
fn restart(decoder: &Decoder, index: usize, residual: Tensor) -> Result<Stream<Tensor>> {
    let tape = &mut Tape::discarding();
    let residual = tape.input(residual);
    Ok(decoder.enter(tape, index, residual)?.map(Var::into_value))
}
