//! Finds domains in tokenized text, as c-BTM does (Gururangan et al. 2023, arXiv 2303.14177).
//!
//! An [`Embedding`] turns a document into a point, and [`balanced_k_means`] groups points into clusters of equal size.
//!
//! This crate is internal, and may change in any release.

mod embedding;
mod k_means;

pub use embedding::{Context, Embedding, MOST_FITTED_DOCUMENTS};
pub use k_means::{Clusters, balanced_k_means, centre_of, nearest, squared_distance};
