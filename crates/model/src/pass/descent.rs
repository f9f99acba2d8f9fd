//! What travels during a round's backward pass: layers come from the host, and their gradients are added up among the
//! ranks and then leave, each while the next layer computes.

use anyhow::Result;
use flashover_backend::{Access, Movable, Tensor};

use crate::model::{Departures, Model, Reduction, fetch};

pub(super) struct Descent<'a> {
    model: &'a Model,
    reduction: Reduction<'a>,
    departures: Departures,
    /// The layer whose gradients the ranks are adding up.
    reducing: Option<usize>,
    /// Set in a step's last round. The norm needs each gradient, and takes it on its way out.
    departed_squares: Option<&'a mut Vec<Tensor>>,
}

impl<'a> Descent<'a> {
    pub(super) fn new(model: &'a Model, departed_squares: Option<&'a mut Vec<Tensor>>) -> Self {
        let reduction = Reduction::new(model, departed_squares.is_some());
        Self { model, reduction, departures: Departures::default(), reducing: None, departed_squares }
    }

    /// Starts bringing what the backward pass of a layer needs, with any gradients from earlier rounds.
    pub(super) fn fetch(&self, layer: usize, inputs: &[Movable]) -> Result<()> {
        fetch(&self.model.travelling_weights(layer), Access::Read)?;
        fetch(inputs, Access::Read)?;
        fetch(&self.model.travelling_gradients(layer), Access::Write)
    }

    /// After that backward pass.
    pub(super) fn leave(&mut self, layer: usize) -> Result<()> {
        self.reduction.start_from(self.model.run_by(layer).start)?;
        let is_alone = self.model.mesh().world().size() == 1;
        let complete = if is_alone { Some(layer) } else { self.reducing.replace(layer) };
        let gradients = self.counted(complete)?;
        self.departures = Departures::of([self.model.travelling_weights(layer), gradients].concat())?;
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.reduction.finish()?;
        let gradients = self.counted(self.reducing)?;
        Departures::of(gradients).map(drop)
    }

    /// The gradients of a layer that leave now.
    fn counted(&mut self, layer: Option<usize>) -> Result<Vec<Movable>> {
        let Some(layer) = layer else { return Ok(Vec::new()) };
        let (model, gradients) = (self.model, self.model.travelling_gradients(layer));
        if let Some(squares) = self.departed_squares.as_mut().filter(|_| !gradients.is_empty()) {
            squares.push(model.owned_squares(model.held[model.run_by(layer)].iter())?);
        }
        Ok(gradients)
    }
}
