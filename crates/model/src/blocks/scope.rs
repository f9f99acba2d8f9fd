//! What a block sees while it runs.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use flashover_backend::{Parameter, Tensor};
use flashover_slots::{Admitted, Precision, Projection, Routing, Sequences, Slots, Tape, Traced, Var};

use super::cache::{Cache, Continued};
use super::context::Context;
use super::loans::Loans;
use super::router_log::RouterLog;
use crate::ops;
use crate::spec::name_in_layer;

/// Computes the experts at hand, from hidden states and logits with their routing, and any limit on its choices.
pub(crate) type LocalExperts = Rc<dyn Fn([Tensor; 2], Routing, Option<Admitted>) -> Result<Traced<2, 1>>>;

/// Routes float32 logits as their layer does.
pub(crate) type Reroute = Box<dyn Fn(&Tensor) -> Result<Routing>>;

/// The model around a block. It keeps adapters and other ranks out of the block's sight.
pub(crate) trait Host {
    /// By its name in memory.
    fn parameter(&self, name: &str) -> &Parameter;

    /// `scale` times the rows of `table` that the batch's ids name.
    fn look_up(&self, table: &Parameter, scale: f32) -> Result<Traced<0, 1>>;

    /// That of the products of MLPs and experts.
    fn precision(&self) -> Precision;

    /// The linear slot, and any adapter on that weight.
    fn project(&self, input: Tensor, projection: &Projection) -> Result<Traced<1, 1>>;

    /// Whether that is only the plain slot's product, which another slot may then make in its place.
    fn is_plain(&self, projection: &Projection) -> bool;

    /// As [`Host::project`], with the input as a second output.
    fn project_passing_on(&self, input: Tensor, projection: &Projection) -> Result<Traced<1, 2>>;

    /// Takes hidden states and logits to wherever their experts are, and brings back the sum of the outputs. `kept` is
    /// the choices of `routing` with [`Admitted::NONE`] for those to drop, if there are any.
    fn dispatch(
        &self,
        inputs: [Tensor; 2],
        routed: (Routing, Reroute),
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

/// One block's view of one batch.
pub struct Scope<'a> {
    pub(crate) tape: &'a mut Tape,
    pub(crate) slots: &'a Slots,
    /// Of this rank's tokens. Only their positions hold for a batch that ranks share.
    pub(crate) sequences: &'a Sequences,
    pub(crate) context: &'a Context,
    /// `[T]`, or empty if there is none.
    pub(crate) padding: &'a [bool],
    pub(crate) mode: Mode,
    pub(crate) host: &'a dyn Host,
    pub(crate) routers: &'a RouterLog,
    pub(crate) loans: &'a Loans,
    /// `None` below the first layer and above the last.
    pub(crate) layer: Option<usize>,
    /// Set while generating.
    pub(crate) cache: Option<(&'a mut Cache, &'a Continued)>,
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

    /// Each output has its runs of the columns of `x`, end to end.
    pub(super) fn split<const N: usize>(&mut self, x: Var, runs: [Vec<Range<usize>>; N]) -> Result<[Var; N]> {
        self.tape.apply([x], |[x]| ops::split_columns(x, runs, self.sequences))
    }

    /// Into neighbouring runs of these widths.
    pub(super) fn split_into<const N: usize>(&mut self, x: Var, widths: [usize; N]) -> Result<[Var; N]> {
        let run = |at: usize| widths[..at].iter().sum()..widths[..=at].iter().sum();
        self.split(x, std::array::from_fn(|at| Vec::from([run(at)])))
    }

    /// The columns of the `parts`, side by side.
    pub(super) fn join<const N: usize>(&mut self, parts: [Var; N]) -> Result<Var> {
        self.apply(parts, |_, sequences, parts| ops::join_columns(parts, sequences))
    }

    /// The same values in rows of `width`.
    pub(super) fn reshape(&mut self, x: Var, width: usize) -> Result<Var> {
        let shape = x.value().dims::<2>();
        let reshaped = |x: Tensor| x.reshape(&[x.len() / width, width]);
        self.apply([x], |_, _, [x]| Ok(Traced::new([reshaped(x)], move |[upstream]| Ok([upstream.reshape(&shape)]))))
    }

    pub(super) fn scale(&mut self, x: Var, factor: f32) -> Result<Var> {
        if factor == 1.0 {
            return Ok(x);
        }
        self.apply([x], |_, _, [x]| {
            Ok(Traced::new([x.scaled(factor)?], move |[upstream]| Ok([upstream.scaled(factor)?])))
        })
    }

    pub(super) fn project(&mut self, projection: &Projection, x: Var) -> Result<Var> {
        let host = self.host;
        self.apply([x], |_, _, [x]| host.project(x, projection))
    }

    /// The output, and `x` for its other use. The backward pass then accumulates into the gradient of that use.
    pub(super) fn project_passing_on(&mut self, projection: &Projection, x: Var) -> Result<[Var; 2]> {
        self.tape.apply([x], |[x]| self.host.project_passing_on(x, projection))
    }
}

pub(crate) fn add([a, b]: [Tensor; 2]) -> Result<Traced<2, 1>> {
    Ok(Traced::new([a.add_scaled(&b, 1.0)?], |[gradient]| Ok([gradient.clone(), gradient])))
}
