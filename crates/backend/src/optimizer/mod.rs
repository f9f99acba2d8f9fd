//! AdamW with clipping by the global norm, fused so that each value crosses memory once.

mod cpu;
mod cuda;
mod eight_bit;
mod moments;

use std::sync::Arc;

use anyhow::{Context, Result};

pub use self::moments::{Moment, Moments};
use crate::{DType, Device, Parameter, Tensor, noise_seed};

/// The settings of [`AdamW`]. The defaults are transformers'.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct AdamWSettings {
    /// The decay of the first moment.
    pub beta1: f64,
    /// The decay of the second moment.
    pub beta2: f64,
    /// Added to the denominator.
    pub epsilon: f64,
    /// Decoupled weight decay, for the parameters that take it.
    pub weight_decay: f64,
    /// Gradients are scaled down together to this norm; `None` leaves them.
    pub max_grad_norm: Option<f64>,
    /// For stochastic rounding.
    pub seed: u64,
    /// Whether each moment takes one byte, with a scale for each block of 256.
    pub eight_bit: bool,
}

impl Default for AdamWSettings {
    fn default() -> Self {
        Self {
            beta1: 0.9,
            beta2: 0.999,
            epsilon: 1e-8,
            weight_decay: 0.0,
            max_grad_norm: Some(1.0),
            seed: 42,
            eight_bit: false,
        }
    }
}

/// PyTorch's AdamW. bf16 weights and moments are rounded stochastically, since to nearest most updates would be lost.
#[derive(Debug)]
pub struct AdamW {
    settings: AdamWSettings,
    moments: Arc<[Moments]>,
    device: Device,
    steps: u64,
}

/// One step's constants, laid out as `Step` in `adamw.cu`.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Step {
    /// `1 - beta` for both moments.
    rates: [f32; 2],
    /// The learning rate over the first moment's bias correction.
    step_size: f32,
    /// One over the root of the second moment's bias correction.
    root_correction: f32,
    epsilon: f32,
    /// What weight decay multiplies a weight by.
    kept_share: f32,
    /// Infinite if clipping is off.
    max_norm: f32,
    seed: u32,
}

/// A step of an [`AdamW`] that has begun. It can be applied to some parameters at a time.
#[derive(Clone)]
pub struct Update {
    moments: Arc<[Moments]>,
    norm: Tensor,
    step: Step,
}

impl Update {
    /// The gradients' norm before clipping, as one float32. If that is not finite, no weight or moment changes.
    pub fn norm(&self) -> Tensor {
        self.norm.clone()
    }

    /// Those of [`AdamW::moments`].
    pub fn moments(&self) -> &[Moments] {
        &self.moments
    }

    /// Updates the parameters at these places among the moments, and resets their gradients. What of their weights and
    /// moments lies on the host must have been fetched for writing.
    pub fn apply(&self, numbers: &[usize]) -> Result<()> {
        let numbered: Vec<_> = numbers.iter().map(|&number| (number, &self.moments[number])).collect();
        let gradients = gradients_of(numbered.iter().map(|(_, moments)| *moments))?;
        match self.norm.device() {
            Device::Cpu => cpu::update(&numbered, &gradients, &self.norm, self.step),
            Device::Cuda(gpu) => cuda::update(gpu, &numbered, &gradients, &self.norm, self.step),
        }?;
        numbered.iter().for_each(|(_, moments)| moments.parameter.reset_gradient());
        Ok(())
    }
}

impl AdamW {
    /// Zero moments for the trainable ones of `parameters`, which are on one device and each listed once.
    pub fn new<'a>(parameters: impl IntoIterator<Item = &'a Parameter>, settings: AdamWSettings) -> Result<Self> {
        Self::placing(parameters, settings, |_| Ok(()))
    }

    /// The same, and `place` may move each parameter's moments off the device before the next one's are made.
    pub fn placing<'a>(
        parameters: impl IntoIterator<Item = &'a Parameter>,
        settings: AdamWSettings,
        place: impl Fn(&Moments) -> Result<()>,
    ) -> Result<Self> {
        let trainable = parameters.into_iter().filter(|parameter| parameter.is_trainable());
        let placed = |parameter| Moments::zeros(parameter, settings.eight_bit).and_then(|it| place(&it).map(|()| it));
        let moments = trainable.map(placed).collect::<Result<Arc<[_]>>>()?;
        let device = moments.first().context("no parameter is trainable")?.parameter.device();
        let mut optimizer = Self { settings, moments, device, steps: 0 };
        optimizer.set_steps(0);
        Ok(optimizer)
    }

    /// Updates the weights and resets the gradients, without waiting for the device.
    ///
    /// Returns the gradients' norm before clipping, as one float32. If that is not finite, no weight or moment changed.
    pub fn step(&mut self, learning_rate: f64) -> Result<Tensor> {
        let squares = sum_of_squares(self.device, &gradients_of(self.moments())?)?;
        let update = self.begin(learning_rate, &squares)?;
        update.apply(&Vec::from_iter(0..self.moments.len())).map(|()| update.norm)
    }

    /// Counts a step. `squares` is the [`sum_of_squares`] of all gradients, those of other optimizers included.
    pub fn begin(&mut self, learning_rate: f64, squares: &Tensor) -> Result<Update> {
        assert_eq!((squares.len(), squares.dtype(), squares.device()), (1, DType::F32, self.device));
        self.set_steps(self.steps + 1);
        let AdamWSettings { beta1, beta2, epsilon, weight_decay, max_grad_norm, seed, .. } = self.settings;
        let correction = |beta: f64| 1.0 - beta.powf(self.steps as f64);
        let step = Step {
            rates: [(1.0 - beta1) as f32, (1.0 - beta2) as f32],
            step_size: (learning_rate / correction(beta1)) as f32,
            root_correction: correction(beta2).sqrt().recip() as f32,
            epsilon: epsilon as f32,
            kept_share: (1.0 - learning_rate * weight_decay) as f32,
            max_norm: max_grad_norm.map_or(f32::INFINITY, |norm| norm as f32),
            seed: noise_seed(&[seed, self.steps]),
        };
        let norm = match self.device {
            Device::Cpu => Tensor::from_slice(self.device, &[1], &[squares.read::<f32>()[0].sqrt()]),
            Device::Cuda(gpu) => cuda::norm(gpu, squares),
        }?;
        Ok(Update { moments: self.moments.clone(), norm, step })
    }

    /// The state of each trainable parameter.
    pub fn moments(&self) -> &[Moments] {
        &self.moments
    }

    /// Continues a run that has taken `steps` steps.
    pub fn set_steps(&mut self, steps: u64) {
        self.steps = steps;
        let next_seed = noise_seed(&[self.settings.seed, steps + 1]);
        self.moments.iter().for_each(|moments| moments.parameter.seed_rounding(next_seed));
    }
}

fn gradients_of<'a>(all: impl IntoIterator<Item = &'a Moments>) -> Result<Vec<Tensor>> {
    all.into_iter().map(|moments| moments.parameter.summed_gradient()?.context("a frozen parameter")).collect()
}

/// Of all the values of `gradients`, which are in the device's compute format or float32, as one float32. The order is fixed.
pub fn sum_of_squares(device: Device, gradients: &[Tensor]) -> Result<Tensor> {
    let fits = |it: &Tensor| it.device() == device && [device.compute_dtype(), DType::F32].contains(&it.dtype());
    assert!(gradients.iter().all(fits), "{gradients:?}");
    match device {
        Device::Cpu => {
            Tensor::from_slice(device, &[1], &[gradients.iter().map(cpu::sum_of_squares).sum::<f64>() as f32])
        }
        Device::Cuda(gpu) => cuda::sum_of_squares(gpu, gradients),
    }
}
