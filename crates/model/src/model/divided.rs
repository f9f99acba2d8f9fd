//! ZeRO stage 3: a weight of which each of its replicas keeps a part, and which is whole only while its layer runs.

use anyhow::Result;
use flashover_backend::{Movable, Role, Tensor};
use flashover_distributed::{Collective, Group, Pending};

use super::{Held, Model};

/// One of the tensors that such a weight is stored in.
pub(crate) struct Divided {
    /// Vacant between its layer's turns.
    whole: Movable,
    /// Flat: this rank's [part](Group::part) of it.
    own: Movable,
}

impl Held {
    /// Keeps only this rank's part of the weight, among its `replicas`. `first` is the first value of that part, in the
    /// whole parameter.
    pub(super) fn divide(&mut self, replicas: &Group, first: usize) -> Result<()> {
        for whole in self.parameter.weight_storage() {
            let own = own_part_of(&whole, replicas)?;
            whole.discard();
            self.divided.push(Divided { whole, own });
        }
        if !self.parameter.is_packed() {
            (self.updated, self.updated_start) = (self.updated.stored_in(self.divided[0].own.clone())?, first);
        }
        Ok(())
    }

    /// What holds its weight between its layer's turns.
    pub(crate) fn kept_weight(&self) -> Vec<Movable> {
        match self.divided.is_empty() {
            true => self.parameter.weight_storage(),
            false => self.divided.iter().map(|divided| divided.own.clone()).collect(),
        }
    }
}

impl Model {
    /// Whether any weight is divided.
    pub(crate) fn divides_weights(&self) -> bool {
        self.mesh().sharding().divides_weights(Role::Shared)
    }

    /// Starts making a layer's weights whole (all-gather). They may be used once all of the result has finished.
    pub(super) fn gather(&self, layer: usize) -> Result<Vec<Pending>> {
        let mut gathering = Vec::new();
        for role in [Role::Shared, Role::Expert] {
            let (replicas, mut shares) = (self.mesh().replicas(role), Vec::new());
            for Divided { whole, own } in
                self.divided_in(layer).filter(|(held, _)| held.spec.role() == role).map(|it| it.1)
            {
                let whole = whole.write()?;
                own_part(&whole, replicas).copy_from(&own.read()?)?;
                shares.push(Collective::ShareParts(whole));
            }
            gathering.push(replicas.start(shares)?);
        }
        Ok(gathering)
    }

    /// Frees what [`Model::gather`] made.
    pub(super) fn drop_gathered(&self, layer: usize) {
        self.divided_in(layer).for_each(|(_, divided)| divided.whole.discard());
    }

    fn divided_in(&self, layer: usize) -> impl Iterator<Item = (&Held, &Divided)> {
        let own = self.divides_weights().then(|| &self.held[self.run_by(layer)]).into_iter().flatten();
        own.flat_map(|held| held.divided.iter().map(move |divided| (held, divided)))
    }
}

/// A copy of this rank's part.
pub(super) fn own_part_of(whole: &Movable, replicas: &Group) -> Result<Movable> {
    let part = own_part(&whole.read()?, replicas);
    let own = part.empty_like()?;
    own.copy_from(&part).map(|()| Movable::new(own))
}

fn own_part(whole: &Tensor, replicas: &Group) -> Tensor {
    whole.reshape(&[whole.len()]).rows(replicas.part(whole.len()))
}
