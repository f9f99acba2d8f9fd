//! A pool of host memory for copies of a device's tensors. For a GPU it is pinned, so that copies overlap with compute.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use flashover_cuda::{Direction, InFlight, PinnedBuffer};

use super::extents::{Extent, FreeExtents};
use crate::{DType, Device, Tensor};

/// A reservation is pinned this much at a time, so that its first bytes can be used while the rest follow.
const SLAB_BYTES: usize = 256 << 20;
const SMALLEST_SLAB_BYTES: usize = 1 << 20;
const ALIGNMENT: usize = 256;

/// It grows as needed, and gives its memory back when it and all of its copies are gone. Clones are the same pool.
#[derive(Clone)]
pub struct HostMemory {
    pool: Arc<Pool>,
    reserving: Arc<Reserving>,
}

/// The threads that pin ahead. They are stopped with the pool's last handle, so that none is in the driver at exit.
struct Reserving {
    pool: Arc<Pool>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Drop for Reserving {
    fn drop(&mut self) {
        self.pool.state().awaited = 0;
        self.threads.get_mut().into_iter().flat_map(std::mem::take).for_each(|thread| drop(thread.join()));
    }
}

struct Pool {
    device: Device,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    slabs: Vec<Slab>,
    free: FreeExtents,
    /// Of all slabs.
    bytes: usize,
    /// What has been reserved, and no thread has begun to pin.
    awaited: usize,
}

struct Slab {
    start: *mut u8,
    _owner: Box<dyn Send>,
}

// SAFETY: `start` points into what the slab owns.
unsafe impl Send for Slab {}

impl HostMemory {
    /// An empty pool for the tensors of `device`.
    pub fn new(device: Device) -> Self {
        let pool = Arc::new(Pool { device, state: Mutex::default() });
        Self { reserving: Arc::new(Reserving { pool: pool.clone(), threads: Mutex::default() }), pool }
    }

    /// Grows by `bytes` on another thread, which tells `on_progress` the pool's size as it goes.
    pub fn reserve(&self, bytes: usize, on_progress: impl Fn(usize) + Send + 'static) -> Result<()> {
        self.pool.state().awaited += bytes;
        let pool = self.pool.clone();
        let grow = move || {
            // A failure comes again, and is reported, when the memory is needed.
            while let Ok(Some(size)) = pool.grow(0) {
                on_progress(size);
            }
        };
        let thread = std::thread::Builder::new().name("pinning".into()).spawn(grow)?;
        self.reserving.threads.lock().expect("pushing does not panic").push(thread);
        Ok(())
    }

    /// How much memory it has taken from the system so far.
    pub fn bytes(&self) -> usize {
        self.pool.state().bytes
    }

    /// A copy of a tensor on any device, as it is after the work queued so far. It waits for the copy.
    pub fn copy_of(&self, tensor: &Tensor) -> Result<HostTensor> {
        let block = self.allocate(tensor.byte_len())?;
        block.start(Direction::ToHost, tensor).map(drop)?;
        tensor.device().synchronize()?;
        Ok(HostTensor { block, shape: tensor.shape().to_vec(), dtype: tensor.dtype() })
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<Arc<Block>> {
        let wanted = bytes.next_multiple_of(ALIGNMENT);
        loop {
            let mut state = self.pool.state();
            if let Some(extents) = state.free.take(wanted) {
                let starts = extents.iter().map(|it| state.slabs[it.slab].start.wrapping_add(it.offset));
                let mut runs = Vec::new();
                starts.zip(&extents).fold(bytes, |left, (start, extent)| {
                    runs.push(std::ptr::slice_from_raw_parts_mut(start, left.min(extent.bytes)));
                    left.saturating_sub(extent.bytes)
                });
                return Ok(Arc::new(Block { pool: self.pool.clone(), extents, runs }));
            }
            let lacking = wanted - state.free.bytes();
            drop(state);
            self.pool.grow(lacking)?;
        }
    }
}

impl Pool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    /// Adds the next slab of the reservation, or past that one for the bytes that are `lacking`. Returns the new size.
    fn grow(&self, lacking: usize) -> Result<Option<usize>> {
        let bytes = {
            let mut state = self.state();
            let bytes = if state.awaited > 0 { state.awaited } else { lacking }.min(SLAB_BYTES);
            state.awaited = state.awaited.saturating_sub(bytes);
            bytes.next_multiple_of(SMALLEST_SLAB_BYTES)
        };
        if bytes == 0 {
            return Ok(None);
        }
        let (slab, mut state) = (Slab::new(self.device, bytes)?, self.state());
        let whole = Extent { slab: state.slabs.len(), offset: 0, bytes };
        state.slabs.push(slab);
        state.free.give(whole);
        state.bytes += bytes;
        Ok(Some(state.bytes))
    }
}

impl Slab {
    fn new(device: Device, bytes: usize) -> Result<Self> {
        if let Device::Cuda(gpu) = device {
            static WARNED: Once = Once::new();
            match PinnedBuffer::new(gpu, bytes) {
                Ok(mut pinned) => return Ok(Self { start: pinned.as_mut_ptr(), _owner: Box::new(pinned) }),
                Err(error) => WARNED.call_once(|| {
                    tracing::warn!("{error:#}, so some copies to and from the host will not overlap with compute")
                }),
            }
        }
        let mut pageable: Vec<u8> = bytemuck::allocation::try_zeroed_vec(bytes)
            .ok()
            .with_context(|| format!("the host is out of memory: {} MiB more were needed", bytes >> 20))?;
        Ok(Self { start: pageable.as_mut_ptr(), _owner: Box::new(pageable) })
    }
}

/// Room in a pool for one tensor's bytes.
pub(super) struct Block {
    pool: Arc<Pool>,
    extents: Vec<Extent>,
    /// Where those are, without the padding at their end.
    runs: Vec<*mut [u8]>,
}

// SAFETY: no other block has these runs. Its one owner writes them only while nothing else uses them: a `Movable` under
// its lock, and a `HostTensor` before it exists.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// Starts a copy between it and a tensor of its size. On the CPU that has ended when this returns.
    pub(super) fn start(self: &Arc<Self>, direction: Direction, tensor: &Tensor) -> Result<Transfer> {
        assert_eq!(self.runs.iter().map(|run| run.len()).sum::<usize>(), tensor.byte_len(), "{tensor:?}");
        let in_flight = match tensor.device() {
            // SAFETY: the sizes agree, and the transfer keeps both sides until the GPU's later work waits for it.
            Device::Cuda(gpu) => Some(unsafe { gpu.transfer(direction, tensor.pointer(), &self.runs) }?),
            Device::Cpu => {
                self.copy_on_host(direction, tensor);
                None
            }
        };
        Ok(Transfer { in_flight, _alive: (self.clone(), tensor.clone()) })
    }

    fn copy_on_host(&self, direction: Direction, tensor: &Tensor) {
        let ends = self.runs.iter().scan(0, |end, run| Some(std::mem::replace(end, *end + run.len())..*end));
        for (&run, range) in self.runs.iter().zip(ends) {
            // SAFETY: the run lies in a slab of the pool, which this block keeps alive, and is this block's alone.
            unsafe {
                match direction {
                    Direction::ToHost => (*run).copy_from_slice(&tensor.read_bytes()[range]),
                    Direction::ToCard => tensor.write_bytes()[range].copy_from_slice(&*run),
                }
            }
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut state = self.pool.state();
        self.extents.iter().for_each(|&extent| state.free.give(extent));
    }
}

/// A copy that has started. Dropping it makes the device's later work wait for it.
pub(super) struct Transfer {
    in_flight: Option<InFlight>,
    _alive: (Arc<Block>, Tensor),
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // A failure means an earlier fault, which the next call reports.
        let _ = self.in_flight.take().map(InFlight::finish);
    }
}

/// A tensor's values in a [`HostMemory`], which any thread may read without the device.
pub struct HostTensor {
    block: Arc<Block>,
    shape: Vec<usize>,
    dtype: DType,
}

impl HostTensor {
    /// A CPU tensor of the same shape, format and values.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let tensor = Tensor::empty(Device::Cpu, &self.shape, self.dtype)?;
        self.block.start(Direction::ToCard, &tensor).map(|_| tensor)
    }
}

impl fmt::Debug for HostMemory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes of the host for the {}", self.bytes(), self.pool.device)
    }
}
