//! Times the scans on a GPU, at 8,192 tokens: `cargo run --release -p flashover-scans --example scan_speed`.

use std::time::Instant;

use anyhow::Result;
use flashover_backend::check::random_tensor;
use flashover_backend::{DType, Device, Parameter};
use flashover_scans::ChunkedScan;
use flashover_slots::{Recurrence, Scan, ScanHeads, ScanWeights, Sequences};

const TOKENS: usize = 8192;
const RUNS: usize = 30;

fn main() -> Result<()> {
    let device = Device::cuda()?;
    for (name, recurrence, heads) in [
        ("gated DeltaNet, 16 and 32 heads of 128", Recurrence::GatedDeltaNet, ScanHeads::new([16, 128], [32, 128])),
        ("Mamba-2, 48 heads of 64 in one group", Recurrence::Mamba2, ScanHeads::new([1, 128], [48, 64])),
    ] {
        let parameter = |seed| {
            Parameter::in_float32("", random_tensor(device, &[heads.value_heads], 1.0, seed)?.cast(DType::F32)?)
                .trainable()
        };
        let skip = (recurrence == Recurrence::Mamba2).then(|| parameter(1)).transpose()?;
        let weights = ScanWeights::new(heads, parameter(2)?, parameter(3)?, skip);
        let random = |width, seed| random_tensor(device, &[TOKENS, width], 1.0, seed);
        let (inputs, gates) = (random(heads.input_width(), 4)?, random(weights.gate_width(), 5)?);
        let upstream = random(heads.value_width(), 6)?;
        for count in [1, 8, 64] {
            let sequences = Sequences::new(device, &Vec::from_iter((0..=TOKENS).step_by(TOKENS / count)))?;
            let milliseconds = |with_backward: bool| {
                device.synchronize()?;
                let started = Instant::now();
                for _ in 0..RUNS {
                    let traced = ChunkedScan.forward(inputs.clone(), gates.clone(), &weights, &sequences)?;
                    with_backward.then(|| (traced.backward)([upstream.clone()])).transpose()?;
                }
                device.synchronize().map(|()| 1e3 * started.elapsed().as_secs_f64() / RUNS as f64)
            };
            milliseconds(true)?;
            let (forward, both) = (milliseconds(false)?, milliseconds(true)?);
            println!("{name}, {count} sequences: forward {forward:.3} ms, backward {:.3} ms", both - forward);
        }
    }
    Ok(())
}
