//! Copies tensors into burn's backends and back.

use std::cell::Cell;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::backend::Flex;
use burn::tensor::backend::Backend;
use burn::tensor::{DType as BurnDType, Tensor as BurnTensor, TensorData, TensorPrimitive};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use burn_cuda::{Cuda, CudaDevice};
use cubecl::Runtime;
use cubecl::cuda::CudaRuntime;
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{DevicePointer, Gpu, Rows};

/// A burn backend that stands for one of our devices. Tensors cross as float32.
pub(super) trait Bridge: Backend {
    fn import<const RANK: usize>(tensor: &Tensor) -> Result<BurnTensor<Self, RANK>>;
    fn export<const RANK: usize>(tensor: BurnTensor<Self, RANK>) -> Result<Tensor>;
}

impl Bridge for Flex {
    fn import<const RANK: usize>(tensor: &Tensor) -> Result<BurnTensor<Self, RANK>> {
        let data = TensorData::new(tensor.to_vec::<f32>()?, tensor.dims::<RANK>());
        Ok(BurnTensor::from_data(data, (&Default::default(), BurnDType::F32)))
    }

    fn export<const RANK: usize>(tensor: BurnTensor<Self, RANK>) -> Result<Tensor> {
        let (shape, values) = (tensor.dims(), tensor.into_primitive().tensor().to_contiguous());
        Tensor::from_slice(Device::Cpu, &shape, &values.storage::<f32>()[..shape.iter().product()])
    }
}

thread_local! {
    /// Where the running formula's inputs came from, and so where its results go. burn's own device does not tell
    /// which format ours computes in.
    static IMPORTED_FROM: Cell<Option<&'static Gpu>> = const { Cell::new(None) };
}

impl Bridge for Cuda {
    fn import<const RANK: usize>(tensor: &Tensor) -> Result<BurnTensor<Self, RANK>> {
        let Device::Cuda(gpu) = tensor.device() else { bail!("{tensor:?} is not on the GPU") };
        IMPORTED_FROM.set(Some(gpu));
        // burn would panic on its own thread, and its caller see only a closed channel.
        let headers = cubecl::cuda::install::cuda_path().map(|toolkit| toolkit.join("include/cuda_runtime.h"));
        ensure!(
            headers.is_some_and(|header| header.exists()),
            "a slot without a plugin runs in burn, which needs the CUDA toolkit's headers: set CUDA_PATH to the \
             toolkit's folder, or use `acceleration: auto`"
        );
        let (source, device) = (tensor.cast(DType::F32)?, CudaDevice::new(gpu.ordinal()));
        let shape = tensor.dims::<RANK>().into();
        let target = empty_device_contiguous_dtype(CudaRuntime::client(&device), device, shape, BurnDType::F32);
        copy_across(gpu, source.pointer(), address(&target)?, source.byte_len())?;
        Ok(BurnTensor::from_primitive(TensorPrimitive::Float(target)))
    }

    fn export<const RANK: usize>(tensor: BurnTensor<Self, RANK>) -> Result<Tensor> {
        let (shape, source) = (tensor.dims(), into_contiguous(tensor.into_primitive().tensor()));
        assert_eq!(source.dtype, BurnDType::F32, "formulas work in float32");
        let gpu = IMPORTED_FROM.get().context("a formula has an input")?;
        let target = Tensor::empty(Device::Cuda(gpu), &shape, DType::F32)?;
        copy_across(gpu, address(&source)?, target.pointer(), target.byte_len())?;
        Ok(target)
    }
}

/// Also waits until burn's server thread has launched all that came before, and reports its failures.
fn address(tensor: &CubeTensor<CudaRuntime>) -> Result<DevicePointer> {
    let resource = tensor.client.flush().and_then(|()| tensor.client.get_resource(tensor.handle.clone()));
    Ok(resource.map_err(|error| anyhow!("burn failed on the GPU: {error}"))?.resource().ptr)
}

/// burn's stream is private, so the two are ordered by waiting for the whole device.
fn copy_across(gpu: &Gpu, source: DevicePointer, target: DevicePointer, bytes: usize) -> Result<()> {
    gpu.synchronize()?;
    // SAFETY: the callers hold both tensors, each contiguous and of this size, until the copy has ended.
    unsafe { gpu.copy_rows(Rows { start: source, pitch: bytes }, Rows { start: target, pitch: bytes }, bytes, 1) }?;
    gpu.synchronize()
}
