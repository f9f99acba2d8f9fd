//! Keeps the ranks that hold the same weights in step: their gradients are added up, and their updates shared.

use std::ops::Range;

use anyhow::{Context, Result};
use flashover_backend::{Parameter, Tensor, sum_of_squares};
use flashover_distributed::moe::{MAX_GROUP_SIZE, ParameterGroup, split_groups};
use flashover_distributed::{Collective, Pending};

use super::{Held, Model};

impl Model {
    /// What this rank's optimizer updates: each parameter, or under ZeRO its flat shard of it.
    pub fn updated_parameters(&self) -> impl Iterator<Item = &Parameter> + Clone {
        self.held.iter().map(|held| &held.updated)
    }

    /// The sum of the squares of those gradients' values that this rank answers for.
    pub(crate) fn owned_squares<'a>(&self, all: impl Iterator<Item = &'a Held>) -> Result<Tensor> {
        let mut owned = Vec::new();
        for held in all {
            owned.extend(held.updated.summed_gradient()?.map(|gradient| self.owned_part(held, &gradient)));
        }
        sum_of_squares(self.device(), &owned)
    }

    /// Gives each rank the shards of these parameters that the others update, unless their weights stay divided.
    pub(super) fn share_shards(&self, all: &[&Held]) -> Result<()> {
        let is_shared =
            |held: &&Held| self.mesh().sharding().divides_state(held.spec.role()) && held.divided.is_empty();
        for group in self.trainable_groups(all.iter().copied().filter(is_shared)) {
            group.parameters.iter().for_each(Parameter::reset_gradient);
            let shares = group.parameters.iter().map(|parameter| parameter.value().map(Collective::ShareParts));
            self.mesh().replicas(group.role()).start(shares.collect::<Result<_>>()?)?.finish()?;
        }
        Ok(())
    }

    /// Of a tensor in the shape of `held.updated`, the flat part that this rank answers for.
    pub(crate) fn owned_part(&self, held: &Held, tensor: &Tensor) -> Tensor {
        let owned = self.owned_by(held, self.mesh().world().rank());
        tensor.reshape(&[tensor.len()]).rows(owned.start - held.updated_start..owned.end - held.updated_start)
    }

    pub(crate) fn owned_by(&self, held: &Held, rank: usize) -> Range<usize> {
        self.mesh().sharding().owned(held.spec.role(), held.spec.padded_count(), rank)
    }

    fn trainable_groups<'a>(&self, held: impl Iterator<Item = &'a Held>) -> Vec<ParameterGroup> {
        let trainable = held.map(|held| held.parameter.clone()).filter(Parameter::is_trainable).collect();
        split_groups(vec![ParameterGroup::new("shared", trainable)], self.mesh().sharding(), Some(MAX_GROUP_SIZE))
    }
}

/// Adds up one round's gradients from the top of the model down, each layer's while the next one's are computed.
pub(crate) struct Reduction<'a> {
    model: &'a Model,
    /// Gradients that stay whole accumulate on their rank, and travel once in a step.
    is_last_round: bool,
    /// The parameters before this index have yet to start.
    remaining: usize,
    in_flight: Vec<Pending>,
    /// Shards, each with the buffer in which its part of a sum is arriving.
    arriving: Vec<(&'a Parameter, Tensor)>,
}

impl<'a> Reduction<'a> {
    pub(crate) fn new(model: &'a Model, is_last_round: bool) -> Self {
        Self { model, is_last_round, remaining: model.held.len(), in_flight: Vec::new(), arriving: Vec::new() }
    }

    /// Starts on the parameters from index `first` up, whose gradients for this round are complete. Those
    /// that were started before have then been added up.
    pub(crate) fn start_from(&mut self, first: usize) -> Result<()> {
        let (model, sharding) = (self.model, self.model.mesh().sharding());
        let ready = &model.held[first..std::mem::replace(&mut self.remaining, first)];
        if sharding.ranks() == 1 {
            return Ok(());
        }
        self.wait()?;
        for group in model.trainable_groups(ready.iter()) {
            let role = group.role();
            if sharding.replicas(role) == 1 || !(self.is_last_round || sharding.divides_gradient(role)) {
                continue;
            }
            let mut sums = Vec::new();
            for parameter in &group.parameters {
                let shard = &model.held_named(parameter.name())?.updated;
                let trained = |gradient: Option<Tensor>| gradient.context("a frozen parameter");
                sums.push(if sharding.divides_gradient(role) {
                    let own = Tensor::empty(shard.device(), shard.shape(), shard.dtype())?;
                    self.arriving.push((shard, own.clone()));
                    Collective::SumParts { whole: trained(parameter.take_gradient()?)?, own }
                } else if sharding.divides_state(role) {
                    let own = trained(shard.gradient()?.map(|write| write.tensor))?;
                    Collective::SumParts { whole: trained(parameter.summed_gradient()?)?, own }
                } else {
                    Collective::Sum(trained(parameter.summed_gradient()?)?)
                });
            }
            self.in_flight.push(model.mesh().replicas(role).start(sums)?);
        }
        Ok(())
    }

    pub(crate) fn finish(&mut self) -> Result<()> {
        self.start_from(0)?;
        self.wait()
    }

    fn wait(&mut self) -> Result<()> {
        self.in_flight.drain(..).try_for_each(Pending::finish)?;
        self.arriving.drain(..).try_for_each(|(shard, part)| shard.add_gradient(&part))
    }
}
