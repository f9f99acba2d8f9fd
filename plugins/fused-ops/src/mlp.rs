//! A gated MLP on Hopper, with its activation in the epilogues of the products of `mlp_hopper.cu`.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{
    DevicePointer, Gpu, Launch, MOST_PRODUCT_VALUES, Module, TensorMap, kernel_module, plain_arguments,
};
use flashover_slots::{ExpertActivation, Linear, Plain, Projection, Traced};

use crate::odd_size;

kernel_module!(static MLP = Module::new("MLP for Hopper", include_str!("../kernels/mlp_hopper.cu")).hopper_only());

/// With fewer activations, as in decoding, the kernels' large tiles would leave most of the card idle.
const FEWEST_ACTIVATIONS: usize = 1 << 21;
/// As in the kernels.
const HALF_STRIP: usize = 64;

/// Mirrors `Mlp` there.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Problem {
    gates: DevicePointer,
    activations: DevicePointer,
    gradients: DevicePointer,
    counter: DevicePointer,
    /// The product's rows, columns and depth, and the intermediate size.
    sizes: [i32; 4],
}

plain_arguments!(Problem);

/// The card, if it runs these kernels.
pub(crate) fn gpu_of(device: Device) -> Option<&'static Gpu> {
    match device {
        Device::Cuda(gpu) if gpu.use_hopper_kernels() && device.compute_dtype() == DType::BF16 => Some(gpu),
        _ => None,
    }
}

pub(crate) fn gated(
    input: &Tensor,
    projections: &[Projection; 2],
    kind: ExpertActivation,
) -> Result<Option<Traced<1, 1>>> {
    let [forward, backward] = match kind {
        ExpertActivation::SwiGlu => ["swiglu_gate_up", "swiglu_projection_gradient"],
        ExpertActivation::GeGlu => ["geglu_gate_up", "geglu_projection_gradient"],
        _ => return Ok(None),
    };
    let ([gate_up, down], [tokens, hidden], device) = (projections.clone(), input.dims(), input.device());
    let size = down.weight.shape()[1];
    let activations = FEWEST_ACTIVATIONS..=MOST_PRODUCT_VALUES / 2;
    let suits =
        gate_up.bias.is_none() && activations.contains(&(tokens * size)) && odd_size(true, &[hidden, size]).is_none();
    let Some(gpu) = gpu_of(device).filter(|_| suits) else { return Ok(None) };
    input.assert_is(device, &[tokens, hidden], DType::BF16);
    let (input, weight) = (input.clone(), gate_up.weight.value()?);
    weight.assert_is(device, &[2 * size, hidden], DType::BF16);
    let kept = Tensor::empty(device, &[2, tokens, size], DType::BF16)?;
    // SAFETY: the shapes were asserted, and the widths are whole vectors.
    unsafe { multiply(gpu, forward, [&input, &weight], &kept, None) }?;
    drop(weight);
    let outputs = Linear::forward(&Plain, kept.entry(1), &down)?.outputs;
    Ok(Some(Traced::new(outputs, move |[upstream]| {
        down.add_gradients(&kept.entry(1), &upstream)?;
        let (weight, gradients) = (down.weight.value()?, Tensor::empty(device, &[tokens, 2 * size], DType::BF16)?);
        upstream.assert_is(device, &[tokens, weight.shape()[0]], DType::BF16);
        weight.assert_is(device, &[hidden, size], DType::BF16);
        // SAFETY: as above.
        unsafe { multiply(gpu, backward, [&upstream, &weight], &kept, Some(&gradients)) }?;
        drop((kept, weight));
        Ok([gate_up.backward(&input, gradients, None)?])
    })))
}

/// Queues a product. The backward ones, and only those, write `gradients`.
///
/// # Safety
/// `kept` is the gates and the activations. Every tensor is bf16, with the shape that `Mlp` and the product give it.
unsafe fn multiply(
    gpu: &Gpu,
    kernel: &'static str,
    operands: [&Tensor; 2],
    kept: &Tensor,
    gradients: Option<&Tensor>,
) -> Result<()> {
    let ([_, rows, size], counter) = (kept.dims(), Tensor::zeros(kept.device(), &[1], DType::I32)?);
    let columns = if gradients.is_some() { size } else { 2 * size.next_multiple_of(HALF_STRIP) };
    let problem = Problem {
        gates: kept.pointer(),
        activations: kept.entry(1).pointer(),
        gradients: gradients.map_or(0, Tensor::pointer),
        counter: counter.pointer(),
        sizes: [rows, columns, operands[0].shape()[1], size].map(|size| size as i32),
    };
    let [left, right] = operands.map(|matrix| TensorMap::of_panels(matrix.pointer(), matrix.dims()));
    let launch = Launch::of_dense_product(gpu, [rows, columns]).flops(2 * rows * operands[1].len());
    // SAFETY: the caller vouches for the tensors.
    unsafe { gpu.launch(&MLP, kernel, launch, &[&problem, &left?, &right?]) }
}
