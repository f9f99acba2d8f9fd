//! burn on Flashover's tensors. It is internal: plugins use `flashover_slots::formula`, and burn models `flashover_burn`.
//!
//! A float32 or integer tensor crosses in either direction as the same memory, and neither side overwrites what the
//! other still holds. On a GPU, burn's kernels run on our stream, so nothing waits for the device.

mod autodiff;
mod cpu;
mod failure;
mod gpu;

use anyhow::Result;
use burn::tensor::ops::{FloatTensor, IntTensor};
use burn::tensor::{Int, Tensor as BurnTensor, TensorPrimitive};
use flashover_backend::{DType, Device, Tensor};

pub use self::autodiff::backward_from;
pub use self::cpu::Cpu;
pub use self::failure::{catching, or_fail};
pub use self::gpu::{Cuda, CudaDevice};

/// Takes the gradient of an operation's output, and returns those of its inputs. `None` stands for zeros.
pub type Pullback<const N: usize> = Box<dyn FnOnce(Tensor) -> Result<[Option<Tensor>; N]>>;

/// A burn backend on Flashover's memory: [`Cpu`], [`Cuda`], or burn's `Autodiff` of either.
pub trait Backend: burn::tensor::backend::Backend {
    /// Our name for one of its devices.
    #[doc(hidden)]
    fn our_device(device: &Self::Device) -> Result<Device>;

    /// `tensor` is float32.
    #[doc(hidden)]
    fn share_floats(tensor: Tensor) -> Result<FloatTensor<Self>>;

    /// `tensor` is I32.
    #[doc(hidden)]
    fn share_integers(tensor: Tensor) -> Result<IntTensor<Self>>;

    /// It is gathered first if it has gaps.
    #[doc(hidden)]
    fn take_floats(tensor: FloatTensor<Self>) -> Result<Tensor>;

    /// One of our operations as one of burn's. `forward` is told which inputs' gradients will be wanted.
    #[doc(hidden)]
    fn operation<const N: usize>(
        inputs: [FloatTensor<Self>; N],
        forward: impl FnOnce([Tensor; N], [bool; N]) -> Result<(Tensor, Pullback<N>)>,
    ) -> Result<FloatTensor<Self>> {
        let (output, _) = forward(take_all::<Self, N>(inputs)?, [false; N])?;
        Self::share_floats(output.cast(DType::F32)?)
    }
}

fn take_all<B: Backend, const N: usize>(inputs: [FloatTensor<B>; N]) -> Result<[Tensor; N]> {
    let taken = inputs.into_iter().map(B::take_floats).collect::<Result<Vec<_>>>()?;
    Ok(taken.try_into().expect("there is one for each"))
}

/// `tensor` in burn, as a constant. One in bf16 is widened to float32.
pub fn share<B: Backend, const RANK: usize>(tensor: &Tensor) -> BurnTensor<B, RANK> {
    let widened = tensor.reshape(&tensor.dims::<RANK>()).cast(DType::F32);
    BurnTensor::from_primitive(TensorPrimitive::Float(or_fail(widened.and_then(B::share_floats))))
}

/// The same for an I32 tensor, such as a batch's positions.
pub fn share_indices<B: Backend, const RANK: usize>(tensor: &Tensor) -> BurnTensor<B, RANK, Int> {
    assert_eq!(tensor.dtype(), DType::I32, "{tensor:?} holds no indices");
    BurnTensor::from_primitive(or_fail(B::share_integers(tensor.reshape(&tensor.dims::<RANK>()))))
}

/// The values of one of burn's tensors as ours, in float32.
pub fn take<B: Backend, const RANK: usize>(tensor: BurnTensor<B, RANK>) -> Result<Tensor> {
    B::take_floats(tensor.into_primitive().tensor())
}

/// See [`Backend::operation`]. A failure unwinds, as those of burn's own operations do.
pub fn operation<B: Backend, const RANK: usize, const N: usize>(
    inputs: [BurnTensor<B, RANK>; N],
    forward: impl FnOnce([Tensor; N], [bool; N]) -> Result<(Tensor, Pullback<N>)>,
) -> BurnTensor<B, RANK> {
    let output = B::operation(inputs.map(|input| input.into_primitive().tensor()), forward);
    BurnTensor::from_primitive(TensorPrimitive::Float(or_fail(output)))
}

/// Frees what burn has dropped on `device`. Otherwise that waits for its next allocation.
pub fn release(device: Device) {
    match device {
        Device::Cpu => {}
        Device::Cuda(gpu) => gpu::release(gpu),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `address` tells where a tensor's values lie.
    fn check_sharing<B: Backend>(device: Device, address: impl Fn(&Tensor) -> usize) -> Result<()> {
        let values = Vec::from_iter((0..64).map(|value| value as f32));
        let ours = Tensor::from_slice(device, &[4, 16], &values)?;
        for part in [ours.clone(), ours.rows(1..3)] {
            assert_eq!(address(&take(share::<B, 2>(&part))?), address(&part));
        }

        // burn works in place on a tensor that it takes for its own.
        let doubled = share::<B, 2>(&ours) * 2.0;
        let taken = take(doubled.clone())?;
        assert_eq!(address(&take(doubled.clone())?), address(&taken));
        assert_eq!(take(doubled + 1.0)?.to_vec::<f32>()?[..3], [1.0, 3.0, 5.0]);
        assert_eq!(taken.to_vec::<f32>()?[..3], [0.0, 2.0, 4.0]);
        assert_eq!(ours.to_vec::<f32>()?, values);

        let kept = share::<B, 2>(&taken);
        taken.into_unique()?.clear()?;
        assert_eq!(take(kept.transpose())?.to_vec::<f32>()?[..3], [0.0, 32.0, 64.0]);
        Ok(())
    }

    #[test]
    fn tensors_cross_without_a_copy_and_are_not_overwritten_on_the_cpu() -> Result<()> {
        check_sharing::<Cpu>(Device::Cpu, |tensor| tensor.read::<f32>().as_ptr().addr())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn tensors_cross_without_a_copy_and_are_not_overwritten_on_a_gpu() -> Result<()> {
        check_sharing::<Cuda>(Device::cuda()?, |tensor| tensor.pointer() as usize)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn burn_may_overwrite_its_own_results_and_reads_no_other_devices_memory() -> Result<()> {
        let ours = Tensor::zeros(Device::cuda()?, &[4, 16], DType::F32)?;
        assert!(!share::<Cuda, 2>(&ours).into_primitive().tensor().can_mut());
        assert!((share::<Cuda, 2>(&ours) * 2.0).into_primitive().tensor().can_mut());

        let foreign = Tensor::zeros(ours.device().in_float32(), &[2], DType::I32)?;
        let spoiled = share::<Cuda, 2>(&ours).select(0, share_indices(&foreign)) * 2.0;
        // Other work neither reports the failure nor uses it up.
        take(share::<Cuda, 2>(&ours) * 2.0)?;
        for refusal in [spoiled.clone(), spoiled + 1.0].map(|tensor| take(tensor).unwrap_err().to_string()) {
            assert!(refusal.contains("another device"), "{refusal}");
        }
        Ok(())
    }
}
