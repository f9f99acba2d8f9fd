//! The generator behind every order and split.
//!
//! It is ours because a resumed run depends on it: `rand` may change its shuffles from one release to the next.

/// SplitMix64.
pub(crate) struct Generator(u64);

impl Generator {
    /// Each `stream` of a seed is a sequence of its own.
    pub(crate) fn new(seed: u64, stream: u64) -> Self {
        Self(Self(Self(seed).next() ^ stream).next())
    }

    /// For splitting a data set. Epochs count their streams up from zero, so this and the next are from the top.
    pub(crate) fn splitting(seed: u64) -> Self {
        Self::new(seed, u64::MAX)
    }

    /// For drawing among data sets.
    pub(crate) fn mixing(seed: u64) -> Self {
        Self::new(seed, u64::MAX - 1)
    }

    /// Uniform in `[0, 1)`.
    pub(crate) fn fraction(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    /// `0..count` in a uniformly random order.
    pub(crate) fn permutation(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..count).collect();
        for last in (1..count).rev() {
            let other = (u128::from(self.next()) * (last as u128 + 1)) >> 64;
            order.swap(last, other as usize);
        }
        order
    }
}
