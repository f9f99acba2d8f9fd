//! Helpers for this crate's tests.

use anyhow::Result;
use flashover_files::{is_mistake, parse_document};
use proptest::test_runner::{Config, RngSeed};

use crate::Job;

/// The same cases on every run.
pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// A job with a model and these lines of YAML.
pub(crate) fn job(keys: &str) -> Result<Job> {
    Job::from_document(&parse_document(&format!("model_name_or_path: model\n{keys}"), "job.yaml")?, "job.yaml")
}

#[track_caller]
pub(crate) fn assert_refused<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("accepted, where `{expected}` was due") };
    assert!(is_mistake(&error) && format!("{error:#}").contains(expected), "`{expected}` is not in: {error:#}");
}
