//! NEFTune's noise (Jain et al. 2023, arXiv 2310.05914), which follows from a seed and is the same on both devices.

use anyhow::Result;
use flashover_backend::{Device, Tensor, host};
use flashover_cuda::{Launch, Module, kernel_module};

use super::ROW_THREADS;

kernel_module!(static NOISE = Module::new("noise", include_str!("../../kernels/noise.cu")).also_float32());

/// `[T, H]`, with each value moved by up to its row's bound, either way.
pub(crate) fn add_noise(input: &Tensor, bounds: &[f32], seed: u32) -> Result<Tensor> {
    let ([rows, width], device, output) = (input.dims(), input.device(), input.empty_like()?);
    input.assert_is(device, &[bounds.len(), width], device.compute_dtype());
    let Device::Cuda(gpu) = device else {
        for (at, (sum, value)) in output.write::<f32>().iter_mut().zip(input.read::<f32>().iter()).enumerate() {
            *sum = value + bounds[at / width] * ((host::noise(seed, at) >> 8) as f32 / (1 << 23) as f32 - 1.0);
        }
        return Ok(output);
    };
    let (bounds, launch) = (Tensor::from_slice(device, &[rows], bounds)?, Launch::new(rows, ROW_THREADS));
    // SAFETY: both tensors have a row of `width` for each bound.
    unsafe {
        gpu.launch(
            &NOISE,
            "add_noise",
            launch.bytes(2 * input.byte_len()),
            &[&output, input, &bounds, &(width as i32), &seed],
        )
    }?;
    Ok(output)
}

#[cfg(test)]
mod tests {
    use flashover_backend::DType;

    use super::*;

    #[test]
    fn each_row_gets_uniform_noise_up_to_its_bound() {
        let zeros = Tensor::zeros(Device::Cpu, &[2, 20_000], DType::F32).unwrap();
        let noise = add_noise(&zeros, &[0.5, 3.0], 7).unwrap().to_vec::<f32>().unwrap();
        for (row, bound) in noise.chunks(20_000).zip([0.5, 3.0]) {
            let [mean, square] = [1, 2].map(|power| row.iter().map(|it| (it / bound).powi(power)).sum::<f32>() / 2e4);
            assert!(row.iter().all(|it| it.abs() <= bound) && mean.abs() < 0.02 && (square - 1.0 / 3.0).abs() < 0.01);
        }
    }
}
