//! What this crate's tests share.

use anyhow::Result;
use flashover_core::Job;
use flashover_files::is_mistake;
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

/// The same cases on every run.
pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// A job with a model and these keys.
pub(crate) fn job(mut keys: Value) -> Job {
    keys["model_name_or_path"] = "model".into();
    Job::from_document(&keys, "job").unwrap()
}

#[track_caller]
pub(crate) fn assert_refused<T>(result: Result<T>, cause: &str) {
    let Err(error) = result else { panic!("accepted, where `{cause}` was due") };
    assert!(is_mistake(&error) && format!("{error:#}").contains(cause), "`{cause}` is not in: {error:#}");
}
