//! How Flashover finds, reads and writes users' files, and reports their mistakes.

pub mod hub;
mod mistake;

pub use mistake::{Blame, Mistake, is_mistake};
