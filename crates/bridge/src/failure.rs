//! Carries an error out through burn's operations, which return none.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use anyhow::{Error, Result};

thread_local! {
    static IS_CAUGHT: Cell<bool> = const { Cell::new(false) };
}

/// An error unwinds to [`catching`], or outside that is a panic with its message.
pub fn or_fail<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| if IS_CAUGHT.get() { resume_unwind(Box::new(error)) } else { panic!("{error:#}") })
}

/// Runs burn's operations, and returns the first error of ours among them.
pub fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let was_caught = IS_CAUGHT.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    IS_CAUGHT.set(was_caught);
    outcome.unwrap_or_else(|payload| Err(*payload.downcast::<Error>().unwrap_or_else(|panic| resume_unwind(panic))))
}
