//! Collectives among CPUs. They have ended by the time that they are started.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use flashover_backend::Tensor;
use flashover_files::refuse;
use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::environment::Universe;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use mpi::{Count, Threading};

use crate::Collective;
use crate::sharding::part_of;
use crate::transport::{Finish, Transport};

/// Dropping either handle would wait for the other ranks, which a rank that fails alone must not do.
pub(crate) struct Mpi {
    communicator: Mutex<ManuallyDrop<SimpleCommunicator>>,
    universe: Mutex<Option<ManuallyDrop<Universe>>>,
}

// SAFETY: the library is initialized for calls from any thread, one at a time, and one thread drives a run.
unsafe impl Send for Mpi {}
// SAFETY: as above.
unsafe impl Sync for Mpi {}

impl Mpi {
    pub(crate) fn join(size: usize) -> Result<Self> {
        let (universe, _) = mpi::initialize_with_threading(Threading::Serialized).context("MPI was started twice")?;
        let (world, universe) = (universe.world(), ManuallyDrop::new(universe));
        if world.size() as usize != size {
            refuse!("the launcher started {size} ranks, but MPI sees {}; start CPU ranks with mpirun", world.size());
        }
        Ok(Self { communicator: Mutex::new(ManuallyDrop::new(world)), universe: Mutex::new(Some(universe)) })
    }
}

impl Transport for Mpi {
    fn start(&self, collectives: &[Collective]) -> Result<Finish> {
        let communicator = self.communicator.lock().expect("a collective does not panic");
        collectives.iter().try_for_each(|collective| run(&communicator, collective))?;
        Ok(Box::new(|| Ok(())))
    }

    fn split(&self, colour: usize, _: usize, _: usize) -> Result<Arc<dyn Transport>> {
        let communicator = self.communicator.lock().expect("a collective does not panic");
        let part = communicator.split_by_color(Color::with_value(colour.try_into()?)).context("MPI made no group")?;
        Ok(Arc::new(Self { communicator: Mutex::new(ManuallyDrop::new(part)), universe: Mutex::default() }))
    }

    fn leave(&self) {
        drop(self.universe.lock().expect("leaving does not panic").take().map(ManuallyDrop::into_inner));
    }
}

fn run(group: &SimpleCommunicator, collective: &Collective) -> Result<()> {
    let (rank, size) = (group.rank() as usize, group.size() as usize);
    match collective {
        Collective::Sum(values) => {
            group.all_reduce_into(&values.to_vec::<f32>()?[..], &mut values.write::<f32>()[..], SystemOperation::sum());
        }
        Collective::SumParts { whole, own } => {
            // `own` may be a view of `whole`.
            let values = whole.to_vec::<f32>()?;
            for root in 0..size {
                let (part, process) = (&values[part_of(values.len(), root, size)], group.process_at_rank(root as i32));
                match root == rank {
                    _ if part.is_empty() => {}
                    true => process.reduce_into_root(part, &mut own.write::<f32>()[..], SystemOperation::sum()),
                    false => process.reduce_into(part, SystemOperation::sum()),
                }
            }
        }
        Collective::ShareParts(whole) => {
            let parts = (0..size).map(|root| whole.reshape(&[whole.len()]).rows(part_of(whole.len(), root, size)));
            let parts: Vec<_> = parts.collect();
            exchange(group, &vec![parts[rank].clone(); size], &parts)?;
        }
        Collective::Exchange { sends, receives } => exchange(group, sends, receives)?,
    }
    Ok(())
}

fn exchange(group: &SimpleCommunicator, sends: &[Tensor], receives: &[Tensor]) -> Result<()> {
    let ((send_counts, send_starts), (receive_counts, receive_starts)) = (layout(sends)?, layout(receives)?);
    // An empty vector's address is 1, which Open MPI takes for MPI_IN_PLACE.
    let buffer = |all: &[Tensor]| vec![0u8; all.iter().map(Tensor::byte_len).sum::<usize>().max(1)];
    let (mut sent, mut received) = (buffer(sends), buffer(receives));
    for (tensor, &start) in sends.iter().zip(&send_starts) {
        tensor.download(&mut sent[start as usize..][..tensor.byte_len()])?;
    }
    group.all_to_all_varcount_into(
        &Partition::new(&sent[..], &send_counts[..], &send_starts[..]),
        &mut PartitionMut::new(&mut received[..], &receive_counts[..], &receive_starts[..]),
    );
    let mut arrived = receives.iter().zip(receive_starts);
    arrived.try_for_each(|(tensor, start)| tensor.upload(&received[start as usize..][..tensor.byte_len()]))
}

/// The size and start, in bytes, of tensors laid end to end.
fn layout(tensors: &[Tensor]) -> Result<(Vec<Count>, Vec<Count>)> {
    Count::try_from(tensors.iter().map(Tensor::byte_len).sum::<usize>()).context("MPI moves at most 2 GiB at once")?;
    let counts: Vec<_> = tensors.iter().map(|tensor| tensor.byte_len() as Count).collect();
    let starts = counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect();
    Ok((counts, starts))
}
