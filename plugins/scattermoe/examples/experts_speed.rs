//! Checks the expert kernels, and times one layer with its routing, forward and backward.
//!
//! `cargo run --release --example experts_speed [check | time | cpu]`; with no argument it checks and then times.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use flashover_backend::check::{Finding, random_tensor, tolerance};
use flashover_backend::{Device, Parameter, Role, Tensor};
use flashover_cuda::Gpu;
use flashover_scattermoe::{GroupedExperts, self_test};
use flashover_slots::{ExpertWeights, Experts, Traced};

#[derive(Debug, Clone, Copy)]
struct Shape {
    name: &'static str,
    tokens: usize,
    /// Experts, hidden, intermediate.
    dims: [usize; 3],
    top_k: usize,
    /// This many experts are chosen by every token.
    favourites: usize,
    accumulate: bool,
}

const GRANITE_3B: Shape =
    Shape { name: "Granite 3B", tokens: 16_384, dims: [40, 1536, 512], top_k: 8, favourites: 0, accumulate: false };
const GRANITE_1B: Shape = Shape { name: "Granite 1B", dims: [32, 1024, 512], ..GRANITE_3B };
const SHAPES: [Shape; 9] = [
    GRANITE_3B,
    Shape { name: "  one expert takes every token", favourites: 1, ..GRANITE_3B },
    Shape { name: "  32 experts idle", favourites: 8, ..GRANITE_3B },
    Shape { name: "  accumulating", tokens: 12_288, accumulate: true, ..GRANITE_3B },
    Shape { name: "  accumulating", tokens: 8192, accumulate: true, ..GRANITE_3B },
    GRANITE_1B,
    Shape { name: "Qwen3-30B-A3B", dims: [128, 2048, 768], ..GRANITE_3B },
    Shape { name: "Qwen1.5-MoE", dims: [60, 2048, 1408], top_k: 4, ..GRANITE_3B },
    Shape { name: "Mixtral 8x7B", dims: [8, 4096, 14_336], top_k: 2, ..GRANITE_3B },
];

struct Layer {
    shape: Shape,
    hidden: Tensor,
    logits: Tensor,
    upstream: Tensor,
    weights: ExpertWeights,
}

impl Layer {
    fn new(device: Device, shape: Shape) -> Result<Self> {
        let (tokens, [experts, hidden, intermediate]) = (shape.tokens, shape.dims);
        // Scaled copies of one matrix, since drawing a billion numbers takes longer than the timing.
        let parameter = |name, rows: usize, columns: usize| {
            let stacked = Tensor::empty(device, &[experts, rows, columns], device.compute_dtype())?;
            let matrix = random_tensor(device, &[rows, columns], (columns as f32).sqrt().recip(), rows as u64)?;
            for expert in 0..experts {
                stacked.entry(expert).copy_from(&matrix.scaled(1.0 + expert as f32 / experts as f32)?)?;
            }
            Parameter::new(name, stacked, Role::Expert).trainable()
        };
        let (gate_up, down) =
            (parameter("gate_up", 2 * intermediate, hidden)?, parameter("down", hidden, intermediate)?);
        let mut logits = random_tensor(Device::Cpu, &[tokens, experts], 1.0, 1)?.to_vec::<f32>()?;
        logits.chunks_mut(experts).flat_map(|token| &mut token[..shape.favourites]).for_each(|logit| *logit += 3.5);
        Ok(Self {
            shape,
            hidden: random_tensor(device, &[tokens, hidden], 1.0, 2)?,
            logits: Tensor::from_slice(device, &[tokens, experts], &logits)?,
            upstream: random_tensor(device, &[tokens, hidden], 1.0, 3)?,
            weights: ExpertWeights::new(gate_up, down, shape.top_k, true),
        })
    }

    fn forward(&self) -> Result<Traced<2, 1>> {
        GroupedExperts.forward(self.hidden.clone(), self.logits.clone(), &self.weights)
    }

    /// The output, and the gradients of the inputs and weights.
    fn pass(&self) -> Result<Vec<Tensor>> {
        let parameters = [&self.weights.gate_up, &self.weights.down];
        if !self.shape.accumulate {
            parameters.into_iter().for_each(Parameter::reset_gradient);
        }
        let Traced { outputs, backward } = self.forward()?;
        let mut results = [&outputs[..], &backward([self.upstream.clone()])?].concat();
        for parameter in parameters {
            results.extend(parameter.summed_gradient()?);
        }
        Ok(results)
    }

    /// The seconds of one call, over about `duration`.
    fn time<T>(&self, duration: Duration, call: impl Fn(&Self) -> Result<T>) -> Result<f64> {
        let seconds_each = |calls: usize| -> Result<f64> {
            self.hidden.device().synchronize()?;
            let began = Instant::now();
            (0..calls).try_for_each(|_| call(self).map(drop))?;
            self.hidden.device().synchronize()?;
            Ok(began.elapsed().as_secs_f64() / calls as f64)
        };
        call(self)?;
        seconds_each((duration.as_secs_f64() / seconds_each(1)?).ceil() as usize)
    }

    fn flops(&self) -> f64 {
        (18 * self.shape.tokens * self.shape.top_k * self.shape.dims[1] * self.shape.dims[2]) as f64
    }
}

/// The name of each set of kernels that this GPU runs, and whether it is the portable one.
fn kernel_sets(gpu: &Gpu) -> &'static [(&'static str, bool)] {
    if gpu.capability() == (9, 0) { &[("Hopper", false), ("portable", true)] } else { &[("portable", true)] }
}

fn check(gpu: &'static Gpu) -> Result<()> {
    let device = Device::Cuda(gpu);
    let ragged = Shape { tokens: 5003, dims: [37, 1096, 520], top_k: 6, favourites: 1, ..GRANITE_3B };
    let (mut findings, mut results) = (Vec::new(), Vec::new());
    for &(_, portable_only) in kernel_sets(gpu) {
        gpu.set_portable_only(portable_only);
        findings.extend(self_test(device)?);
        results.push(Layer::new(device, ragged)?.pass()?);
    }
    if let [hopper, portable] = &results[..] {
        for (hopper, portable) in hopper.iter().zip(portable) {
            findings.push(Finding::of_tensors(
                format!("both sets: {hopper:?}"),
                hopper,
                portable,
                tolerance(device) / 10.0,
            )?);
        }
    }
    let failures = findings.iter().filter(|finding| !finding.passed()).inspect(|finding| println!("{finding}")).count();
    println!("{} of {} checks passed", findings.len() - failures, findings.len());
    ensure!(failures == 0, "the kernels are wrong");
    Ok(())
}

fn time(gpu: &'static Gpu) -> Result<()> {
    let mut table = format!("{:<32} {:>7} {:>9} {:>8} {:>8}", "layer", "tokens", "kernels", "ms", "TFLOP/s");
    for shape in SHAPES {
        let layer = Layer::new(Device::Cuda(gpu), shape)?;
        for &(set, portable_only) in kernel_sets(gpu) {
            gpu.set_portable_only(portable_only);
            // A card slows to its power limit within a fraction of a second, and training runs at that speed.
            layer.time(Duration::from_millis(400), Layer::pass)?;
            let seconds = layer.time(Duration::from_millis(400), Layer::pass)?;
            let (name, tokens, rate) = (shape.name, shape.tokens, layer.flops() / seconds / 1e12);
            table += &format!("\n{name:<32} {tokens:>7} {set:>9} {:>8.2} {rate:>8.0}", seconds * 1e3);
            gpu.start_profile();
            (0..10).try_for_each(|_| layer.pass().map(drop))?;
            println!("{shape:?}, {set} kernels, ten passes\n{}", gpu.finish_profile()?);
        }
    }
    println!("{table}");
    Ok(())
}

fn time_cpu() -> Result<()> {
    for tokens in [1, 256, 2048] {
        let (layer, duration) = (Layer::new(Device::Cpu, Shape { tokens, ..GRANITE_1B })?, Duration::from_secs(1));
        let [forward, pass] =
            [layer.time(duration, Layer::forward)?, layer.time(duration, Layer::pass)?].map(|it| it * 1e3);
        println!("{}, {tokens} tokens: forward {forward:.1} ms, with backward {pass:.1} ms", layer.shape.name);
    }
    Ok(())
}

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        None => check(Gpu::open(0)?).and_then(|()| time(Gpu::open(0)?)),
        Some("check") => check(Gpu::open(0)?),
        Some("time") => time(Gpu::open(0)?),
        Some("cpu") => time_cpu(),
        Some(other) => bail!("`{other}` is not one of check, time and cpu"),
    }
}
