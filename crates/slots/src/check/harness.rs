//! Runs one case through a slot and through its reference, and compares all that they produce.

use anyhow::{Context, Result};
use flashover_backend::check::{Finding, random_tensor, tolerance};
use flashover_backend::{DType, Device, Parameter, Role, Tensor};

use crate::Traced;

/// Gives a case seeded inputs, the same for the slot and its reference, and collects its results.
pub(super) struct Trial {
    pub(super) device: Device,
    trainable: bool,
    draws: u64,
    parameters: Vec<Parameter>,
    results: Vec<(String, Tensor)>,
}

impl Trial {
    pub(super) fn random(&mut self, shape: &[usize], deviation: f32) -> Result<Tensor> {
        self.draws += 1;
        random_tensor(self.device, shape, deviation, self.draws)
    }

    /// Random rows, each around a mean of its own.
    pub(super) fn off_centre(&mut self, [rows, columns]: [usize; 2], deviation: f32) -> Result<Tensor> {
        let mut values = self.random(&[rows, columns], deviation)?.to_vec::<f32>()?;
        for (row, mean) in values.chunks_mut(columns).zip(self.random(&[rows], 2.0 * deviation)?.to_vec::<f32>()?) {
            row.iter_mut().for_each(|value| *value += mean);
        }
        Tensor::from_slice(self.device, &[rows, columns], &values)?.cast(DType::BF16)?.cast(self.device.compute_dtype())
    }

    /// The same parameter on every pass. Its gradient starts as NaN, which shows a write that leaves something out.
    pub(super) fn parameter(&mut self, name: &str, shape: &[usize], deviation: f32) -> Result<Parameter> {
        self.parameter_made_by(name, shape, deviation, |value| Ok(Parameter::new(name, value, Role::Shared)))
    }

    /// The same in float32 on any device, around `mean`.
    pub(super) fn float32_parameter(
        &mut self,
        name: &str,
        length: usize,
        [mean, deviation]: [f32; 2],
    ) -> Result<Parameter> {
        self.parameter_made_by(name, &[length], deviation, |value| {
            let values = Vec::from_iter(value.to_vec::<f32>()?.iter().map(|value| value + mean));
            Ok(Parameter::in_float32(name, Tensor::from_slice(value.device(), &[length], &values)?))
        })
    }

    fn parameter_made_by(
        &mut self,
        name: &str,
        shape: &[usize],
        deviation: f32,
        make: impl FnOnce(Tensor) -> Result<Parameter>,
    ) -> Result<Parameter> {
        if let Some(parameter) = self.parameters.iter().find(|parameter| parameter.name() == name) {
            return Ok(parameter.clone());
        }
        let value = self.random(shape, deviation)?;
        let parameter = make(value.clone())?;
        let parameter = if self.trainable { parameter.trainable()? } else { parameter };
        parameter.add_gradient(&value.scaled(f32::NAN)?)?;
        parameter.reset_gradient();
        self.parameters.push(parameter.clone());
        Ok(parameter)
    }

    pub(super) fn record(&mut self, name: impl Into<String>, tensor: &Tensor) -> Result<()> {
        self.results.push((name.into(), tensor.to_device(Device::Cpu)?.cast(DType::F32)?.into_unique()?));
        Ok(())
    }

    /// Some columns by themselves, so that larger values beside them hide no error.
    pub(super) fn record_columns(
        &mut self,
        name: &str,
        matrix: &Tensor,
        columns: std::ops::Range<usize>,
    ) -> Result<()> {
        let part = Tensor::empty(self.device, &[matrix.shape()[0], columns.len()], matrix.dtype())?;
        part.copy_columns(0, matrix, columns)?;
        self.record(name, &part)
    }

    /// Records the outputs, and returns the inputs' gradients for random upstream ones.
    pub(super) fn backward<const N: usize, const M: usize>(&mut self, traced: Traced<N, M>) -> Result<[Tensor; N]> {
        let mut upstream = Vec::new();
        for (index, output) in traced.outputs.iter().enumerate() {
            self.record(if M == 1 { "output".into() } else { format!("output {index}") }, output)?;
            upstream.push(self.random(output.shape(), 1.0)?.cast(output.dtype())?);
        }
        (traced.backward)(upstream.try_into().expect("one for each output"))
    }

    /// Records the outputs and the gradients of the named inputs.
    pub(super) fn trace<const N: usize, const M: usize>(
        &mut self,
        inputs: [&str; N],
        traced: Traced<N, M>,
    ) -> Result<()> {
        let gradients = self.backward(traced)?;
        inputs
            .iter()
            .zip(&gradients)
            .try_for_each(|(name, gradient)| self.record(format!("gradient of {name}"), gradient))
    }
}

/// Two passes with trainable parameters, whose gradients are first overwritten and then added to, and one with frozen.
fn results<S: ?Sized>(
    slot: &S,
    device: Device,
    case: &impl Fn(&S, &mut Trial) -> Result<()>,
) -> Result<Vec<(String, Tensor)>> {
    let mut trial = Trial { device, trainable: true, draws: 0, parameters: Vec::new(), results: Vec::new() };
    let mut all = Vec::new();
    for pass in ["", ", accumulating", ", frozen"] {
        if pass == ", frozen" {
            (trial.trainable, trial.parameters) = (false, Vec::new());
        }
        case(slot, &mut trial)?;
        for parameter in trial.parameters.clone() {
            if let Some(gradient) = parameter.summed_gradient()? {
                trial.record(format!("gradient of {}", parameter.name()), &gradient)?;
            }
        }
        all.extend(trial.results.drain(..).map(|(name, tensor)| (name + pass, tensor)));
        if trial.parameters.is_empty() {
            break;
        }
    }
    Ok(all)
}

/// The reference runs on the CPU, where all its arithmetic is float32.
pub(super) fn compare<S: ?Sized>(
    label: &str,
    [slot, reference]: [&S; 2],
    device: Device,
    case: impl Fn(&S, &mut Trial) -> Result<()>,
) -> Result<Vec<Finding>> {
    let actual = results(slot, device, &case).with_context(|| label.to_owned())?;
    let expected = results(reference, Device::Cpu, &case)?;
    assert_eq!(actual.len(), expected.len(), "{label} records the same results on both sides");
    let finding = |((name, actual), (_, expected)): (&(String, Tensor), &(String, Tensor))| {
        Finding::of_tensors(format!("{label}: {name}"), actual, expected, tolerance(device))
    };
    actual.iter().zip(&expected).map(finding).collect()
}
