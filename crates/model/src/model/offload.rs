//! Which of a model's tensors travel between the host and the device, as its [`Placement`](crate::Placement) says.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::{Access, Movable, Tensor};

use super::{Held, Model};
use crate::options::LoadOptions;

/// What has been sent home and may still be on its way.
#[derive(Default)]
pub(crate) struct Departures(Vec<Movable>);

impl Departures {
    /// Sends `leaving` after the work so far. Its memory is free once this is dropped, which is best done a layer later.
    pub(crate) fn of(leaving: Vec<Movable>) -> Result<Self> {
        leaving.iter().try_for_each(Movable::release).map(|()| Self(leaving))
    }
}

impl Drop for Departures {
    fn drop(&mut self) {
        self.0.iter().for_each(Movable::settle);
    }
}

pub(crate) fn fetch(movables: &[Movable], access: Access) -> Result<()> {
    movables.iter().try_for_each(|movable| movable.fetch(access))
}

impl Held {
    /// Right after loading, so that the device never holds more than its share.
    pub(super) fn place(&self, LoadOptions { placement, host_memory, .. }: &LoadOptions) -> Result<()> {
        let on_host = placement.of_parameter(&self.spec);
        let weights = self.kept_weight().into_iter().filter(|_| on_host.weights);
        for movable in weights.chain(self.updated.master_storage().filter(|_| on_host.state)) {
            movable.give_home(host_memory);
            movable.send_home()?;
        }
        if let Some(gradient) = self.passing_gradient(placement.streams_layers()) {
            gradient.discard();
            if on_host.gradients {
                gradient.give_home(host_memory);
            }
        }
        Ok(())
    }

    /// Its gradient, if that takes memory only from its layer's backward pass to the update.
    pub(crate) fn passing_gradient(&self, streams_layers: bool) -> Option<Movable> {
        self.updated.gradient_storage().filter(|_| streams_layers && self.spec.running_layer().is_some())
    }
}

impl Model {
    /// Those of `held` that a layer runs with, and whose gradients its tape completes.
    pub(crate) fn run_by(&self, layer: usize) -> Range<usize> {
        let is_own = |held: &Held| held.spec.running_layer() == Some(layer);
        let ends = self.held.iter().position(is_own).zip(self.held.iter().rposition(is_own));
        let (first, last) = ends.expect("a layer has parameters");
        first..last + 1
    }

    /// A layer's weights, if they lie on the host.
    pub(super) fn travelling_weights(&self, layer: usize) -> Vec<Movable> {
        let own = self.placement.of(Some(layer)).weights.then(|| &self.held[self.run_by(layer)]);
        own.into_iter().flatten().flat_map(|held| held.kept_weight()).collect()
    }

    /// The same of its gradients.
    pub(crate) fn travelling_gradients(&self, layer: usize) -> Vec<Movable> {
        let own = self.placement.of(Some(layer)).gradients.then(|| &self.held[self.run_by(layer)]);
        own.into_iter().flatten().filter_map(|held| held.updated.gradient_storage()).collect()
    }

    /// A layer's input, to be kept for its backward pass.
    pub(crate) fn kept_input(&self, layer: usize, input: Tensor) -> Movable {
        let kept = Movable::new(input);
        if self.placement.of(Some(layer)).inputs {
            kept.give_home(&self.host_memory);
        }
        kept
    }
}
