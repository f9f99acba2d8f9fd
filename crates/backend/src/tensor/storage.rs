//! The memory behind tensors, and access to it on the host.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::{Context, Result};
use bytemuck::Pod;
use bytes::Bytes;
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

pub(super) struct HostBuffer {
    contents: RwLock<Contents>,
    bytes: usize,
}

/// Memory that burn may hold too. A write then goes to a copy, which takes its place here.
enum Contents {
    Own(Words),
    Foreign(Bytes),
}

/// Words rather than bytes, for the alignment of every scalar.
#[derive(Clone)]
struct Words(Arc<Vec<u32>>);

impl AsRef<[u8]> for Words {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Contents {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(words) => words.as_ref(),
            Self::Foreign(bytes) => bytes,
        }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Own(Words(words)) => bytemuck::cast_slice_mut(Arc::make_mut(words).as_mut_slice()),
            Self::Foreign(bytes) => {
                *self = Self::Own(Words(bytemuck::pod_collect_to_vec(bytes).into()));
                self.bytes_mut()
            }
        }
    }
}

impl HostBuffer {
    /// Of zeros.
    fn new(bytes: usize) -> Result<Self> {
        let words = bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(4))
            .ok()
            .with_context(|| format!("the host is out of memory: {} MiB more were needed", bytes >> 20))?;
        Ok(Self::counted(Contents::Own(Words(words.into())), bytes))
    }

    /// `bytes` are aligned for any scalar.
    pub(super) fn adopt(bytes: Bytes) -> Self {
        let length = bytes.len();
        Self::counted(Contents::Foreign(bytes), length)
    }

    fn counted(contents: Contents, bytes: usize) -> Self {
        PEAK_HOST_BYTES.fetch_max(HOST_BYTES.fetch_add(bytes, Ordering::Relaxed) + bytes, Ordering::Relaxed);
        Self { contents: RwLock::new(contents), bytes }
    }

    pub(super) fn lend(&self, bytes: Range<usize>) -> Bytes {
        match &*self.read::<u8>(bytes.clone()).contents {
            Contents::Own(words) => Bytes::from_owner(words.clone()).slice(bytes),
            Contents::Foreign(foreign) => foreign.slice(bytes),
        }
    }

    // Neither access waits: a conflict is a bug in the caller, and waiting would turn it into a hang.
    pub(super) fn read<T>(&self, bytes: Range<usize>) -> Values<'_, T> {
        let contents = self.contents.try_read().expect("a tensor is not read while its storage is being written");
        Values { contents, bytes, scalar: PhantomData }
    }

    pub(super) fn write<T>(&self, bytes: Range<usize>) -> ValuesMut<'_, T> {
        let contents = self.contents.try_write().expect("a tensor is not written while its storage is in use");
        ValuesMut { contents, bytes, scalar: PhantomData }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        HOST_BYTES.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A CPU tensor's values, as a slice.
pub struct Values<'a, T> {
    contents: RwLockReadGuard<'a, Contents>,
    bytes: Range<usize>,
    scalar: PhantomData<T>,
}

/// A CPU tensor's values, as a mutable slice.
pub struct ValuesMut<'a, T> {
    contents: RwLockWriteGuard<'a, Contents>,
    bytes: Range<usize>,
    scalar: PhantomData<T>,
}

impl<T: Pod> Deref for Values<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.contents.bytes()[self.bytes.clone()])
    }
}

impl<T: Pod> Deref for ValuesMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.contents.bytes()[self.bytes.clone()])
    }
}

impl<T: Pod> DerefMut for ValuesMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.contents.bytes_mut()[self.bytes.clone()])
    }
}
