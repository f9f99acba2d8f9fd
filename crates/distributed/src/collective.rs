//! What ranks do with their tensors together.

use anyhow::Result;
use flashover_backend::{Device, Tensor};

use crate::sharding::part_of;

/// An operation on tensors of the group's device. A tensor's parts are the ranges of [`Group::part`](crate::Group::part).
#[derive(Clone, Debug)]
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

impl Collective {
    /// Panics unless a library can carry it out for `rank` of `size` within these tensors.
    pub(crate) fn assert_fits(&self, rank: usize, size: usize, device: Option<Device>) {
        let (read, written) = match self {
            Self::Sum(values) | Self::ShareParts(values) => (&[][..], std::slice::from_ref(values)),
            Self::SumParts { whole, own } => {
                let is_its_part = (own.len(), own.dtype()) == (part_of(whole.len(), rank, size).len(), whole.dtype());
                assert!(is_its_part, "{own:?} is not part {rank} of the {size} of {whole:?}");
                (std::slice::from_ref(whole), std::slice::from_ref(own))
            }
            Self::Exchange { sends, receives } => {
                assert!(
                    [sends.len(), receives.len()] == [size; 2],
                    "an exchange has a tensor for each of {size} ranks"
                );
                assert_eq!(sends[rank].byte_len(), receives[rank].byte_len(), "a rank receives what it sends itself");
                (&sends[..], &receives[..])
            }
        };
        written.iter().for_each(Tensor::assert_writable);
        let is_elsewhere = |tensor: &&Tensor| device.is_some_and(|device| !tensor.device().is_same_memory(device));
        if let Some(tensor) = read.iter().chain(written).find(is_elsewhere) {
            panic!("{tensor:?} is not on the device of its group");
        }
    }

    /// In a group of one.
    pub(crate) fn run_alone(&self) -> Result<()> {
        match self {
            Self::Sum(_) | Self::ShareParts(_) => Ok(()),
            // By way of a copy, since the two may be one tensor.
            Self::SumParts { whole, own } => own.copy_from(&whole.scaled(1.0)?),
            Self::Exchange { sends, receives } => receives[0].copy_from(&sends[0]),
        }
    }
}

#[cfg(test)]
mod tests {
    use flashover_backend::DType;

    use super::*;

    #[test]
    fn what_would_overrun_a_tensor_is_caught() {
        let of = |length, dtype| Tensor::zeros(Device::Cpu, &[length], dtype).unwrap();
        let floats = |length| of(length, DType::F32);
        let fits = |collective: Collective| {
            let check = std::panic::AssertUnwindSafe(|| collective.assert_fits(1, 2, Some(Device::Cpu)));
            std::panic::catch_unwind(check).is_ok()
        };
        assert!(fits(Collective::SumParts { whole: floats(32), own: floats(16) }));
        assert!(!fits(Collective::SumParts { whole: floats(32), own: floats(8) }));
        assert!(!fits(Collective::SumParts { whole: floats(32), own: of(16, DType::BF16) }));
        assert!(!fits(Collective::Exchange { sends: vec![floats(1); 2], receives: vec![floats(1); 3] }));
        assert!(!fits(Collective::ShareParts(of(32, DType::I32).read_only())));
    }
}
