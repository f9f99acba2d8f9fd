//! The convolution slot. It keeps only its input.

use anyhow::Result;
use flashover_backend::host::{sigmoid, vectorized};
use flashover_backend::{DType, Device, Parameter, Tensor};
use flashover_cuda::{Argument, Launch, Module, kernel_module};
use flashover_slots::{Convolution, ConvolutionWeights, Footprint, Hardware, Plain, Sequences, Traced, notice_once};
use rayon::prelude::*;

kernel_module!(static CONVOLUTION = Module::new("convolution", include_str!("../kernels/convolution.cu")));

/// As in `convolution.cu`: the widest filter, and the channels and tokens of one thread.
const TAPS: usize = 4;
const CHANNELS: usize = 4;
const RUN_TOKENS: usize = 64;
const THREADS: usize = 128;

pub(crate) struct SlidingConvolution;

fn fits_the_kernel([channels, width]: [usize; 2]) -> bool {
    channels.is_multiple_of(CHANNELS) && width <= TAPS
}

impl Convolution for SlidingConvolution {
    fn forward(&self, input: Tensor, weights: &ConvolutionWeights, sequences: &Sequences) -> Result<Traced<1, 1>> {
        let dims = weights.dims_for(&input, sequences);
        if input.device() != Device::Cpu && !fits_the_kernel(dims) {
            notice_once(format!(
                "the convolution's kernel takes multiples of {CHANNELS} channels and up to {TAPS} taps, not {dims:?}; \
                 using the plain one, which is slower"
            ));
            return Plain.forward(input, weights, sequences);
        }
        let call = Call { input, weights: weights.clone(), positions: sequences.positions(), dims };
        Ok(Traced::new([call.forward()?], move |[upstream]| Ok([call.backward(&upstream)?])))
    }

    fn memory(&self, hardware: Hardware, dims: [usize; 2]) -> Footprint {
        match hardware.is_gpu && !fits_the_kernel(dims) {
            true => Convolution::memory(&Plain, hardware, dims),
            false => Footprint::per_token(0, if hardware.is_gpu { dims[0] } else { size_of::<f32>() * dims[0] }),
        }
    }
}

struct Call {
    /// `[tokens, channels]`.
    input: Tensor,
    weights: ConvolutionWeights,
    positions: Tensor,
    /// The channels, and the filter's width.
    dims: [usize; 2],
}

impl Call {
    fn forward(&self) -> Result<Tensor> {
        let output = self.input.empty_like()?;
        match self.input.device() {
            Device::Cpu => {
                self.for_each_sum(&output, |_, sum| if self.weights.silu { sum * sigmoid(sum) } else { sum })
            }
            Device::Cuda(_) => self.launch("causal_convolution", 2, &[&output]),
        }?;
        Ok(output)
    }

    fn backward(&self, upstream: &Tensor) -> Result<Tensor> {
        upstream.assert_like(&self.input);
        let (ConvolutionWeights { weight, bias, .. }, [channels, width]) = (&self.weights, self.dims);
        let (gradient, runs) = (self.input.empty_like()?, self.input.shape()[0].div_ceil(RUN_TOKENS));
        let trains = weight.is_trainable() || bias.iter().any(Parameter::is_trainable);
        let partials = trains.then(|| Tensor::empty(gradient.device(), &[runs, channels * (width + 1)], DType::F32));
        let partials = partials.transpose()?;
        match self.input.device() {
            Device::Cpu => self.backward_on_cpu(upstream, &gradient, partials.as_ref()),
            Device::Cuda(_) => self.launch("causal_convolution_backward", 3, &[&gradient, &partials, upstream]),
        }?;
        if let Some(sums) = partials.as_ref().map(Tensor::sum_rows).transpose()? {
            weight.add_gradient(&sums.rows(0..channels * width))?;
            bias.iter().try_for_each(|bias| bias.add_gradient(&sums.rows(channels * width..sums.len())))?;
        }
        Ok(gradient)
    }

    /// `first` are the arguments in which the two kernels differ, of which `passes` are like the input.
    fn launch(&self, kernel: &'static str, passes: usize, first: &[&dyn Argument]) -> Result<()> {
        let (Device::Cuda(gpu), [tokens, channels]) = (self.input.device(), self.input.dims()) else { unreachable!() };
        let (weight, bias) =
            (self.weights.weight.value()?, self.weights.bias.as_ref().map(Parameter::value).transpose()?);
        let threads = tokens.div_ceil(RUN_TOKENS) * (channels / CHANNELS);
        let launch = Launch::new(threads.div_ceil(THREADS), THREADS).bytes(passes * self.input.byte_len());
        let [tokens, channels, width, silu] =
            &[tokens, channels, self.dims[1], self.weights.silu.into()].map(|it| it as i32);
        let common: [&dyn Argument; 8] = [&self.input, &weight, &bias, &self.positions, tokens, channels, width, silu];
        // SAFETY: `dims_for` has checked the input and the weights, and the other tensors have the input's sizes.
        unsafe { gpu.launch(&CONVOLUTION, kernel, launch, &[first, &common].concat()) }
    }

    /// For each lag, every channel's tap.
    fn taps(&self) -> Result<Vec<Vec<f32>>> {
        let (weight, width) = (self.weights.weight.value()?.to_vec::<f32>()?, self.dims[1]);
        Ok((0..width).rev().map(|tap| weight.iter().skip(tap).step_by(width).copied().collect()).collect())
    }

    /// How many of its latest inputs each token sees, its own included.
    fn lags(&self) -> Vec<usize> {
        let positions = self.positions.read::<i32>();
        positions.iter().enumerate().map(|(token, &it)| self.dims[1].min(token.min(it as usize) + 1)).collect()
    }

    /// Fills `target` with `finish(a value's place, its sum before the activation)`.
    fn for_each_sum(&self, target: &Tensor, finish: impl Fn(usize, f32) -> f32 + Sync) -> Result<()> {
        let (taps, lags, input, channels) = (self.taps()?, self.lags(), &*self.input.read::<f32>(), self.dims[0]);
        let bias = self.weights.bias.as_ref().map_or(Ok(vec![0.0; channels]), |bias| bias.value()?.to_vec())?;
        target.write::<f32>().par_chunks_mut(channels).enumerate().for_each(|(token, sums)| {
            vectorized(
                #[inline(always)]
                || {
                    sums.copy_from_slice(&bias);
                    (0..lags[token]).for_each(|lag| add_products(sums, &taps[lag], &input[(token - lag) * channels..]));
                    (token * channels..).zip(sums).for_each(|(at, sum)| *sum = finish(at, *sum));
                },
            );
        });
        Ok(())
    }

    fn backward_on_cpu(&self, upstream: &Tensor, gradient: &Tensor, partials: Option<&Tensor>) -> Result<()> {
        let (of_sums, upstream, [channels, width]) = (upstream.empty_like()?, &*upstream.read::<f32>(), self.dims);
        self.for_each_sum(&of_sums, |at, sum| {
            upstream[at] * if self.weights.silu { sigmoid(sum) * (1.0 + sum * (1.0 - sigmoid(sum))) } else { 1.0 }
        })?;
        let (taps, lags, of_sums, input) =
            (self.taps()?, self.lags(), &*of_sums.read::<f32>(), &*self.input.read::<f32>());
        gradient.write::<f32>().par_chunks_mut(channels).enumerate().for_each(|(token, gradient)| {
            gradient.fill(0.0);
            for lag in (0..width).filter(|&lag| lags.get(token + lag).is_some_and(|&seen| lag < seen)) {
                add_products(gradient, &taps[lag], &of_sums[(token + lag) * channels..]);
            }
        });
        let Some(partials) = partials else { return Ok(()) };
        partials.write::<f32>().par_chunks_mut(channels * (width + 1)).enumerate().for_each(|(run, partials)| {
            let (mut by_lag, (of_weight, of_bias)) =
                (vec![vec![0.0; channels]; width], partials.split_at_mut(channels * width));
            of_bias.fill(0.0);
            for token in run * RUN_TOKENS..lags.len().min((run + 1) * RUN_TOKENS) {
                let own = &of_sums[token * channels..][..channels];
                of_bias.iter_mut().zip(own).for_each(|(sum, term)| *sum += term);
                (0..lags[token])
                    .for_each(|lag| add_products(&mut by_lag[lag], own, &input[(token - lag) * channels..]));
            }
            of_weight.iter_mut().enumerate().for_each(|(at, sum)| *sum = by_lag[width - 1 - at % width][at / width]);
        });
        Ok(())
    }
}

#[inline(always)]
fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
}
