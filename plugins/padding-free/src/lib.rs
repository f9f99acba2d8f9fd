//! Flashover plugins that train without padding: flattened batches, and flash attention over sequences of any lengths.
//!
//! Linking the crate registers `padding_free` and `flash_attention`.

mod attention;
mod batching;
mod check;
mod cpu;
mod cuda;
mod multipack;
mod plugins;
mod widening;

/// For `flashover-burn` and `examples/attention_speed.rs`.
#[doc(hidden)]
pub use attention::FlashAttention;

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
