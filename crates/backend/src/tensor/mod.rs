//! A contiguous tensor on either device: its shape, its views, and copies in and out.

mod dtype;
mod storage;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use flashover_cuda::{Argument, DevicePointer, Rows};

pub use self::dtype::{DType, Scalar};
use self::storage::Storage;
pub(crate) use self::storage::peak_host_bytes;
pub use self::storage::{Values, ValuesMut};
use crate::Device;

/// Row-major values without gaps. Clones and views share storage, so writing to one is seen by all: write only to a
/// tensor that you allocated, or that came from [`Tensor::into_unique`].
///
/// Running out of memory and device faults are errors. A wrong shape, format or device is a bug, and panics.
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    /// In bytes, from the storage's start.
    offset: usize,
    /// Null on the CPU. Kept so that the tensor can lend its bytes as a kernel argument.
    pointer: DevicePointer,
    shape: Vec<usize>,
    dtype: DType,
    is_read_only: bool,
}

impl Tensor {
    /// A tensor of undefined values.
    pub fn empty(device: Device, shape: &[usize], dtype: DType) -> Result<Self> {
        let bytes = shape.iter().try_fold(dtype.bytes(), |bytes, &size| bytes.checked_mul(size));
        let storage = Storage::new(device, bytes.context("a tensor has more bytes than can be counted")?)?;
        Ok(Self::of(storage, shape, dtype))
    }

    fn of(storage: Storage, shape: &[usize], dtype: DType) -> Self {
        let pointer = if let Storage::Cuda(buffer) = &storage { buffer.pointer(0, 0) } else { 0 };
        Self { storage: Arc::new(storage), offset: 0, pointer, shape: shape.to_vec(), dtype, is_read_only: false }
    }

    /// A CPU tensor on memory that burn made. That is copied only if it is misaligned, or written to.
    #[doc(hidden)]
    pub fn from_host_bytes(shape: &[usize], dtype: DType, bytes: Bytes) -> Result<Self> {
        if bytes.is_empty() || bytemuck::try_cast_slice::<u8, u32>(&bytes).is_err() {
            let copy = Self::empty(Device::Cpu, shape, dtype)?;
            return copy.upload(&bytes).map(|()| copy);
        }
        assert_eq!(bytes.len(), shape.iter().product::<usize>() * dtype.bytes(), "the bytes are not of {shape:?}");
        Ok(Self::of(Storage::Host(storage::HostBuffer::adopt(bytes)), shape, dtype))
    }

    /// A CPU tensor's memory, for burn. Later writes to the tensor do not reach it.
    #[doc(hidden)]
    #[track_caller]
    pub fn host_bytes(&self) -> Bytes {
        self.on_host().lend(self.byte_range())
    }

    pub(crate) fn read_bytes(&self) -> Values<'_, u8> {
        self.on_host().read(self.byte_range())
    }

    pub(crate) fn write_bytes(&self) -> ValuesMut<'_, u8> {
        self.assert_writable();
        self.on_host().write(self.byte_range())
    }

    #[track_caller]
    fn on_host(&self) -> &storage::HostBuffer {
        let Storage::Host(buffer) = &*self.storage else { panic!("{self:?} is not on the CPU") };
        buffer
    }

    /// Makes it, and the views taken from it, panic when written to. Kernels trust indices that are kept this way.
    pub fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// Panics if it is [read-only](Self::read_only).
    #[track_caller]
    pub fn assert_writable(&self) {
        assert!(!self.is_read_only, "{self:?} is read-only");
    }

    /// Panics unless it has this shape and format, on this device. A kernel's launcher calls it to stay in bounds.
    #[track_caller]
    pub fn assert_is(&self, device: Device, shape: &[usize], dtype: DType) {
        let is_as_expected = (self.device(), self.shape(), self.dtype) == (device, shape, dtype);
        assert!(is_as_expected, "{self:?} is not a {dtype:?} tensor {shape:?} on the {device}");
    }

    /// The same, as `other` has them.
    #[track_caller]
    pub fn assert_like(&self, other: &Self) {
        self.assert_is(other.device(), other.shape(), other.dtype);
    }

    /// A tensor of zeros.
    pub fn zeros(device: Device, shape: &[usize], dtype: DType) -> Result<Self> {
        let tensor = Self::empty(device, shape, dtype)?;
        if device != Device::Cpu {
            tensor.clear()?;
        }
        Ok(tensor)
    }

    /// A copy of `values`, in their own format.
    pub fn from_slice<T: Scalar>(device: Device, shape: &[usize], values: &[T]) -> Result<Self> {
        let tensor = Self::empty(device, shape, T::DTYPE)?;
        tensor.upload(bytemuck::cast_slice(values))?;
        Ok(tensor)
    }

    /// Undefined values of the same shape, format and device.
    pub fn empty_like(&self) -> Result<Self> {
        Self::empty(self.device(), &self.shape, self.dtype)
    }

    /// Zeros of the same shape, format and device.
    pub fn zeros_like(&self) -> Result<Self> {
        Self::zeros(self.device(), &self.shape, self.dtype)
    }

    /// Where it lives.
    pub fn device(&self) -> Device {
        match &*self.storage {
            Storage::Host(_) => Device::Cpu,
            Storage::Cuda(buffer) => Device::Cuda(buffer.gpu()),
        }
    }

    /// The format of its values.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its sizes, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its sizes, for destructuring: `let [tokens, hidden] = x.dims();`
    #[track_caller]
    pub fn dims<const RANK: usize>(&self) -> [usize; RANK] {
        self.shape().try_into().unwrap_or_else(|_| panic!("{self:?} does not have {RANK} dimensions"))
    }

    /// How many values it holds.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it holds no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many bytes its values take.
    pub fn byte_len(&self) -> usize {
        self.len() * self.dtype.bytes()
    }

    /// Its address on the GPU.
    #[track_caller]
    pub fn pointer(&self) -> DevicePointer {
        assert!(self.pointer != 0, "{self:?} has no device address");
        self.pointer
    }

    /// The same values under another shape.
    #[track_caller]
    pub fn reshape(&self, shape: &[usize]) -> Self {
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        assert_eq!(count, Some(self.len()), "{self:?} cannot take the shape {shape:?}");
        Self { shape: shape.to_vec(), ..self.clone() }
    }

    /// A view of a range of the outermost dimension.
    #[track_caller]
    pub fn rows(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape[0], "{self:?} has no rows {range:?}");
        let skipped = range.start * self.shape[1..].iter().product::<usize>() * self.dtype.bytes();
        let mut view = self.clone();
        view.shape[0] = range.len();
        view.offset += skipped;
        if view.pointer != 0 {
            view.pointer += skipped as u64;
        }
        view
    }

    /// A view of one entry of the outermost dimension, without that dimension.
    #[track_caller]
    pub fn entry(&self, index: usize) -> Self {
        self.rows(index..index + 1).reshape(&self.shape[1..])
    }

    /// A CPU tensor's values. Panics while any view of the same storage is being written.
    #[track_caller]
    pub fn read<T: Scalar>(&self) -> Values<'_, T> {
        self.host_buffer::<T>().read(self.byte_range())
    }

    /// A CPU tensor's values, to change. Panics while any view of the same storage is in use: to work in parallel,
    /// split the slice.
    #[track_caller]
    pub fn write<T: Scalar>(&self) -> ValuesMut<'_, T> {
        self.assert_writable();
        self.host_buffer::<T>().write(self.byte_range())
    }

    /// Sets every value to zero.
    pub fn clear(&self) -> Result<()> {
        self.assert_writable();
        match &*self.storage {
            Storage::Host(buffer) => buffer.write::<u8>(self.byte_range()).fill(0),
            Storage::Cuda(buffer) => buffer.clear(self.offset, self.byte_len())?,
        }
        Ok(())
    }

    /// Overwrites it with values in its own format, which need no alignment.
    #[track_caller]
    pub fn upload(&self, bytes: &[u8]) -> Result<()> {
        self.assert_writable();
        assert_eq!(bytes.len(), self.byte_len(), "the bytes do not fill {self:?}");
        match &*self.storage {
            Storage::Host(buffer) => buffer.write(self.byte_range()).copy_from_slice(bytes),
            Storage::Cuda(buffer) => buffer.upload(self.offset, bytes)?,
        }
        Ok(())
    }

    /// Copies its values, in their own format, to `bytes`. Waits for the GPU.
    #[track_caller]
    pub fn download(&self, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.byte_len(), "the bytes do not fit {self:?}");
        match &*self.storage {
            Storage::Host(buffer) => bytes.copy_from_slice(&buffer.read(self.byte_range())),
            Storage::Cuda(buffer) => buffer.download(self.offset, bytes)?,
        }
        Ok(())
    }

    /// Its values on the host, converted between floating-point formats if need be. Waits for the GPU.
    pub fn to_vec<T: Scalar>(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len());
        self.cast(T::DTYPE)?.download(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Itself if it is on `device`, otherwise a copy there.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        if self.device() == device {
            return Ok(self.clone());
        }
        let moved = Self::empty(device, &self.shape, self.dtype)?;
        moved.copy_from(self)?;
        Ok(moved)
    }

    /// Itself if nothing else shares its storage, otherwise a copy: either way, safe to overwrite.
    pub fn into_unique(self) -> Result<Self> {
        if Arc::strong_count(&self.storage) == 1 && !self.is_read_only {
            return Ok(self);
        }
        let copy = self.empty_like()?;
        copy.copy_from(&self)?;
        Ok(copy)
    }

    /// Overwrites it with as many values of the same format from other storage, on either device.
    #[track_caller]
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        self.assert_writable();
        assert!(self.len() == source.len() && self.dtype == source.dtype, "{source:?} does not fit {self:?}");
        match (&*source.storage, &*self.storage) {
            (Storage::Host(buffer), _) => self.upload(&buffer.read(source.byte_range())),
            (_, Storage::Host(buffer)) => source.download(&mut buffer.write(self.byte_range())),
            _ => self.reshape(&[1, self.len()]).copy_columns(0, &source.reshape(&[1, self.len()]), 0..self.len()),
        }
    }

    /// Overwrites this matrix's columns from `first` on with `columns` of `source`, which has as many rows and other
    /// storage on the same device.
    #[track_caller]
    pub fn copy_columns(&self, first: usize, source: &Self, columns: Range<usize>) -> Result<()> {
        self.assert_writable();
        let ([rows, target_width], [source_rows, source_width]) = (self.dims(), source.dims());
        assert!(
            (rows, self.dtype, self.device()) == (source_rows, source.dtype, source.device())
                && columns.end <= source_width
                && first + columns.len() <= target_width
                && !Arc::ptr_eq(&self.storage, &source.storage),
            "columns {columns:?} of {source:?} cannot be copied to column {first} of {self:?}"
        );
        let size = self.dtype.bytes();
        let (from, to, width) = (columns.start * size, first * size, columns.len() * size);
        match (&*source.storage, &*self.storage) {
            _ if rows * width == 0 => {}
            (Storage::Host(input), Storage::Host(output)) => {
                let (input, mut output) = (input.read::<u8>(source.byte_range()), output.write(self.byte_range()));
                for (input, output) in input.chunks(source_width * size).zip(output.chunks_mut(target_width * size)) {
                    output[to..to + width].copy_from_slice(&input[from..from + width]);
                }
            }
            (_, Storage::Host(_)) => unreachable!("the devices are equal"),
            (_, Storage::Cuda(buffer)) => {
                let input = Rows { start: source.pointer + from as u64, pitch: source_width * size };
                let output = Rows { start: self.pointer + to as u64, pitch: target_width * size };
                // SAFETY: the ranges lie in two different live tensors, as asserted.
                unsafe { buffer.gpu().copy_rows(input, output, width, rows) }?;
            }
        }
        Ok(())
    }

    pub(crate) fn shares_storage_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage)
    }

    fn byte_range(&self) -> Range<usize> {
        self.offset..self.offset + self.byte_len()
    }

    #[track_caller]
    fn host_buffer<T: Scalar>(&self) -> &storage::HostBuffer {
        match &*self.storage {
            Storage::Host(buffer) if self.dtype == T::DTYPE => buffer,
            _ => panic!("{self:?} is not a CPU tensor of {:?}", T::DTYPE),
        }
    }
}

/// A kernel receives a tensor as a pointer to its first value.
impl Argument for Tensor {
    fn bytes(&self) -> &[u8] {
        assert!(self.pointer != 0, "{self:?} cannot be a kernel's argument");
        self.pointer.bytes()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a {:?} tensor {:?} on the {}", self.dtype, self.shape, self.device())
    }
}
