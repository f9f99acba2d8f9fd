//! Carries out burn's requests, on burn's thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use cubecl::backtrace::BackTrace;
use cubecl::bytes::Bytes;
use cubecl::device::{Device as _, DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl::future::DynFut;
use cubecl::profile::ProfileDuration;
use cubecl::server::{
    Binding, ComputeServer, CopyDescriptor, CubeCount, ExecutionMode, KernelArguments, ProfileError, ProfilingToken,
    ServerCommunication, ServerError, ServerUtilities,
};
use cubecl::stream_id::StreamId;
use cubecl::{CubeTask, MemoryAllocationMode, MemoryUsage, Runtime};
use cubecl_runtime::memory_management::ManagedMemoryHandle;
use cubecl_runtime::storage::{BytesResource, BytesStorage, ManagedResource};
use flashover_backend::{Device, Tensor};
use flashover_cuda::Gpu;

use super::kernels::{Compiler, Kernels};
use super::memory::{Memory, WORD};
use super::runtime::{CudaDevice, SharedRuntime, properties};

#[derive(Debug)]
pub struct Server {
    gpu: &'static Gpu,
    memory: Memory,
    kernels: Kernels,
    utilities: Arc<ServerUtilities<Self>>,
}

impl Server {
    /// The whole words that hold what `copy` names, and how many bytes that is.
    fn words_of(&self, copy: &CopyDescriptor) -> Result<(Tensor, usize)> {
        ensure!(SharedRuntime::can_read_tensor(&copy.shape, &copy.strides), "burn copied a tensor with gaps");
        let bytes = copy.shape.num_elements() * copy.elem_size;
        Ok((self.memory.words_of(&copy.handle)?.rows(0..bytes.div_ceil(WORD)), bytes))
    }

    fn download(&self, copy: &CopyDescriptor) -> Result<Bytes> {
        let (words, bytes) = self.words_of(copy)?;
        let mut values = vec![0; words.byte_len()];
        words.download(&mut values)?;
        values.truncate(bytes);
        Ok(Bytes::from_bytes_vec(values))
    }

    fn upload(&self, copy: &CopyDescriptor, values: &[u8]) -> Result<()> {
        let (words, _) = self.words_of(copy)?;
        let mut padded = values.to_vec();
        padded.resize(words.byte_len(), 0);
        words.upload(&padded)
    }
}

fn for_burn(error: Error) -> ServerError {
    ServerError::Generic { reason: format!("{error:#}"), backtrace: BackTrace::default() }
}

fn unsupported<T>(what: &str) -> Result<T, ServerError> {
    Err(for_burn(anyhow!("Flashover's backend for burn does not offer {what}")))
}

impl DeviceService for Server {
    fn init(id: DeviceId) -> Self {
        let gpu = CudaDevice::from_id(id).gpu().expect("the caller has opened it");
        let memory = Memory::new(Device::Cuda(gpu));
        let utilities = ServerUtilities::new(properties(gpu), Arc::default(), memory.clone(), memory.clone());
        Self { gpu, memory, kernels: Kernels::new(gpu), utilities: Arc::new(utilities) }
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerCommunication for Server {
    const SERVER_COMM_ENABLED: bool = false;
}

impl ComputeServer for Server {
    type Kernel = Box<dyn CubeTask<Compiler>>;
    type Info = Memory;
    type MemoryLayoutPolicy = Memory;
    /// Only `get_resource` names it.
    type Storage = BytesStorage;

    fn initialize_memory(&mut self, _: ManagedMemoryHandle, _: u64, _: StreamId) {}

    fn logger(&self) -> Arc<cubecl_runtime::logging::ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities<Self>> {
        self.utilities.clone()
    }

    fn read(&mut self, copies: Vec<CopyDescriptor>, _: StreamId) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        Box::pin(std::future::ready(copies.iter().map(|copy| self.download(copy).map_err(for_burn)).collect()))
    }

    fn write(&mut self, copies: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        for (copy, values) in &copies {
            self.memory.attempt(std::slice::from_ref(&copy.handle), || self.upload(copy, values));
        }
    }

    fn sync(&mut self, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(std::future::ready(self.gpu.synchronize().map_err(for_burn)))
    }

    fn get_resource(&mut self, _: Binding, _: StreamId) -> Result<ManagedResource<BytesResource>, ServerError> {
        unsupported("raw addresses")
    }

    /// Every kernel checks its accesses, whatever the mode: an index that is out of range is safe code's to give.
    unsafe fn launch(
        &mut self,
        task: Self::Kernel,
        count: CubeCount,
        arguments: KernelArguments,
        _: ExecutionMode,
        _: StreamId,
    ) {
        let launch = AssertUnwindSafe(|| self.kernels.launch(&*task, count, &arguments, &self.memory));
        // burn's thread would swallow a panic, and leave the output unwritten.
        let guarded = || catch_unwind(launch).unwrap_or_else(|_| bail!("its compiler panicked"));
        self.utilities.info.attempt(&arguments.buffers, || {
            guarded().with_context(|| format!("cannot run burn's kernel {}", task.name()))
        });
    }

    /// Nothing is held back. A failure shows when the values that it spoiled are read.
    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_usage(&mut self, _: StreamId) -> Result<MemoryUsage, ServerError> {
        unsupported("a count of memory")
    }

    fn memory_cleanup(&mut self, _: StreamId) {
        self.memory.sweep();
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        unsupported("burn's profiler")
    }

    fn end_profile(&mut self, _: StreamId, _: ProfilingToken) -> Result<ProfileDuration, ProfileError> {
        Err(ProfileError::NotRegistered { backtrace: BackTrace::default() })
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}
}
