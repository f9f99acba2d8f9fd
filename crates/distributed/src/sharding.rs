//! Which rank holds which values.
//!
//! Neighbouring ranks share a layer's experts, since they exchange tokens in every layer and are likely on one node.
//! Ranks `ep_degree` apart hold the same experts. A parameter's replicas are the ranks that hold the same values of it:
//! all ranks for a shared one. ZeRO divides a parameter's optimizer state, gradient and weight among its replicas.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::Role;
use flashover_files::refuse;

use crate::Group;

/// Parts start at multiples of this many values, so that kernels can take them 16 bytes at a time.
pub(crate) const ALIGNMENT: usize = 8;

pub(crate) fn part_of(length: usize, rank: usize, size: usize) -> Range<usize> {
    let each = length.div_ceil(size).next_multiple_of(ALIGNMENT);
    (rank * each).min(length)..((rank + 1) * each).min(length)
}

/// How a model is divided among a job's ranks. The default is one rank that holds all of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharding {
    ranks: usize,
    ep_degree: usize,
    zero_stage: u8,
    context_size: usize,
}

impl Default for Sharding {
    fn default() -> Self {
        Self { ranks: 1, ep_degree: 1, zero_stage: 0, context_size: 1 }
    }
}

impl Sharding {
    /// Stage 1 divides the optimizer's state, stage 2 the gradients too, and stage 3 the layers' large weights as well.
    pub fn new(ranks: usize, ep_degree: usize, zero_stage: u8) -> Result<Self> {
        if ranks == 0 || !ranks.is_multiple_of(ep_degree) {
            refuse!("ep_degree is {ep_degree}, which does not divide the number of ranks, {ranks}");
        }
        if zero_stage > 3 {
            refuse!("zero_stage is {zero_stage}; it must be 0, 1, 2 or 3");
        }
        Ok(Self { ranks, ep_degree, zero_stage, context_size: 1 })
    }

    /// With so many neighbouring ranks sharing each batch, and each taking a part of its tokens.
    pub fn with_context_size(self, context_size: usize) -> Result<Self> {
        if !self.ranks.is_multiple_of(context_size) {
            refuse!(
                "context_parallel_size is {context_size}, which does not divide the number of ranks, {}",
                self.ranks
            );
        }
        Ok(Self { context_size, ..self })
    }

    /// How many ranks share each batch.
    pub fn context_size(self) -> usize {
        self.context_size
    }

    /// Its stage of ZeRO.
    pub fn zero_stage(self) -> u8 {
        self.zero_stage
    }

    /// How many ranks there are.
    pub fn ranks(self) -> usize {
        self.ranks
    }

    /// Among how many of them a layer's experts are divided.
    pub fn ep_degree(self) -> usize {
        self.ep_degree
    }

    /// How many ranks hold the same values of a parameter.
    pub fn replicas(self, role: Role) -> usize {
        self.ranks / self.divisions(role)
    }

    /// Whether its replicas divide its optimizer state.
    pub fn divides_state(self, role: Role) -> bool {
        self.zero_stage >= 1 && self.replicas(role) > 1
    }

    /// Whether they divide its gradient too, which then is whole only during its layer's backward pass.
    pub fn divides_gradient(self, role: Role) -> bool {
        self.zero_stage >= 2 && self.replicas(role) > 1
    }

    /// Whether they divide a layer's large weight too, which then is whole only while its layer runs.
    pub fn divides_weights(self, role: Role) -> bool {
        self.zero_stage >= 3 && self.replicas(role) > 1
    }

    /// Of a whole parameter's `length` values, or of its experts, those that `rank` computes with.
    pub fn held(self, role: Role, length: usize, rank: usize) -> Range<usize> {
        let (each, division) = (length / self.divisions(role), rank % self.divisions(role));
        division * each..(division + 1) * each
    }

    /// Of those, the values that it answers for when they are counted or saved. Each value is one rank's.
    pub fn owned(self, role: Role, length: usize, rank: usize) -> Range<usize> {
        let held = self.held(role, length, rank);
        let part = part_of(held.len(), rank / self.divisions(role), self.replicas(role));
        held.start + part.start..held.start + part.end
    }

    /// The values that its optimizer updates.
    pub fn updated(self, role: Role, length: usize, rank: usize) -> Range<usize> {
        if self.divides_state(role) { self.owned(role, length, rank) } else { self.held(role, length, rank) }
    }

    fn divisions(self, role: Role) -> usize {
        if role == Role::Expert { self.ep_degree } else { 1 }
    }
}

/// A sharding with its groups.
#[derive(Clone, Debug, Default)]
pub struct Mesh {
    sharding: Sharding,
    world: Group,
    expert_peers: Group,
    expert_replicas: Group,
    context: Group,
}

impl Mesh {
    /// All ranks of `world`, of which there are as many as `sharding` has, must call it.
    pub fn new(world: &Group, sharding: Sharding) -> Result<Self> {
        assert_eq!(world.size(), sharding.ranks, "the sharding is for another world");
        let expert_peers = world.split(|rank| rank / sharding.ep_degree)?;
        let expert_replicas = world.split(|rank| rank % sharding.ep_degree)?;
        let context = world.split(|rank| rank / sharding.context_size)?;
        Ok(Self { sharding, world: world.clone(), expert_peers, expert_replicas, context })
    }

    /// The bytes of the GPU that its groups' buffers take. See [`Group::warm_up`].
    pub fn warm_up(&self) -> Result<usize> {
        let context = Some(&self.context).filter(|context| context.size() != self.expert_peers.size());
        let parts = [&self.expert_peers, &self.expert_replicas]
            .into_iter()
            .chain(context)
            .filter(|it| it.size() < self.world.size());
        parts.chain([&self.world]).map(Group::warm_up).sum()
    }

    /// Who holds what.
    pub fn sharding(&self) -> Sharding {
        self.sharding
    }

    /// All ranks.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// The ranks that hold all the experts between them, this one included.
    pub fn expert_peers(&self) -> &Group {
        &self.expert_peers
    }

    /// The ranks that share this one's batches.
    pub fn context(&self) -> &Group {
        &self.context
    }

    /// The ranks that hold the same values of a parameter as this one.
    pub fn replicas(&self, role: Role) -> &Group {
        if role == Role::Expert { &self.expert_replicas } else { &self.world }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_value_is_owned_once_by_a_rank_that_updates_it(
            (degree, replicas, stage, each) in (1..5usize, 1..7usize, 0..4u8, 0..200usize),
            is_expert: bool,
        ) {
            let (sharding, length) = (Sharding::new(degree * replicas, degree, stage).unwrap(), degree * each);
            let role = if is_expert { Role::Expert } else { Role::Shared };
            let mut owners = vec![0; length];
            for rank in 0..sharding.ranks() {
                let (held, updated) = (sharding.held(role, length, rank), sharding.updated(role, length, rank));
                prop_assert!(held.start <= updated.start && updated.end <= held.end);
                prop_assert!(updated.is_empty() || (updated.start - held.start).is_multiple_of(ALIGNMENT));
                for value in sharding.owned(role, length, rank) {
                    prop_assert!(updated.contains(&value));
                    owners[value] += 1;
                }
            }
            prop_assert_eq!(owners, vec![1; length]);
        }
    }
}
