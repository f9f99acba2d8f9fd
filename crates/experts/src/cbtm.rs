//! Cluster-Branch-Train-Merge (Gururangan et al. 2023): experts stay apart, and their predictions are mixed by how near
//! the text so far is to each one's domain.
//!
//! A folder holds `cbtm.json`, the router in `cbtm_router.json`, and each expert in `cbtm_experts/NUMBER`.

mod assembly;
mod ensemble;
mod losses;
mod router;

pub use assembly::Domains;
pub use ensemble::{Ensemble, EnsembleEvaluation, EnsembleScore};
pub use router::Routing;
use serde::{Deserialize, Serialize};

const MANIFEST_FILE: &str = "cbtm.json";
const ROUTER_FILE: &str = "cbtm_router.json";
pub(crate) const EXPERTS_FOLDER: &str = "cbtm_experts";
const FORMAT_VERSION: u64 = 1;

/// `cbtm.json`. Its routing may be edited.
#[derive(Serialize, Deserialize)]
struct Manifest {
    format_version: u64,
    /// In the order of their folders and of the router's centres.
    experts: Vec<String>,
    routing: Routing,
}
