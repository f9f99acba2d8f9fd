//! RMS norms of the queries and keys, done within the fused rows so that those need not be split and joined.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::{DType, Device, Parameter, Tensor, host};
use flashover_cuda::{Argument, Gpu, Launch, Module, kernel_module};
use flashover_slots::Traced;
use rayon::prelude::*;

use super::{ROW_THREADS, WARP_SIZE};

kernel_module!(static QK_NORM = Module::new("qk_norm", include_str!("../../kernels/qk_norm.cu")));

/// The tokens of one task on the CPU. It is fixed, so that sums do not depend on the number of threads.
const HOST_TOKENS: usize = 32;
/// The floats of shared memory that a block of the backward kernel aims to stay within.
const SHARED_FLOATS: usize = 2048;

/// A row is the queries, the keys and the values. Queries and keys consist of spans, each as wide as their weight.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Layout {
    row_width: u32,
    query_spans: u32,
    query_width: u32,
    key_spans: u32,
    key_width: u32,
    /// Added to the weights.
    offset: f32,
}

impl Argument for Layout {
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

impl Layout {
    /// Each span's columns in a row, and its weight's place in the two weights end to end.
    fn spans(self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let (query, key) = (self.query_width as usize, self.key_width as usize);
        let queries = std::iter::repeat_n(0..query, self.query_spans as usize);
        let keys = std::iter::repeat_n(query..query + key, self.key_spans as usize);
        queries.chain(keys).scan(0, |end, weight| {
            *end += weight.len();
            Some((*end - weight.len()..*end, weight))
        })
    }
}

/// Norms the first `query_columns` of `qkv` with the first weight, and the first half of the rest with the second.
pub(crate) fn qk_norm(
    qkv: Tensor,
    query_columns: usize,
    weights: &[Parameter; 2],
    [epsilon, offset]: [f32; 2],
) -> Result<Traced<1, 1>> {
    let [tokens, row_width] = qkv.dims();
    let [query_width, key_width] = weights.each_ref().map(|weight| weight.shape()[0]);
    let (query_spans, key_spans) = (query_columns / query_width, (row_width - query_columns) / 2 / key_width);
    assert_eq!(query_spans * query_width + 2 * key_spans * key_width, row_width, "the weights do not tile {qkv:?}");
    let layout = Layout {
        row_width: row_width as u32,
        query_spans: query_spans as u32,
        query_width: query_width as u32,
        key_spans: key_spans as u32,
        key_width: key_width as u32,
        offset,
    };
    let (output, [query, key]) = (qkv.empty_like()?, values(weights)?);
    match qkv.device() {
        Device::Cpu => {
            forward_on_host(&mut output.write(), &qkv.read(), &joined(&query, &key, offset), layout, epsilon)
        }
        Device::Cuda(gpu) => {
            let launch = Launch::over(tokens * (query_spans + 2 * key_spans) * WARP_SIZE).bytes(2 * qkv.byte_len());
            // SAFETY: the spans tile each row, as asserted, and are as wide as their weights.
            unsafe {
                gpu.launch(
                    &QK_NORM,
                    "qk_norm",
                    launch,
                    &[&output, &qkv, &query, &key, &layout, &(tokens as i32), &epsilon],
                )
            }?;
        }
    }
    let weights = weights.clone();
    Ok(Traced::new([output], move |[upstream]| {
        let (gradient, [query, key]) = (upstream.into_unique()?, values(&weights)?);
        let sums = match qkv.device() {
            Device::Cpu => {
                let sums = backward_on_host(
                    &mut gradient.write(),
                    &qkv.read(),
                    &joined(&query, &key, offset),
                    layout,
                    epsilon,
                );
                Tensor::from_slice(Device::Cpu, &[sums.len()], &sums)?
            }
            Device::Cuda(gpu) => backward_on_gpu(gpu, &gradient, &qkv, [&query, &key], layout, epsilon)?,
        };
        weights[0].add_gradient(&sums.rows(0..query_width))?;
        weights[1].add_gradient(&sums.rows(query_width..query_width + key_width))?;
        Ok([gradient])
    }))
}

fn values([query, key]: &[Parameter; 2]) -> Result<[Tensor; 2]> {
    Ok([query.value()?, key.value()?])
}

fn joined(query: &Tensor, key: &Tensor, offset: f32) -> Vec<f32> {
    query.read::<f32>().iter().chain(&*key.read::<f32>()).map(|weight| weight + offset).collect()
}

fn inverse_rms(values: &[f32], epsilon: f32) -> f32 {
    (host::dot(values, values) / values.len() as f32 + epsilon).sqrt().recip()
}

fn forward_on_host(output: &mut [f32], input: &[f32], weights: &[f32], layout: Layout, epsilon: f32) {
    let width = layout.row_width as usize;
    output.par_chunks_mut(width).zip(input.par_chunks(width)).with_min_len(HOST_TOKENS).for_each(|(output, input)| {
        output.copy_from_slice(input);
        for (columns, weight) in layout.spans() {
            let scale = inverse_rms(&input[columns.clone()], epsilon);
            output[columns].iter_mut().zip(&weights[weight]).for_each(|(value, weight)| *value *= scale * weight);
        }
    });
}

/// Turns the output's gradient into the input's, and returns those of the two weights end to end.
fn backward_on_host(gradient: &mut [f32], input: &[f32], weights: &[f32], layout: Layout, epsilon: f32) -> Vec<f32> {
    let width = layout.row_width as usize;
    let task = |(gradient, input): (&mut [f32], &[f32])| {
        let mut sums = vec![0.0; weights.len()];
        for (gradient, input) in gradient.chunks_mut(width).zip(input.chunks(width)) {
            for (columns, weight) in layout.spans() {
                let (gradient, input) = (&mut gradient[columns.clone()], &input[columns]);
                let scale = inverse_rms(input, epsilon);
                for (((gradient, value), sum), weight) in
                    gradient.iter_mut().zip(input).zip(&mut sums[weight.clone()]).zip(&weights[weight])
                {
                    *sum += *gradient * value * scale;
                    *gradient *= weight;
                }
                let along = host::dot(gradient, input) * scale * scale / input.len() as f32;
                gradient
                    .iter_mut()
                    .zip(input)
                    .for_each(|(gradient, value)| *gradient = scale * (*gradient - value * along));
            }
        }
        sums
    };
    let tasks = gradient.par_chunks_mut(HOST_TOKENS * width).zip(input.par_chunks(HOST_TOKENS * width));
    let partial: Vec<Vec<f32>> = tasks.map(task).collect();
    (0..weights.len()).map(|column| partial.iter().map(|sums| sums[column]).sum()).collect()
}

/// As [`backward_on_host`].
fn backward_on_gpu(
    gpu: &'static Gpu,
    gradient: &Tensor,
    input: &Tensor,
    [query, key]: [&Tensor; 2],
    layout: Layout,
    epsilon: f32,
) -> Result<Tensor> {
    let ([tokens, _], spans) = (input.dims(), (layout.query_spans + layout.key_spans) as usize);
    let widest = query.len().max(key.len());
    let warps = (SHARED_FLOATS / widest).clamp(1, 4);
    // About as many warps as the card holds at once.
    let blocks = (gpu.multiprocessors() * 32 / spans).clamp(1, tokens.max(1)).div_ceil(warps);
    let (groups, columns) = (blocks * warps, layout.spans().map(|(columns, _)| columns.len()).sum());
    let partial = Tensor::empty(input.device(), &[groups, columns], DType::F32)?;
    let sums = Tensor::empty(input.device(), &[query.len() + key.len()], DType::F32)?;
    let launch = Launch::new([blocks, spans], warps * WARP_SIZE).shared_bytes(warps * widest * size_of::<f32>());
    let (launch, reduction) =
        (launch.bytes(3 * input.byte_len()), Launch::new(sums.len(), ROW_THREADS).bytes(partial.byte_len()));
    let (tokens, groups) = (tokens as i32, groups as i32);
    // SAFETY: the spans tile each row; `partial` has a row for each warp along x, and `sums` a value for each block.
    unsafe {
        gpu.launch(
            &QK_NORM,
            "qk_norm_backward",
            launch,
            &[gradient, &partial, input, query, key, &layout, &tokens, &epsilon],
        )?;
        gpu.launch(&QK_NORM, "qk_norm_weight_gradient", reduction, &[&sums, &partial, &layout, &groups])?;
    }
    Ok(sums)
}
