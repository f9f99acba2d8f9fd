//! What a block sees while it runs.

use std::any::Any;

use anyhow::Result;
use flashover_backend::{Parameter, Tensor};
use flashover_slots::{Admitted, Projection, Routing, RoutingRule, Sequences, Slots, Tape, Traced, Var};

use super::router_log::RouterLog;
use crate::spec::name_in_layer;

/// Computes the experts at hand, from hidden states and logits with their routing, and any limit on its choices.
pub(crate) type LocalExperts<'a> = &'a dyn Fn([Tensor; 2], Routing, Option<Admitted>) -> Result<Traced<2, 1>>;

/// The model around a block. It keeps adapters and other ranks out of the block's sight.
pub(crate) trait Host {
    /// By its name in memory.
    fn parameter(&self, name: &str) -> &Parameter;

    /// The linear slot, and any adapter on that weight.
    fn project(&self, input: Tensor, projection: &Projection) -> Result<Traced<1, 1>>;

    /// Takes hidden states and logits to wherever their experts are, and brings back the sum of the outputs. `kept` is
    /// the choices of `routing` with [`Admitted::NONE`] for those to drop, if there are any.
    fn dispatch(
        &self,
        inputs: [Tensor; 2],
        routed: (&RoutingRule, Routing),
        kept: Option<Vec<i32>>,
        local: LocalExperts,
    ) -> Result<Traced<2, 1>>;
}

/// Why a batch is run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Training,
    Scoring,
    Generating,
}

/// What one block remembers of a text's earlier tokens, such as its KV cache.
pub(crate) type Cache = Option<Box<dyn Any>>;

/// One block's view of one batch.
pub struct Scope<'a> {
    pub(crate) tape: &'a mut Tape,
    pub(crate) slots: &'a Slots,
    pub(crate) sequences: &'a Sequences,
    /// `[T]`, or empty if there is none.
    pub(crate) padding: &'a [bool],
    pub(crate) mode: Mode,
    pub(crate) host: &'a dyn Host,
    pub(crate) routers: &'a RouterLog,
    /// `None` above the last layer.
    pub(crate) layer: Option<usize>,
    /// Set while generating.
    pub(crate) cache: Option<&'a mut Cache>,
}

impl Scope<'_> {
    /// By the name that its block gave it.
    pub(super) fn parameter(&self, name: &str) -> Parameter {
        let name = self.layer.map_or(name.to_owned(), |layer| name_in_layer(layer, name));
        self.host.parameter(&name).clone()
    }

    /// Records an operation with one output.
    pub(super) fn apply<const N: usize>(
        &mut self,
        inputs: [Var; N],
        operation: impl FnOnce(&Slots, &Sequences, [Tensor; N]) -> Result<Traced<N, 1>>,
    ) -> Result<Var> {
        let [output] = self.tape.apply(inputs, |inputs| operation(self.slots, self.sequences, inputs))?;
        Ok(output)
    }

    pub(super) fn project(&mut self, projection: &Projection, x: Var) -> Result<Var> {
        let host = self.host;
        self.apply([x], |_, _, [x]| host.project(x, projection))
    }

    /// The block's cache, while generating.
    pub(super) fn cache<T: Any + Default>(&mut self) -> Option<&mut T> {
        let cache = self.cache.as_mut()?.get_or_insert_with(|| Box::new(T::default()));
        Some(cache.downcast_mut().expect("a block has one kind of cache"))
    }
}

pub(crate) fn add([a, b]: [Tensor; 2]) -> Result<Traced<2, 1>> {
    Ok(Traced::new([a.add_scaled(&b, 1.0)?], |[gradient]| Ok([gradient.clone(), gradient])))
}
