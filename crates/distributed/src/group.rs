//! Some ranks, and what they do together. Every rank of a group must make the same calls in the same order.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use flashover_backend::{DType, Device, Tensor};
use flashover_files::{is_mistake, mistake};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::nccl::Nccl;
use crate::transport::{Finish, Transport};
use crate::watchdog::{Watch, Watchdog};
use crate::{Place, sharding};

/// An operation on tensors of the group's device. A tensor's parts are the ranges of [`Group::part`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Collective {
    /// Replaces floating-point values with their sum over the ranks.
    Sum(Tensor),
    /// The same, but each rank receives only its own part.
    SumParts {
        /// This rank's addend.
        whole: Tensor,
        /// Where its part of the sum goes. It may be that part of `whole`.
        own: Tensor,
    },
    /// Overwrites the other ranks' parts with theirs.
    ShareParts(Tensor),
    /// All to all. Both lists have a tensor, perhaps empty, for each rank, this one included.
    Exchange {
        /// What goes to each rank.
        sends: Vec<Tensor>,
        /// Where what comes from each rank goes. Each is as large as what that rank sends.
        receives: Vec<Tensor>,
    },
}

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
}

impl Default for Group {
    fn default() -> Self {
        Self { rank: 0, size: 1, link: None }
    }
}

impl Group {
    /// Meets all the processes of a job. A process does so at most once.
    pub fn join(place: Place, device: Device, watch: Watch) -> Result<Self> {
        let Place { rank, ranks: size, .. } = place;
        if size == 1 {
            return Ok(Self::default());
        }
        let watchdog = Watchdog::start(watch)?;
        watchdog.begin_waiting();
        let transport: Result<Arc<dyn Transport>> = match device {
            Device::Cuda(gpu) => Nccl::join(gpu, rank, size).map(|nccl| Arc::new(nccl) as _),
            #[cfg(feature = "mpi")]
            Device::Cpu => crate::mpi::Mpi::join(size).map(|mpi| Arc::new(mpi) as _),
            #[cfg(not(feature = "mpi"))]
            Device::Cpu => Self::check_support(device).and(Err(anyhow!("this build has no MPI"))),
        };
        watchdog.end_waiting();
        let transport = transport?;
        watchdog.watch(transport.clone());
        Ok(Self { rank, size, link: Some(Link { transport, device, watchdog }) })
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

    /// This rank's part of `length` values. The parts are in order and nearly equal, and start at multiples of 8.
    pub fn part(&self, length: usize) -> std::ops::Range<usize> {
        sharding::part_of(length, self.rank, self.size)
    }

    /// The ranks to which `colour_of` gives the same colour as to this one.
    pub fn split(&self, colour_of: impl Fn(usize) -> usize) -> Result<Self> {
        let colour = colour_of(self.rank);
        let count = |ranks: usize| (0..ranks).filter(|&other| colour_of(other) == colour).count();
        let (rank, size) = (count(self.rank), count(self.size));
        let Some(link) = self.link.as_ref().filter(|_| size > 1) else { return Ok(Self::default()) };
        if size == self.size {
            return Ok(self.clone());
        }
        link.watchdog.begin_waiting();
        let transport = link.transport.split(colour, rank, size)?;
        link.watchdog.end_waiting();
        link.watchdog.watch(transport.clone());
        Ok(Self { rank, size, link: Some(Link { transport, ..link.clone() }) })
    }

    /// Starts `collectives` after the device's work so far. On a GPU they overlap with what it is given next.
    pub fn start(&self, collectives: Vec<Collective>) -> Result<Pending> {
        let finish = match &self.link {
            Some(_) if collectives.is_empty() => None,
            Some(link) => {
                link.watchdog.begin_waiting();
                Some(link.transport.start(&collectives)?)
            }
            None => collectives.iter().try_for_each(alone).map(|()| None)?,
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

fn alone(collective: &Collective) -> Result<()> {
    match collective {
        Collective::Sum(_) | Collective::ShareParts(_) => Ok(()),
        // By way of a copy, since the two may be one tensor.
        Collective::SumParts { whole, own } => own.copy_from(&whole.scaled(1.0)?),
        Collective::Exchange { sends, receives } => receives[0].copy_from(&sends[0]),
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "rank {} of {}", self.rank, self.size)
    }
}
