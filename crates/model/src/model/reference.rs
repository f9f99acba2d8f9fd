//! The model as it was before a run, which an objective compares it with.
//!
//! Only the weights that training changes are kept twice, so under LoRA that is the adapter alone. They change places with
//! the present ones for the reference's passes, wherever each lies.

use anyhow::Result;
use flashover_backend::{Movable, Parameter};

use super::divided::own_part_of;
use super::{Model, TokenMatrix};
use crate::spec::ParameterSpec;

/// Pairs of what a model keeps of a weight now, and kept of it at first.
pub struct Reference(Vec<[Movable; 2]>);

impl Model {
    /// `load` gives a parameter as it was before the run, with the options that the model was loaded with.
    pub fn reference(&self, mut load: impl FnMut(&ParameterSpec) -> Result<Parameter>) -> Result<Reference> {
        let mut pairs = Vec::new();
        for held in &self.held {
            if !held.parameter.is_trainable() && !self.partly_trained.contains_key(&held.spec.name) {
                continue;
            }
            for (present, mut first) in held.kept_weight().into_iter().zip(load(&held.spec)?.weight_storage()) {
                if !held.divided.is_empty() {
                    first = own_part_of(&first, self.mesh().replicas(held.spec.role()))?;
                }
                if self.placement.of_parameter(&held.spec).weights {
                    first.give_home(&self.host_memory);
                    first.send_home()?;
                }
                pairs.push([present, first]);
            }
        }
        Ok(Reference(pairs))
    }

    /// Has the weights of its `reference` during `work`, which must not train it.
    pub fn as_reference<T>(&self, reference: &Reference, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let swap = || {
            reference.0.iter().for_each(|[present, first]| present.swap(first));
            self.token_matrices.values().try_for_each(TokenMatrix::refresh)
        };
        self.finish_update()?;
        let outcome = swap().and_then(|()| work());
        swap().and(outcome)
    }
}
