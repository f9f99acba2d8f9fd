//! Chains slots' backward closures, so that a model is written forward only.

use std::collections::HashMap;

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};

/// Takes the gradients of `M` outputs, adds to the parameters' gradients, and returns the gradients of `N` inputs.
/// A gradient has the shape and format of its tensor.
pub type Backward<const N: usize, const M: usize> = Box<dyn FnOnce([Tensor; M]) -> Result<[Tensor; N]>>;

/// The `M` outputs of an operation on `N` tensors, with its backward pass. Inference just drops the closure.
pub struct Traced<const N: usize, const M: usize> {
    /// The outputs.
    pub outputs: [Tensor; M],
    /// It owns whatever the operation keeps.
    pub backward: Backward<N, M>,
}

impl<const N: usize, const M: usize> Traced<N, M> {
    /// See the fields.
    pub fn new(outputs: [Tensor; M], backward: impl FnOnce([Tensor; M]) -> Result<[Tensor; N]> + 'static) -> Self {
        Self { outputs, backward: Box::new(backward) }
    }

    /// Runs `next` on the outputs, and joins the two backward passes.
    pub fn then<const K: usize>(self, next: impl FnOnce([Tensor; M]) -> Result<Traced<M, K>>) -> Result<Traced<N, K>> {
        let (Traced { outputs, backward: later }, earlier) = (next(self.outputs)?, self.backward);
        Ok(Traced::new(outputs, |upstream| earlier(later(upstream)?)))
    }
}

impl Traced<1, 1> {
    /// Gives the operation's `input` as a second output, whose gradient is added to the operation's own.
    pub fn passing_on(self, input: Tensor) -> Traced<1, 2> {
        let Self { outputs: [output], backward } = self;
        Traced::new([output, input], move |[upstream, passed]| {
            let [own] = backward([upstream])?;
            Ok([passed.add_scaled(&own, 1.0)?])
        })
    }
}

/// Names a [`Var`] on its tape without keeping its tensor alive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct VarId(usize);

/// A tensor on a [`Tape`].
#[derive(Debug, Clone)]
pub struct Var {
    value: Tensor,
    id: VarId,
}

impl Var {
    /// Its tensor.
    pub fn value(&self) -> &Tensor {
        &self.value
    }

    /// Its tensor.
    pub fn into_value(self) -> Tensor {
        self.value
    }

    /// For giving or taking its gradient.
    pub fn id(&self) -> VarId {
        self.id
    }
}

/// Gradients by variable.
#[derive(Debug, Default)]
pub struct Gradients(HashMap<VarId, Tensor>);

impl Gradients {
    /// Removes one. `None` if no seeded variable depends on it.
    pub fn take(&mut self, id: VarId) -> Option<Tensor> {
        self.0.remove(&id)
    }

    fn add(&mut self, id: VarId, gradient: Tensor) -> Result<()> {
        let sum = match self.take(id) {
            Some(earlier) => earlier.add_scaled(&gradient, 1.0)?,
            None => gradient,
        };
        self.0.insert(id, sum);
        Ok(())
    }

    /// The gradients of an operation's outputs: zeros for one that nothing used, and `None` if that is all of them.
    fn take_outputs<const M: usize>(&mut self, outputs: &[Output; M]) -> Result<Option<[Tensor; M]>> {
        if !outputs.iter().any(|output| self.0.contains_key(&output.id)) {
            return Ok(None);
        }
        let take = |output: &Output| {
            self.take(output.id).map_or_else(|| Tensor::zeros(output.device, &output.shape, output.dtype), Ok)
        };
        Ok(outputs.iter().map(take).collect::<Result<Vec<_>>>()?.try_into().ok())
    }
}

struct Output {
    id: VarId,
    device: Device,
    shape: Vec<usize>,
    dtype: DType,
}

type Record = Box<dyn FnOnce(&mut Gradients) -> Result<()>>;

/// A record of operations, to be run backward once.
pub struct Tape {
    records: Option<Vec<Record>>,
    variables: usize,
}

impl Tape {
    /// A tape that keeps what the backward pass needs.
    pub fn recording() -> Self {
        Self { records: Some(Vec::new()), variables: 0 }
    }

    /// A tape that keeps nothing, for passes without a backward.
    pub fn discarding() -> Self {
        Self { records: None, variables: 0 }
    }

    /// Puts a tensor on the tape.
    pub fn input(&mut self, value: Tensor) -> Var {
        self.variables += 1;
        Var { value, id: VarId(self.variables) }
    }

    /// Runs an operation and records its backward. An input that is not cloned may be overwritten by it.
    pub fn apply<const N: usize, const M: usize>(
        &mut self,
        inputs: [Var; N],
        operation: impl FnOnce([Tensor; N]) -> Result<Traced<N, M>>,
    ) -> Result<[Var; M]> {
        let input_ids = inputs.each_ref().map(Var::id);
        let Traced { outputs, backward } = operation(inputs.map(Var::into_value))?;
        let variables = outputs.map(|output| self.input(output));
        if let Some(records) = &mut self.records {
            let outputs = variables.each_ref().map(|Var { value, id }| Output {
                id: *id,
                device: value.device(),
                shape: value.shape().to_vec(),
                dtype: value.dtype(),
            });
            records.push(Box::new(move |gradients| {
                let Some(upstream) = gradients.take_outputs(&outputs)? else { return Ok(()) };
                input_ids
                    .into_iter()
                    .zip(backward(upstream)?)
                    .try_for_each(|(id, gradient)| gradients.add(id, gradient))
            }));
        }
        Ok(variables)
    }

    /// Runs the records in reverse from the given gradients, freeing what each kept as it goes, and returns the
    /// gradients of the tape's inputs.
    pub fn backward(self, seeds: impl IntoIterator<Item = (VarId, Tensor)>) -> Result<Gradients> {
        let records = self.records.expect("a discarding tape has no backward pass");
        let mut gradients = Gradients::default();
        seeds.into_iter().try_for_each(|(id, gradient)| gradients.add(id, gradient))?;
        records.into_iter().rev().try_for_each(|record| record(&mut gradients))?;
        Ok(gradients)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `[2x, 3x]`.
    fn fork([x]: [Tensor; 1]) -> Result<Traced<1, 2>> {
        Ok(Traced::new([x.scaled(2.0)?, x.scaled(3.0)?], |[a, b]| Ok([a.scaled(2.0)?.add_scaled(&b, 3.0)?])))
    }

    #[test]
    fn gradients_sum_over_uses_and_skip_unused_outputs() -> Result<()> {
        let scalar = |value: f32| Tensor::from_slice(Device::Cpu, &[1], &[value]);
        let mut tape = Tape::recording();
        let (x, unrelated) = (tape.input(scalar(1.0)?), tape.input(scalar(1.0)?));
        let [doubled, _] = tape.apply([x.clone()], fork)?;
        let [_, sixfold] = tape.apply([doubled.clone()], fork)?;
        tape.apply([unrelated.clone()], fork)?;
        let mut gradients = tape.backward([(doubled.id(), scalar(10.0)?), (sixfold.id(), scalar(1.0)?)])?;
        assert_eq!(gradients.take(x.id()).unwrap().to_vec::<f32>()?, [26.0]);
        assert!(gradients.take(unrelated.id()).is_none());
        Ok(())
    }
}
