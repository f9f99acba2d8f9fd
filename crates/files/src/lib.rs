//! How Flashover finds, reads and writes users' files, and reports their mistakes.
//!
//! This crate is internal, and may change in any release.

mod atomic;
pub mod card;
mod document;
pub mod hub;
mod mistake;
mod paths;
mod printable;
mod spelling;
mod text;
mod typed;

pub use atomic::{PARTIAL_PREFIX, create_folder_of, write_atomically, write_atomically_with};
pub use document::{parse_document, read_document, to_yaml};
pub use mistake::{Blame, Mistake, is_mistake};
pub use paths::{expand_home, printable_path};
pub use printable::{printable, printable_lines};
pub use spelling::{did_you_mean, nearest};
pub use text::{decode, read_text};
pub use typed::{from_value, from_value_closed, parse_bool};
