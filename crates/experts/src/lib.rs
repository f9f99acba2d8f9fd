//! Domain experts for Flashover: copies of one model, each trained on a domain, and then merged.
//!
//! [`Members`] are models that fit each other. They merge into an [`average`](Members::average), or into an
//! [`Ensemble`] by c-BTM. A [`Study`] trains, merges and scores them all from one plan.
//!
//! This crate is internal, and may change in any release.

mod cbtm;
mod corpus;
mod members;
mod study;

pub use cbtm::{Domains, Ensemble, EnsembleEvaluation, EnsembleScore, Routing};
pub use corpus::Corpus;
pub use members::Members;
pub use study::{Ending, Study, Training};
