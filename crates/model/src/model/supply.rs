//! Has each layer's weights at hand for its turn, whether they lie on the host or are divided among ranks. While one
//! layer computes, the next arrives and the last one leaves. For a resident, undivided model it does nothing.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::Result;
use flashover_backend::{Access, Movable};
use flashover_distributed::Pending;

use super::Model;
use super::offload::{Departures, fetch};

pub(crate) struct Supply<'a> {
    model: &'a Model,
    /// Those whose turn has not ended, in order.
    layers: VecDeque<usize>,
    /// For the first of those.
    gathering: VecDeque<Vec<Pending>>,
}

impl<'a> Supply<'a> {
    /// Starts on the first of the `layers`.
    pub(crate) fn new(model: &'a Model, layers: impl Iterator<Item = usize>) -> Result<Self> {
        let mut supply = Self { model, layers: layers.collect(), gathering: VecDeque::new() };
        supply.prepare(1).map(|()| supply)
    }

    /// Begins the next layer's turn.
    pub(crate) fn begin(&mut self) -> Result<()> {
        self.prepare(2)?;
        self.gathering[0].drain(..).try_for_each(Pending::finish)
    }

    /// Ends it, and returns what can go home.
    pub(crate) fn end(&mut self) -> Vec<Movable> {
        let (layer, _) = self.layers.pop_front().zip(self.gathering.pop_front()).expect("a turn has begun");
        self.model.drop_gathered(layer);
        self.model.travelling_weights(layer)
    }

    /// Starts on the next `count` layers.
    fn prepare(&mut self, count: usize) -> Result<()> {
        // A gather needs this rank's part on the device, so that comes one layer earlier still.
        for &layer in self.layers.iter().take(count + usize::from(self.model.divides_weights())) {
            fetch(&self.model.travelling_weights(layer), Access::Read)?;
        }
        for &layer in self.layers.iter().take(count).skip(self.gathering.len()) {
            self.gathering.push_back(self.model.gather(layer)?);
        }
        Ok(())
    }
}

impl Model {
    /// Has `run` take each of the `layers` in turn, with its weights at hand. What it returns leaves with them.
    pub(crate) fn ascend(
        &self,
        layers: Range<usize>,
        mut run: impl FnMut(usize) -> Result<Vec<Movable>>,
    ) -> Result<()> {
        let (mut supply, mut _leaving) = (Supply::new(self, layers.clone())?, Departures::default());
        for layer in layers {
            supply.begin()?;
            let kept = run(layer)?;
            _leaving = Departures::of([supply.end(), kept].concat())?;
        }
        Ok(())
    }
}
