//! Which parts of some slabs of memory are free. An allocation need not be contiguous, so none of it is ever wasted.

use std::collections::BTreeMap;

/// A run of bytes in one slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) slab: usize,
    pub(super) offset: usize,
    pub(super) bytes: usize,
}

#[derive(Debug, Default)]
pub(super) struct FreeExtents {
    /// Lengths, by slab and offset. No two touch.
    runs: BTreeMap<(usize, usize), usize>,
    bytes: usize,
}

impl FreeExtents {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The lowest `bytes` that are free, if there are so many.
    pub(super) fn take(&mut self, mut bytes: usize) -> Option<Vec<Extent>> {
        self.bytes = self.bytes.checked_sub(bytes)?;
        let mut taken = Vec::new();
        while bytes > 0 {
            let ((slab, offset), length) = self.runs.pop_first().expect("the bytes were counted");
            if length > bytes {
                self.runs.insert((slab, offset + bytes), length - bytes);
            }
            taken.push(Extent { slab, offset, bytes: length.min(bytes) });
            bytes -= length.min(bytes);
        }
        Some(taken)
    }

    pub(super) fn give(&mut self, Extent { slab, offset, bytes }: Extent) {
        self.bytes += bytes;
        let length = bytes + self.runs.remove(&(slab, offset + bytes)).unwrap_or(0);
        match self.runs.range_mut((slab, 0)..(slab, offset)).next_back() {
            Some(((_, start), before)) if start + *before == offset => *before += length,
            _ => _ = self.runs.insert((slab, offset), length),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_byte_is_given_twice_and_all_join_up_again(turns in prop::collection::vec((0..40usize, any::<bool>()), 0..60)) {
            let slabs = [0, 1, 2].map(|slab| Extent { slab, offset: 0, bytes: 50 });
            let (mut free, mut live) = (FreeExtents::default(), Vec::<Vec<Extent>>::new());
            slabs.into_iter().for_each(|slab| free.give(slab));
            for (number, frees) in turns {
                if frees && !live.is_empty() {
                    live.swap_remove(number % live.len()).into_iter().for_each(|extent| free.give(extent));
                } else {
                    let (before, taken) = (free.bytes(), free.take(number));
                    let length = taken.as_ref().map(|all| all.iter().map(|extent| extent.bytes).sum());
                    prop_assert_eq!(length, (number <= before).then_some(number));
                    live.extend(taken);
                }
                let places = |&Extent { slab, offset, bytes }| (offset..offset + bytes).map(move |at| (slab, at));
                let used: BTreeSet<_> = live.iter().flatten().flat_map(places).collect();
                prop_assert!(used.len() + free.bytes() == 150 && used.iter().all(|&(_, at)| at < 50));
            }
            live.into_iter().flatten().for_each(|extent| free.give(extent));
            prop_assert_eq!(free.take(150).unwrap(), slabs);
        }
    }
}
