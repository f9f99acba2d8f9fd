//! What the tests share.

use proptest::test_runner::{Config, RngSeed};

/// The same quick cases on every run.
pub(crate) fn seeded() -> Config {
    Config { cases: 128, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
