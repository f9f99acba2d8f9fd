//! What travels during a round's backward pass: layers come from the host or the other ranks, and their gradients are added up among the
//! ranks and then leave, each while the next layer computes.

use anyhow::Result;
use flashover_backend::{Access, Movable, Tensor};

use crate::model::{Departures, Model, Reduction, Supply, fetch};

pub(super) struct Descent<'a> {
    model: &'a Model,
    supply: Supply<'a>,
    reduction: Reduction<'a>,
    departures: Departures,
    /// The layer whose gradients the ranks are adding up.
    reducing: Option<usize>,
    /// Set in a step's last round. The norm needs each gradient, and takes it on its way out.
    departed_squares: Option<&'a mut Vec<Tensor>>,
}

impl<'a> Descent<'a> {
    /// Down to the `lowest` layer. It starts on the top one at once.
    pub(super) fn new(model: &'a Model, lowest: usize, departed_squares: Option<&'a mut Vec<Tensor>>) -> Result<Self> {
        let supply = Supply::new(model, (lowest..model.config().layer_count()).rev())?;
        let reduction = Reduction::new(model, departed_squares.is_some());
        Ok(Self { model, supply, reduction, departures: Departures::default(), reducing: None, departed_squares })
    }

    /// Before the backward pass of the next layer down.
    pub(super) fn enter(&mut self) -> Result<()> {
        self.supply.begin()
    }

    /// Starts bringing a layer's kept inputs, and any gradients from earlier rounds.
    pub(super) fn fetch(&self, layer: usize, inputs: &[Movable]) -> Result<()> {
        fetch(inputs, Access::Read)?;
        fetch(&self.model.travelling_gradients(layer), Access::Write)
    }

    /// After a layer's backward pass.
    pub(super) fn leave(&mut self, layer: usize) -> Result<()> {
        self.reduction.start_from(self.model.run_by(layer).start)?;
        let is_alone = self.model.mesh().world().size() == 1;
        let complete = if is_alone { Some(layer) } else { self.reducing.replace(layer) };
        let gradients = self.counted(complete)?;
        self.departures = Departures::of([self.supply.end(), gradients].concat())?;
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
