//! Collectives among GPUs.

use std::sync::Arc;

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_cuda::{Communicator, Gpu, Invitation, Transfer};

use crate::Collective;
use crate::sharding::part_of;
use crate::transport::{Finish, Transport};

pub(crate) struct Nccl {
    communicator: Communicator,
    rank: usize,
    size: usize,
}

impl Nccl {
    pub(crate) fn join(gpu: &'static Gpu, invitation: Invitation, rank: usize, size: usize) -> Result<Self> {
        Ok(Self { communicator: Communicator::join(gpu, invitation, rank, size)?, rank, size })
    }

    /// NCCL scatters and gathers only equal parts; unequal ones go one root at a time.
    fn transfers(&self, collective: &Collective) -> Vec<Transfer> {
        let parts = |whole: &Tensor| -> Vec<Tensor> {
            let flat = whole.reshape(&[whole.len()]);
            (0..self.size).map(|rank| flat.rows(part_of(whole.len(), rank, self.size))).collect()
        };
        let are_equal = |parts: &[Tensor]| parts.iter().all(|part| part.len() == parts[0].len());
        let filled = |tensors: Vec<Tensor>| tensors.into_iter().enumerate().filter(|(_, tensor)| !tensor.is_empty());
        match collective {
            Collective::Sum(values) => {
                vec![Transfer::AllReduce {
                    values: values.pointer(),
                    count: values.len(),
                    element: values.dtype().element(),
                }]
            }
            Collective::SumParts { whole, own } => {
                let (parts, target, element) = (parts(whole), own.pointer(), whole.dtype().element());
                if are_equal(&parts) {
                    return vec![Transfer::ReduceScatter {
                        source: whole.pointer(),
                        target,
                        count_each: own.len(),
                        element,
                    }];
                }
                let reduce = |(root, part): (usize, Tensor)| Transfer::Reduce {
                    source: part.pointer(),
                    target,
                    count: part.len(),
                    element,
                    root,
                };
                filled(parts).map(reduce).collect()
            }
            Collective::ShareParts(whole) => {
                let parts = parts(whole);
                if are_equal(&parts) {
                    let own = &parts[self.rank];
                    return vec![Transfer::AllGather {
                        source: own.pointer(),
                        target: whole.pointer(),
                        count_each: own.byte_len(),
                    }];
                }
                filled(parts)
                    .map(|(root, part)| Transfer::Broadcast { bytes: part.pointer(), count: part.byte_len(), root })
                    .collect()
            }
            Collective::Exchange { sends, receives } => {
                let send = |(peer, tensor): (usize, Tensor)| Transfer::Send {
                    bytes: tensor.pointer(),
                    count: tensor.byte_len(),
                    peer,
                };
                let receive = |(peer, tensor): (usize, Tensor)| Transfer::Receive {
                    bytes: tensor.pointer(),
                    count: tensor.byte_len(),
                    peer,
                };
                filled(sends.clone()).map(send).chain(filled(receives.clone()).map(receive)).collect()
            }
        }
    }
}

impl Transport for Nccl {
    fn start(&self, collectives: &[Collective]) -> Result<Finish> {
        let transfers: Vec<_> = collectives.iter().flat_map(|collective| self.transfers(collective)).collect();
        // SAFETY: every range lies in a tensor that the group has checked, and keeps until it has finished.
        let in_flight = unsafe { self.communicator.start(&transfers) }?;
        Ok(Box::new(move || in_flight.finish()))
    }

    fn split(&self, colour: usize, rank: usize, size: usize) -> Result<Arc<dyn Transport>> {
        Ok(Arc::new(Self { communicator: self.communicator.split(colour)?, rank, size }))
    }

    fn check_health(&self) -> Result<()> {
        self.communicator.check_health()
    }
}
