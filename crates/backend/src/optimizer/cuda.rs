//! The optimizer step on the GPU: three launches for all parameters together.

use anyhow::Result;
use flashover_cuda::{Argument, DevicePointer, Gpu, Launch, Module, kernel_module};

use super::{Moments, Step};
use crate::{DType, Device, Tensor};

kernel_module!(static ADAMW = Module::new("adamw", include_str!("../../kernels/adamw.cu")));

/// As in `adamw.cu`.
const THREADS: usize = 256;
const BLOCK_VALUES: usize = 32768;

/// One parameter, laid out as `Entry` in `adamw.cu`.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Entry {
    weight: DevicePointer,
    master: DevicePointer,
    first: DevicePointer,
    second: DevicePointer,
    gradient: DevicePointer,
    count: i64,
    first_block: i32,
    decays: i32,
}

impl Argument for Step {
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

pub(super) fn update(gpu: &'static Gpu, all_moments: &[Moments], gradients: &[Tensor], step: Step) -> Result<Tensor> {
    let (mut entries, mut blocks, mut update_bytes) = (Vec::new(), 0, 0);
    for (Moments { parameter, first, second }, gradient) in all_moments.iter().zip(gradients) {
        let (weight, exact) = (parameter.value()?, parameter.exact()?);
        let has_master = exact.dtype() == DType::F32;
        entries.push(Entry {
            weight: weight.pointer(),
            master: if has_master { exact.pointer() } else { 0 },
            first: first.pointer(),
            second: second.pointer(),
            gradient: gradient.pointer(),
            count: weight.len() as i64,
            first_block: i32::try_from(blocks)?,
            decays: parameter.decays().into(),
        });
        blocks += weight.len().div_ceil(BLOCK_VALUES);
        update_bytes += 6 * exact.byte_len() + gradient.byte_len() + usize::from(has_master) * weight.byte_len();
    }
    let device = Device::Cuda(gpu);
    let words: &[i32] = bytemuck::cast_slice(&entries);
    let (table, count) = (Tensor::from_slice(device, &[words.len()], words)?, entries.len() as i32);
    let (squares, norm) = (Tensor::empty(device, &[blocks], DType::F32)?, Tensor::empty(device, &[1], DType::F32)?);
    let (over_all, gradient_bytes) = (Launch::new(blocks, THREADS), gradients.iter().map(Tensor::byte_len).sum());
    // SAFETY: the table lists live tensors with their sizes, and `squares` has a value for each block.
    unsafe {
        gpu.launch(&ADAMW, "gradient_squares", over_all.bytes(gradient_bytes), &[&table, &count, &squares])?;
        gpu.launch(&ADAMW, "gradient_norm", Launch::new(1, 1024), &[&squares, &(blocks as i32), &norm])?;
        gpu.launch(&ADAMW, "adamw", over_all.bytes(update_bytes), &[&table, &count, &norm, &step])?;
    }
    Ok(norm)
}
