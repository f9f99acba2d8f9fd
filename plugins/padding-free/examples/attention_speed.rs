//! Checks flash attention and times it, with each set of kernels that the machine can run:
//!
//! ```text
//! cargo run --release -p flashover-padding-free --example attention_speed [check | cpu]
//! ```
//!
//! `check` stops after the checks, which suits `compute-sanitizer`. `cpu` times the CPU instead.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flashover_backend::check::{Finding, random_tensor, tolerance};
use flashover_backend::{Device, Tensor};
use flashover_core::Registration;
use flashover_cuda::Gpu;
use flashover_padding_free::FlashAttention;
use flashover_slots::{Attention, AttentionOptions, Heads, Sequences};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// A card slows down to its power limit within a few tenths of a second, and training sees that speed.
const WARM_UP: Duration = Duration::from_millis(500);
const TIMED_RUNS: usize = 40;

struct Workload {
    name: String,
    heads: Heads,
    sequences: Sequences,
    qkv: Tensor,
    upstream: Tensor,
}

impl Workload {
    fn new(device: Device, name: &str, lengths: &[usize], heads: Heads) -> Result<Self> {
        let bounds: Vec<usize> = (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect();
        let tokens = bounds[lengths.len()];
        Ok(Self {
            name: format!("{name}, {tokens} tokens, {}/{} heads of {}", heads.query, heads.key_value, heads.size),
            heads,
            sequences: Sequences::new(device, &bounds)?,
            qkv: random_tensor(device, &[tokens, heads.qkv_width()], 1.0, 1)?,
            upstream: random_tensor(device, &[tokens, heads.query_width()], 1.0, 2)?,
        })
    }

    /// The output and the gradient of `qkv`.
    fn run(&self) -> Result<[Tensor; 2]> {
        let options = AttentionOptions::new((self.heads.size as f32).sqrt().recip(), None);
        let traced = FlashAttention::default().forward(self.qkv.clone(), &self.heads, &options, &self.sequences)?;
        let ([output], [gradient]) = (traced.outputs, (traced.backward)([self.upstream.clone()])?);
        Ok([output, gradient])
    }

    fn warm_up(&self) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < WARM_UP {
            self.run()?;
            self.qkv.device().synchronize()?;
        }
        Ok(())
    }
}

/// Lengths of instruction data: lognormal, with a mean of about 142.
fn short_lengths(count: usize) -> Vec<usize> {
    let mut generator = SmallRng::seed_from_u64(0);
    let mut normal = || (0..12).map(|_| generator.random::<f64>()).sum::<f64>() - 6.0;
    (0..count).map(|_| (142.0 * (0.6 * normal() - 0.18).exp()).ceil() as usize).collect()
}

fn report(title: &str, findings: &[Finding]) -> Result<()> {
    let failures: Vec<_> = findings.iter().filter(|finding| !finding.passed()).collect();
    failures.iter().for_each(|finding| println!("{finding}"));
    let worst = findings.iter().map(|finding| finding.error).fold(0.0, f64::max);
    println!("{title}: {} of {} failed, largest error {worst:.1e}", failures.len(), findings.len());
    ensure!(failures.is_empty(), "a check failed");
    Ok(())
}

/// The name of each set that the card runs, and whether it is the portable one.
fn kernel_sets(gpu: &Gpu) -> Vec<(&'static str, bool)> {
    gpu.set_portable_only(false);
    [("portable", true)].into_iter().chain(gpu.use_hopper_kernels().then_some(("Hopper", false))).collect()
}

fn check(gpu: &'static Gpu) -> Result<()> {
    let device = Device::Cuda(gpu);
    let plugin = Registration::all()?.into_iter().find(|plugin| plugin.name() == "flash_attention");
    for (name, portable) in kernel_sets(gpu) {
        gpu.set_portable_only(portable);
        report(name, &plugin.context("the plugin is not linked")?.self_test(device)?)?;
    }
    if gpu.use_hopper_kernels() {
        let lengths = [&[4099, 1][..], &short_lengths(20), &[2500]].concat();
        for heads in [Heads::new(12, 4, 64), Heads::new(8, 2, 128)] {
            let workload = Workload::new(device, "Hopper against portable", &lengths, heads)?;
            let [portable, hopper] = [true, false].map(|portable| {
                gpu.set_portable_only(portable);
                workload.run()
            });
            let finding = |(portable, hopper)| Finding::of_tensors("", &hopper, &portable, tolerance(device));
            let findings: Result<Vec<_>> = portable?.into_iter().zip(hopper?).map(finding).collect();
            report(&workload.name, &findings?)?;
        }
    }
    Ok(())
}

fn time_gpu(gpu: &'static Gpu) -> Result<()> {
    for heads in [Heads::new(24, 8, 64), Heads::new(32, 8, 128), Heads::new(32, 4, 128)] {
        for (name, lengths) in [("long", vec![4096; 4]), ("short", short_lengths(128))] {
            let workload = Workload::new(Device::Cuda(gpu), name, &lengths, heads)?;
            for (set, portable) in kernel_sets(gpu) {
                gpu.set_portable_only(portable);
                workload.warm_up()?;
                gpu.start_profile();
                (0..TIMED_RUNS).try_for_each(|_| workload.run().map(drop))?;
                let mut kernels = gpu.finish_profile()?.kernels;
                kernels.sort_by(|a, b| a.name.cmp(&b.name));
                println!("\n{}, {set}", workload.name);
                let row = |name: &str, seconds: f64, flops: usize| {
                    let (micros, rate) = (seconds * 1e6 / TIMED_RUNS as f64, flops as f64 / seconds / 1e12);
                    println!("  {name:<28} {micros:>6.0} us {rate:>5.0} TFLOP/s");
                };
                kernels.iter().for_each(|kernel| row(&kernel.name, kernel.seconds, kernel.flops));
                let backward = || kernels.iter().filter(|kernel| kernel.name != "attention_forward");
                row("all backward", backward().map(|it| it.seconds).sum(), backward().map(|it| it.flops).sum());
            }
        }
    }
    Ok(())
}

fn time_cpu() -> Result<()> {
    for (name, lengths) in [("long", vec![2048]), ("short", vec![150; 8])] {
        let workload = Workload::new(Device::Cpu, name, &lengths, Heads::new(16, 8, 64))?;
        let mut best = Duration::MAX;
        for _ in 0..10 {
            let began = Instant::now();
            workload.run()?;
            best = best.min(began.elapsed());
        }
        println!("{} on the {}: {best:.1?} forward and backward", workload.name, Device::Cpu);
    }
    Ok(())
}

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        None => Gpu::open(0).and_then(|gpu| check(gpu).and_then(|()| time_gpu(gpu))),
        Some("check") => check(Gpu::open(0)?),
        Some("cpu") => time_cpu(),
        Some(other) => bail!("unknown argument `{other}`; give `check`, `cpu` or none"),
    }
}
