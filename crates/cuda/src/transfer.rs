//! Copies between the card and pinned host memory. Each direction has a stream of its own, so that both overlap with
//! compute and with each other.

use std::ffi::c_void;

use anyhow::{Context, Result};
use cudarc::driver::{CudaEvent, sys};

use crate::{DevicePointer, Gpu};

/// The profile's name for the time that compute waits for a transfer.
pub(crate) const WAITING: &str = "waiting for transfers";

/// Page-locked host memory of undefined content, which the card reads and writes without the host's help.
pub struct PinnedBuffer {
    gpu: &'static Gpu,
    start: *mut c_void,
}

// SAFETY: it owns its allocation, which belongs to no thread.
unsafe impl Send for PinnedBuffer {}

impl PinnedBuffer {
    /// Pinning takes about half a second for each GiB.
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let mut start = std::ptr::null_mut();
        gpu.context().bind_to_thread()?;
        // SAFETY: the driver writes one address.
        unsafe { sys::cuMemHostAlloc(&mut start, bytes, 0) }.result().context("the driver pins no more memory")?;
        Ok(Self { gpu, start })
    }

    /// Its first byte.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.start.cast()
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        if self.gpu.context().bind_to_thread().is_ok() && self.gpu.synchronize().is_ok() {
            // SAFETY: it is freed once, and no transfer is under way.
            unsafe { sys::cuMemFreeHost(self.start) };
        }
    }
}

/// Which way a transfer goes.
#[derive(Clone, Copy, Debug)]
pub enum Direction {
    /// From the host.
    ToCard,
    /// From the card.
    ToHost,
}

/// Work that has been queued on another stream than compute's.
#[must_use]
pub struct InFlight {
    pub(crate) gpu: &'static Gpu,
    pub(crate) done: CudaEvent,
    /// What the profile calls a wait for it.
    pub(crate) wait: &'static str,
}

impl InFlight {
    /// Makes the GPU's later work wait for it. The host does not wait.
    pub fn finish(self) -> Result<()> {
        self.gpu.timed(self.wait, 0, 0, || Ok(self.gpu.safe_stream().wait(&self.done)?))
    }
}

impl Gpu {
    /// Queues a copy between the bytes from `on_card` on and the runs `on_host`, end to end. It starts after all the
    /// work that the GPU has been given so far.
    ///
    /// # Safety
    /// All that memory is live until the copy has ended. Until then nothing writes to it, or reads its target.
    pub unsafe fn transfer(
        &'static self,
        direction: Direction,
        on_card: DevicePointer,
        on_host: &[*mut [u8]],
    ) -> Result<InFlight> {
        let stream = self.transfer_stream(direction)?;
        stream.wait(&self.safe_stream().record_event(None)?)?;
        let name = match direction {
            Direction::ToCard => "transfers to the card",
            Direction::ToHost => "transfers to the host",
        };
        self.timed_on(stream, name, [0, on_host.iter().map(|run| run.len()).sum()], || {
            let (mut address, stream) = (on_card, stream.cu_stream());
            for &run in on_host {
                // SAFETY: the caller vouches for the memory.
                unsafe {
                    match direction {
                        Direction::ToCard => sys::cuMemcpyHtoDAsync_v2(address, run.cast(), run.len(), stream),
                        Direction::ToHost => sys::cuMemcpyDtoHAsync_v2(run.cast(), address, run.len(), stream),
                    }
                }
                .result()?;
                address += run.len() as u64;
            }
            Ok(())
        })?;
        Ok(InFlight { gpu: self, done: stream.record_event(None)?, wait: WAITING })
    }
}
