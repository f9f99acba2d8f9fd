//! What burn is told of the GPU.

use anyhow::Result;
use burn_backend::DeviceOps;
use cubecl::Runtime;
use cubecl::client::ComputeClient;
use cubecl::device::{Device, DeviceId};
use cubecl::features::Plane;
use cubecl::ir::{DeviceProperties, HardwareProperties, MemoryDeviceProperties, TargetProperties};
use cubecl::profile::TimingMethod;
use cubecl::zspace::{Shape, Strides};
use flashover_cuda::{Element, Gpu};

use super::kernels::Compiler;
use super::memory::{ALIGNMENT, Memory};
use super::server::Server;
use crate::or_fail;

// These hold for every supported card.
const WARP: u32 = 32;
const MOST_BLOCKS: (u32, u32, u32) = (i32::MAX as u32, u16::MAX as u32, u16::MAX as u32);
const LARGEST_BLOCK: (u32, u32, u32) = (1024, 1024, 64);
const SHARED_BYTES: usize = 48 << 10;

/// The process's GPU, as burn names it. The default is the first visible one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CudaDevice {
    ordinal: u16,
    /// Whether Flashover's own operations compute in float32 there. burn's always do.
    is_float32: bool,
}

impl CudaDevice {
    /// Opens the visible GPU numbered `ordinal`, or says what the machine lacks.
    pub fn open(ordinal: usize) -> Result<Self> {
        Gpu::open(ordinal).map(Self::of)
    }

    pub(super) fn of(gpu: &Gpu) -> Self {
        Self { ordinal: gpu.ordinal() as u16, is_float32: gpu.format() == Element::F32 }
    }

    pub(super) fn gpu(self) -> Result<&'static Gpu> {
        Gpu::open(self.ordinal.into()).map(|gpu| if self.is_float32 { gpu.in_float32() } else { gpu })
    }
}

impl Device for CudaDevice {
    fn from_id(id: DeviceId) -> Self {
        Self { ordinal: id.index_id, is_float32: id.type_id == 1 }
    }

    fn to_id(&self) -> DeviceId {
        DeviceId { type_id: self.is_float32.into(), index_id: self.ordinal }
    }
}

impl DeviceOps for CudaDevice {}

#[derive(Clone, Debug)]
pub struct SharedRuntime;

impl Runtime for SharedRuntime {
    type Compiler = Compiler;
    type Server = Server;
    type Device = CudaDevice;

    fn client(device: &CudaDevice) -> ComputeClient<Self> {
        // On burn's own thread, the caller would see only a closed channel.
        or_fail(device.gpu());
        ComputeClient::load(device)
    }

    fn name(_: &ComputeClient<Self>) -> &'static str {
        "flashover"
    }

    fn require_array_lengths() -> bool {
        true
    }

    fn max_cube_count() -> (u32, u32, u32) {
        MOST_BLOCKS
    }

    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        cubecl::zspace::striding::has_contiguous_row_major_strides(shape, strides)
    }

    fn target_properties() -> TargetProperties {
        TargetProperties::default()
    }

    fn enumerate_devices(_: u16, _: &Memory) -> Vec<DeviceId> {
        vec![CudaDevice::default().to_id()]
    }
}

/// It offers no tensor cores, whose headers only the toolkit has, and no atomic sums, whose order varies between runs.
pub(super) fn properties(gpu: &Gpu) -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        plane_size_min: WARP,
        plane_size_max: WARP,
        max_bindings: 1024,
        max_shared_memory_size: SHARED_BYTES,
        max_cube_count: MOST_BLOCKS,
        max_units_per_cube: LARGEST_BLOCK.0,
        max_cube_dim: LARGEST_BLOCK,
        num_streaming_multiprocessors: Some(gpu.multiprocessors() as u32),
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        max_vector_size: 16,
    };
    let memory = MemoryDeviceProperties { max_page_size: u64::MAX, alignment: ALIGNMENT as u64 };
    let mut properties = DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::System);
    cubecl_cpp::register_supported_types(&mut properties);
    let features = &mut properties.features;
    features.types.atomic.clear();
    features.plane = Plane::Ops | Plane::Sync | Plane::NonUniformControlFlow;
    (features.memory_reinterpret, features.alignment) = (true, true);
    properties
}
