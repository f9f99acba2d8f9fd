//! RMSNorm on the GPU and on the CPU.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{Norm, NormWeights, Traced};

kernel_module!(static KERNELS = Module::new("simple_norm", include_str!("norm.cu")));

pub(crate) struct SimpleNorm {
    pub(crate) threads: usize,
}

/// What the forward pass keeps for the backward.
struct Kept {
    /// `[tokens, hidden]`.
    input: Tensor,
    /// `[hidden]`.
    weight: Tensor,
    /// Float32 `[tokens]`: `1 / sqrt(mean(input²) + epsilon)`.
    scales: Tensor,
    /// A block for each row.
    launch: Launch,
}

impl Norm for SimpleNorm {
    fn rms(&self, input: Tensor, weights: &NormWeights) -> Result<Traced<1, 1>> {
        let ([tokens, _], parameter) = (input.dims(), weights.weight.clone());
        let scales = Tensor::empty(input.device(), &[tokens], DType::F32)?;
        let kept = Kept { input, weight: parameter.value()?, scales, launch: Launch::new(tokens, self.threads) };
        Ok(Traced::new([kept.forward(weights.epsilon)?], move |[upstream]| {
            if parameter.is_trainable() {
                parameter.add_gradient(&kept.weight_gradient(&upstream)?)?;
            }
            Ok([kept.input_gradient(&upstream)?])
        }))
    }
}

impl Kept {
    /// Also fills `scales`.
    fn forward(&self, epsilon: f32) -> Result<Tensor> {
        let Self { input, weight, scales, launch } = self;
        let (hidden, output) = (weight.len(), input.empty_like()?);
        if let Device::Cuda(gpu) = input.device() {
            // SAFETY: each block stays within its row of tensors that have a row for each block.
            unsafe {
                gpu.launch(&KERNELS, "forward", *launch, &[input, weight, &(hidden as i64), &epsilon, &output, scales])?
            };
        } else {
            let (input, weight, mut scales) = (input.read::<f32>(), weight.read::<f32>(), scales.write::<f32>());
            for (scale, row) in scales.iter_mut().zip(input.chunks(hidden)) {
                *scale = (row.iter().map(|value| value * value).sum::<f32>() / hidden as f32 + epsilon).sqrt().recip();
            }
            for (at, output) in output.write::<f32>().iter_mut().enumerate() {
                *output = input[at] * scales[at / hidden] * weight[at % hidden];
            }
        }
        Ok(output)
    }

    fn input_gradient(&self, upstream: &Tensor) -> Result<Tensor> {
        let Self { input, weight, scales, launch } = self;
        let (hidden, gradient) = (weight.len(), input.empty_like()?);
        if let Device::Cuda(gpu) = input.device() {
            let columns = hidden as i64;
            // SAFETY: as in the forward pass, and `upstream` has the shape of `input`.
            unsafe {
                gpu.launch(
                    &KERNELS,
                    "input_gradient",
                    *launch,
                    &[input, weight, scales, upstream, &columns, &gradient],
                )?
            };
        } else {
            let (input, weight, upstream) = (input.read::<f32>(), weight.read::<f32>(), upstream.read::<f32>());
            let (weighted, mut gradient) = (|at: usize| upstream[at] * weight[at % hidden], gradient.write::<f32>());
            for (token, scale) in scales.read::<f32>().iter().enumerate() {
                let row = token * hidden..(token + 1) * hidden;
                let along_input = row.clone().map(|at| weighted(at) * input[at]).sum::<f32>() * scale * scale;
                row.for_each(|at| gradient[at] = scale * (weighted(at) - along_input / hidden as f32 * input[at]));
            }
        }
        Ok(gradient)
    }

    /// In float32, so that the parameter rounds the sum only once.
    fn weight_gradient(&self, upstream: &Tensor) -> Result<Tensor> {
        let Self { input, scales, .. } = self;
        let [tokens, hidden] = input.dims();
        let gradient = Tensor::zeros(input.device(), &[hidden], DType::F32)?;
        if let Device::Cuda(gpu) = input.device() {
            let (launch, rows, columns) = (Launch::over(hidden), tokens as i64, hidden as i64);
            // SAFETY: a thread reads only its column, and those past the last do nothing.
            unsafe {
                gpu.launch(&KERNELS, "weight_gradient", launch, &[input, scales, upstream, &rows, &columns, &gradient])?
            };
        } else {
            let (input, scales, mut gradient) = (input.read::<f32>(), scales.read::<f32>(), gradient.write::<f32>());
            for (at, upstream) in upstream.read::<f32>().iter().enumerate() {
                gradient[at % hidden] += upstream * input[at] * scales[at / hidden];
            }
        }
        Ok(gradient)
    }
}
