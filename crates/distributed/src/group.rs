//! Some ranks, and what they do together. Every rank of a group must make the same calls in the same order.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Result, anyhow};
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{Gpu, Invitation};
use flashover_files::{is_mistake, mistake};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::nccl::Nccl;
use crate::transport::{Finish, Transport};
use crate::watchdog::{Watch, Watchdog};
use crate::{Collective, Place, sharding};

/// Large enough for NCCL to set up all that it would for a layer's gradients.
const WARM_UP_VALUES: usize = 4 << 20;

/// Collectives that have started. Their tensors must be left alone until [`Pending::finish`].
#[must_use]
pub struct Pending {
    finish: Option<Finish>,
    _alive: Vec<Collective>,
}

impl Pending {
    /// Makes the device's later work wait for them.
    pub fn finish(mut self) -> Result<()> {
        self.finish.take().map_or(Ok(()), |finish| finish())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        // The tensors must not be freed under a transfer. A failure here follows one that is already being reported.
        let _ = self.finish.take().map(|finish| finish());
    }
}

/// Some of a job's processes. Clones are the same group, and the default is this process alone.
#[derive(Clone)]
pub struct Group {
    rank: usize,
    size: usize,
    link: Option<Link>,
}

#[derive(Clone)]
struct Link {
    transport: Arc<dyn Transport>,
    device: Device,
    watchdog: Watchdog,
    /// The groups that were split from it, by every rank's colour.
    parts: Arc<Mutex<HashMap<Vec<usize>, Group>>>,
    /// See [`Group::warm_up`].
    buffer_bytes: Arc<OnceLock<usize>>,
}

impl Link {
    fn new(transport: Arc<dyn Transport>, device: Device, watchdog: Watchdog) -> Self {
        watchdog.watch(transport.clone());
        Self { transport, device, watchdog, parts: Arc::default(), buffer_bytes: Arc::default() }
    }
}

impl Default for Group {
    fn default() -> Self {
        Self { rank: 0, size: 1, link: None }
    }
}

impl Group {
    /// [Parts](Self::part) start at multiples of this many values.
    pub const ALIGNMENT: usize = sharding::ALIGNMENT;

    /// Meets all the processes of a job. A process does so at most once.
    pub fn join(place: Place, device: Device, watch: Watch) -> Result<Self> {
        match device {
            _ if place.ranks == 1 => Ok(Self::default()),
            Device::Cuda(gpu) => Self::join_on_gpus(place, gpu, watch),
            #[cfg(feature = "mpi")]
            Device::Cpu => Self::join_on_cpus(place, watch),
            #[cfg(not(feature = "mpi"))]
            Device::Cpu => Self::check_support(device).and(Err(anyhow!("this build has no MPI"))),
        }
    }

    fn join_on_gpus(place: Place, gpu: &'static Gpu, watch: Watch) -> Result<Self> {
        let (Place { rank, ranks: size, .. }, venue) = (place, place.venue()?);
        let mut invitation = if rank == 0 { Invitation::new()? } else { Invitation([0; _]) };
        let lifelines = match rank {
            0 => venue.host(venue.listen()?, size, &invitation.0, watch.timeout)?,
            _ => vec![venue.visit(place, &mut invitation.0, watch.timeout)?],
        };
        let watchdog = Watchdog::start(watch)?;
        watchdog.hold(lifelines)?;
        watchdog.begin_waiting();
        let transport = Arc::new(Nccl::join(gpu, invitation, rank, size)?);
        watchdog.end_waiting();
        Ok(Self { rank, size, link: Some(Link::new(transport, Device::Cuda(gpu), watchdog)) })
    }

    /// MPI meets by itself, and then carries the address for the lifelines.
    #[cfg(feature = "mpi")]
    fn join_on_cpus(place: Place, watch: Watch) -> Result<Self> {
        let (Place { rank, ranks: size, .. }, watchdog) = (place, Watchdog::start(watch)?);
        watchdog.begin_waiting();
        let transport = Arc::new(crate::mpi::Mpi::join(size)?);
        let world = Self { rank, size, link: Some(Link::new(transport, Device::Cpu, watchdog.clone())) };
        let mut listener = None;
        let venue = world.on_leader(|| {
            let mut venue = place.venue_on_any_port()?;
            venue.ports = vec![listener.insert(venue.listen()?).local_addr()?.port()];
            Ok(venue)
        })?;
        watchdog.hold(match listener {
            Some(listener) => venue.host(listener, size, &[], watch.timeout)?,
            None => vec![venue.visit(place, &mut [], watch.timeout)?],
        })?;
        Ok(world)
    }

    /// Refuses several ranks on a device for which this build has no collectives.
    pub fn check_support(device: Device) -> Result<()> {
        match device == Device::Cpu && !cfg!(feature = "mpi") {
            true => Err(mistake!("several CPU ranks need a build with MPI: add `--features mpi` to cargo, or use one")),
            false => Ok(()),
        }
    }

    /// Ends the job's communication, once all ranks have come this far.
    pub fn leave(self) -> Result<()> {
        self.gather(&())?;
        self.link.iter().for_each(|link| link.transport.leave());
        Ok(())
    }

    /// This process's number in the group, from zero.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many processes it has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether this is rank 0, which speaks and writes for all.
    pub fn leads(&self) -> bool {
        self.rank == 0
    }

    /// How many of its processes are on this machine, and so share its memory. All ranks call it.
    pub fn local_size(&self) -> Result<usize> {
        let own = sysinfo::System::host_name();
        Ok(self.gather(&own)?.into_iter().filter(|name| *name == own).count())
    }

    /// This rank's part of `length` values. The parts are in order and nearly equal, and start at multiples of 8.
    pub fn part(&self, length: usize) -> std::ops::Range<usize> {
        sharding::part_of(length, self.rank, self.size)
    }

    /// The ranks to which `colour_of` gives the same colour as to this one. The same colours give the same group again.
    pub fn split(&self, colour_of: impl Fn(usize) -> usize) -> Result<Self> {
        let colour = colour_of(self.rank);
        let count = |ranks: usize| (0..ranks).filter(|&other| colour_of(other) == colour).count();
        let (rank, size) = (count(self.rank), count(self.size));
        let Some(link) = self.link.as_ref().filter(|_| size > 1) else { return Ok(Self::default()) };
        if size == self.size {
            return Ok(self.clone());
        }
        let (colours, mut parts) =
            ((0..self.size).map(&colour_of).collect(), link.parts.lock().expect("no split panics"));
        if let Some(part) = parts.get(&colours) {
            return Ok(part.clone());
        }
        link.watchdog.begin_waiting();
        let transport = link.transport.split(colour, rank, size)?;
        link.watchdog.end_waiting();
        let part = Self { rank, size, link: Some(Link::new(transport, link.device, link.watchdog.clone())) };
        Ok(parts.entry(colours).or_insert(part).clone())
    }

    /// Runs each kind of collective once, since NCCL allocates for a kind at its first use. Returns the bytes of the
    /// GPU that this took. All ranks call it.
    pub fn warm_up(&self) -> Result<usize> {
        let Some(Link { device: device @ Device::Cuda(_), buffer_bytes, .. }) = &self.link else { return Ok(0) };
        if let Some(&bytes) = buffer_bytes.get() {
            return Ok(bytes);
        }
        device.synchronize()?;
        let before = device.available_bytes()?;
        let zeros = || Tensor::zeros(*device, &[WARM_UP_VALUES], DType::F32);
        let (whole, other, each) = (zeros()?, zeros()?, WARM_UP_VALUES / self.size);
        let blocks = |of: &Tensor| (0..self.size).map(|rank| of.rows(rank * each..(rank + 1) * each)).collect();
        self.run(Collective::Exchange { sends: blocks(&whole), receives: blocks(&other) })?;
        self.run(Collective::Sum(other))?;
        self.run(Collective::SumParts { whole: whole.clone(), own: whole.rows(self.part(whole.len())) })?;
        self.run(Collective::ShareParts(whole))?;
        self.gather(&())?;
        let taken = before.saturating_sub(device.available_bytes()?);
        Ok(*buffer_bytes.get_or_init(|| taken))
    }

    /// Starts `collectives` after the device's work so far. On a GPU they overlap with what it is given next.
    pub fn start(&self, collectives: Vec<Collective>) -> Result<Pending> {
        let device = self.link.as_ref().map(|link| link.device);
        collectives.iter().for_each(|collective| collective.assert_fits(self.rank, self.size, device));
        let finish = match &self.link {
            Some(_) if collectives.is_empty() => None,
            Some(link) => {
                link.watchdog.begin_waiting();
                Some(link.transport.start(&collectives)?)
            }
            None => collectives.iter().try_for_each(Collective::run_alone).map(|()| None)?,
        };
        Ok(Pending { finish, _alive: collectives })
    }

    /// Starts one collective and finishes it.
    pub fn run(&self, collective: Collective) -> Result<()> {
        self.start(vec![collective])?.finish()
    }

    /// Every rank's `value`, in order. It waits for all of them, and for the device.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let mut text = serde_json::to_vec(value)?;
        let Some(link) = &self.link else { return Ok(vec![serde_json::from_slice(&text)?]) };
        let share = |own: &[u8]| -> Result<Vec<u8>> {
            let all = Tensor::empty(link.device, &[self.size, own.len() / size_of::<i32>()], DType::I32)?;
            all.entry(self.rank).upload(own)?;
            self.run(Collective::ShareParts(all.clone()))?;
            let mut bytes = vec![0; all.byte_len()];
            all.download(&mut bytes).map(|()| bytes)
        };
        // In whole multiples of the parts' alignment, each rank's text is exactly its part.
        let unit = sharding::ALIGNMENT * size_of::<i32>();
        let lengths = share(&(text.len() as u64).to_le_bytes().repeat(unit / size_of::<u64>()))?;
        let longest = lengths.as_chunks().0.iter().map(|&length| u64::from_le_bytes(length)).max().unwrap_or(0);
        text.resize((longest as usize).next_multiple_of(unit), b' ');
        let texts = share(&text)?;
        link.watchdog.end_waiting();
        texts.chunks(text.len()).map(|text| Ok(serde_json::from_slice(text)?)).collect()
    }

    /// Passes each rank its own outcome if all succeeded. Otherwise all fail, with the cause of the first that did.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        if self.size == 1 {
            return outcome;
        }
        let own = outcome.as_ref().err().map(|error| (format!("{error:#}"), is_mistake(error)));
        let failures = self.gather(&own)?;
        match failures.into_iter().enumerate().find_map(|(rank, failure)| Some((rank, failure?))) {
            Some((rank, (cause, true))) if outcome.is_ok() => Err(mistake!("rank {rank}: {cause}")),
            Some((rank, (cause, false))) if outcome.is_ok() => Err(anyhow!("rank {rank}: {cause}")),
            _ => outcome,
        }
    }

    /// Runs `work` on rank 0 alone, and gives all ranks its outcome.
    pub fn on_leader<T: Serialize + DeserializeOwned>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.size == 1 {
            return work();
        }
        let own: Vec<T> = self.agree(self.leads().then(work).into_iter().collect())?;
        Ok(self.gather(&own)?.swap_remove(0).swap_remove(0))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "rank {} of {}", self.rank, self.size)
    }
}
