//! A handle to a tensor that may leave its device.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};
use flashover_cuda::Direction;

use super::host_memory::{Block, HostMemory, Transfer};
use crate::{DType, Device, Tensor};

const VACANT: &str = "a tensor is read while it has no values. At ZeRO stage 3, a layer's large weights have none outside \
                      their layer's turn; a plugin that reads them then needs `zero_stage: 2`";

/// What a tensor is fetched for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Its copy on the host stays good, so releasing it costs nothing.
    Read,
    /// Releasing it copies it back.
    Write,
}

/// A tensor that stays on its device unless it is [given a home](Self::give_home) on the host. Clones are the same tensor.
///
/// Reading always gives its present values, wherever they are. What is read is read-only whenever a write to it could be
/// lost, so a schedule that forgets a fetch is slow or panics, and is never wrong.
#[derive(Clone)]
pub struct Movable {
    place: Arc<Mutex<Place>>,
    /// Set if it stands for only these values, flat. It still moves as a whole.
    part: Option<Range<usize>>,
}

struct Place {
    device: Device,
    shape: Vec<usize>,
    dtype: DType,
    home: Option<HostMemory>,
    on_device: Option<Tensor>,
    on_host: Option<Arc<Block>>,
    /// Whether what is on the device may be newer than what is on the host.
    is_changed: bool,
    arrival: Option<Transfer>,
    departure: Option<Transfer>,
}

impl Movable {
    /// Takes over a tensor.
    pub fn new(tensor: Tensor) -> Self {
        let movable = Self::vacant(tensor.device(), tensor.shape(), tensor.dtype());
        movable.place().on_device = Some(tensor);
        movable
    }

    /// One without values, which takes no memory until it is written.
    pub(crate) fn vacant(device: Device, shape: &[usize], dtype: DType) -> Self {
        let (home, on_device, on_host, arrival, departure) = Default::default();
        let (shape, is_changed) = (shape.to_vec(), false);
        let place = Place { device, shape, dtype, home, on_device, on_host, is_changed, arrival, departure };
        Self { place: Arc::new(Mutex::new(place)), part: None }
    }

    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        assert!(self.part.is_none(), "a part has no parts");
        Self { place: self.place.clone(), part: Some(range) }
    }

    pub(crate) fn is_vacant(&self) -> bool {
        let place = self.place();
        place.on_device.is_none() && place.on_host.is_none()
    }

    pub(crate) fn dtype(&self) -> DType {
        self.place().dtype
    }

    /// The tensor on its device. If it is away, that is a copy for this one use.
    pub fn read(&self) -> Result<Tensor> {
        let mut place = self.place();
        place.arrival = None;
        let whole = match &place.on_device {
            Some(tensor) if place.on_host.is_none() || place.is_changed => tensor.clone(),
            Some(tensor) => tensor.clone().read_only(),
            None => place.upload()?.context(VACANT)?.0.read_only(),
        };
        Ok(self.own_part(whole))
    }

    /// The tensor, to be changed. It stays on the device until it is released. If it was vacant, its values are undefined.
    pub fn write(&self) -> Result<Tensor> {
        self.fetch(Access::Write)?;
        let mut place = self.place();
        place.arrival = None;
        let whole = place.on_device.clone().map_or_else(|| place.empty(), Ok)?;
        Ok(self.own_part(place.on_device.insert(whole).clone()))
    }

    /// Has `change` write to it, and sends it home again if it has one.
    pub fn edit<T>(&self, change: impl FnOnce(&Tensor) -> Result<T>) -> Result<T> {
        let outcome = change(&self.write()?)?;
        self.send_home().map(|()| outcome)
    }

    /// The tensor on its device, after which this one is vacant.
    pub fn take(&self) -> Result<Tensor> {
        let tensor = self.write()?;
        self.discard();
        Ok(tensor)
    }

    /// From now on, releasing it moves it to `home`.
    pub fn give_home(&self, home: &HostMemory) {
        self.place().home = Some(home.clone());
    }

    /// Starts bringing it to the device, beside the work that is queued next.
    pub fn fetch(&self, access: Access) -> Result<()> {
        let mut place = self.place();
        place.departure = None;
        if place.on_device.is_none() {
            (place.on_device, place.arrival) = place.upload()?.unzip();
        }
        place.is_changed |= access == Access::Write;
        Ok(())
    }

    /// Starts sending it home, if it has one. Its memory on the device is free after [`Movable::settle`].
    pub fn release(&self) -> Result<()> {
        let mut place = self.place();
        let (Some(home), Some(tensor), None) = (place.home.clone(), place.on_device.clone(), &place.departure) else {
            return Ok(());
        };
        place.arrival = None;
        if place.on_host.is_some() && !place.is_changed {
            place.on_device = None;
            return Ok(());
        }
        let block = place.on_host.clone().map_or_else(|| home.allocate(tensor.byte_len()), Ok)?;
        place.departure = Some(block.start(Direction::ToHost, &tensor)?);
        (place.on_host, place.is_changed) = (Some(block), false);
        Ok(())
    }

    /// If it is leaving, makes the device's later work wait until it has left.
    pub fn settle(&self) {
        let mut place = self.place();
        if place.departure.take().is_some() {
            place.on_device = None;
        }
    }

    /// Releases it and settles it.
    pub fn send_home(&self) -> Result<()> {
        self.release().map(|()| self.settle())
    }

    /// Exchanges values with `other`, wherever they lie. That copies nothing.
    pub fn swap(&self, other: &Self) {
        let (mut own, mut theirs) = (self.place(), other.place());
        assert!(own.shape == theirs.shape && own.dtype == theirs.dtype, "only alike tensors change places");
        std::mem::swap(&mut *own, &mut *theirs);
    }

    /// Forgets its values, and frees its memory on both sides.
    pub fn discard(&self) {
        let mut place = self.place();
        (place.arrival, place.departure, place.on_device, place.on_host) = (None, None, None, None);
    }

    fn place(&self) -> MutexGuard<'_, Place> {
        self.place.lock().expect("nothing panics under this lock")
    }

    fn own_part(&self, whole: Tensor) -> Tensor {
        self.part.clone().map_or_else(|| whole.clone(), |part| whole.reshape(&[whole.len()]).rows(part))
    }
}

impl Place {
    fn empty(&self) -> Result<Tensor> {
        Tensor::empty(self.device, &self.shape, self.dtype)
    }

    fn upload(&self) -> Result<Option<(Tensor, Transfer)>> {
        let Some(block) = &self.on_host else { return Ok(None) };
        let tensor = self.empty()?;
        block.start(Direction::ToCard, &tensor).map(|transfer| Some((tensor, transfer)))
    }
}

impl fmt::Debug for Movable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.place();
        write!(formatter, "a movable {:?} tensor {:?} of the {}", place.dtype, place.shape, place.device)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_would_be_lost_panics() -> Result<()> {
        let movable = Movable::new(Tensor::zeros(Device::Cpu, &[2], DType::F32)?);
        let is_writable = || {
            let tensor = movable.read().unwrap();
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| tensor.assert_writable())).is_ok()
        };
        movable.give_home(&HostMemory::new(Device::Cpu));
        assert!(is_writable());
        movable.release()?;
        assert!(!is_writable(), "while it leaves");
        movable.settle();
        assert!(!is_writable(), "while it is away");
        movable.fetch(Access::Read)?;
        assert!(!is_writable(), "if it was fetched to be read");
        movable.fetch(Access::Write)?;
        assert!(is_writable());
        Ok(())
    }
}
