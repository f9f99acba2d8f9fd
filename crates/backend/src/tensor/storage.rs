//! The memory behind tensors, and access to it on the host.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::{Context, Result};
use bytemuck::Pod;
use flashover_cuda::Buffer;

use crate::Device;

static HOST_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_HOST_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn peak_host_bytes() -> usize {
    PEAK_HOST_BYTES.load(Ordering::Relaxed)
}

pub(super) enum Storage {
    Host(HostBuffer),
    Cuda(Buffer),
}

impl Storage {
    pub(super) fn new(device: Device, bytes: usize) -> Result<Self> {
        match device {
            Device::Cpu => HostBuffer::new(bytes).map(Self::Host),
            Device::Cuda(gpu) => Buffer::new(gpu, bytes).map(Self::Cuda),
        }
    }
}

/// Words rather than bytes, for the alignment of every scalar. They start as zeros.
pub(super) struct HostBuffer {
    words: RwLock<Vec<u32>>,
    bytes: usize,
}

impl HostBuffer {
    fn new(bytes: usize) -> Result<Self> {
        let words = bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(4))
            .ok()
            .with_context(|| format!("the host is out of memory: {} MiB more were needed", bytes >> 20))?;
        PEAK_HOST_BYTES.fetch_max(HOST_BYTES.fetch_add(bytes, Ordering::Relaxed) + bytes, Ordering::Relaxed);
        Ok(Self { words: RwLock::new(words), bytes })
    }

    // Neither access waits: a conflict is a bug in the caller, and waiting would turn it into a hang.
    pub(super) fn read<T>(&self, bytes: Range<usize>) -> Values<'_, T> {
        let words = self.words.try_read().expect("a tensor is not read while its storage is being written");
        Values { words, bytes, scalar: PhantomData }
    }

    pub(super) fn write<T>(&self, bytes: Range<usize>) -> ValuesMut<'_, T> {
        let words = self.words.try_write().expect("a tensor is not written while its storage is in use");
        ValuesMut { words, bytes, scalar: PhantomData }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        HOST_BYTES.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A CPU tensor's values, as a slice.
pub struct Values<'a, T> {
    words: RwLockReadGuard<'a, Vec<u32>>,
    bytes: Range<usize>,
    scalar: PhantomData<T>,
}

/// A CPU tensor's values, as a mutable slice.
pub struct ValuesMut<'a, T> {
    words: RwLockWriteGuard<'a, Vec<u32>>,
    bytes: Range<usize>,
    scalar: PhantomData<T>,
}

fn part<'a, T: Pod>(words: &'a [u32], bytes: &Range<usize>) -> &'a [T] {
    bytemuck::cast_slice(&bytemuck::cast_slice::<u32, u8>(words)[bytes.clone()])
}

impl<T: Pod> Deref for Values<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        part(&self.words, &self.bytes)
    }
}

impl<T: Pod> Deref for ValuesMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        part(&self.words, &self.bytes)
    }
}

impl<T: Pod> DerefMut for ValuesMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<u32, u8>(&mut self.words)[self.bytes.clone()])
    }
}
