//! burn's CPU backend on our host memory. Whichever side writes to shared bytes copies them first.

use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::tensor::{DType as BurnDType, TensorData, TensorMetadata};
use burn_flex::{Flex, FlexTensor};
use cubecl_common::bytes::{AllocationProperty, Bytes};
use flashover_backend::{DType, Device, Tensor};

use crate::Backend;

/// burn on the CPU.
pub type Cpu = Flex;

struct BurnsBytes(Arc<Bytes>);

impl AsRef<[u8]> for BurnsBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn share(tensor: &Tensor, dtype: BurnDType) -> FlexTensor {
    let bytes = Bytes::from_shared(tensor.host_bytes(), AllocationProperty::Native);
    FlexTensor::from_data(TensorData::from_bytes(bytes, tensor.shape().to_vec(), dtype))
}

impl Backend for Cpu {
    fn our_device(_: &Self::Device) -> Result<Device> {
        Ok(Device::Cpu)
    }

    fn share_floats(tensor: Tensor) -> Result<FlexTensor> {
        Ok(share(&tensor, BurnDType::F32))
    }

    fn share_integers(tensor: Tensor) -> Result<FlexTensor> {
        Ok(share(&tensor, BurnDType::I32))
    }

    fn take_floats(tensor: FlexTensor) -> Result<Tensor> {
        ensure!(tensor.dtype() == BurnDType::F32, "burn's tensor is {:?}; cast it to float32", tensor.dtype());
        let bytes = bytes::Bytes::from_owner(BurnsBytes(tensor.to_contiguous().data_arc()));
        Tensor::from_host_bytes(&tensor.shape(), DType::F32, bytes)
    }
}
