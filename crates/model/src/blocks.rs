//! The parts that layers are made of. A block is plain data, read from a config: it names its parameters, runs
//! forward on a tape, which supplies the backward pass, and estimates its memory.
//!
//! `T` is a batch's tokens, `H` the hidden width, `I` an MLP's width and `E` the number of experts.

mod attention;
mod block;
mod capacity_mixture;
mod centred_attention;
mod convolution;
mod delta_net;
mod dense;
mod mamba;
mod mixture;
mod mlp;
mod norm;
mod rope;
mod router_log;
mod scan;
mod scope;
mod short_convolution;
mod triple_mlp;

pub(crate) use attention::AttentionNames;
pub use attention::{Attention, QkNorm};
pub(crate) use block::{Need, Sizing};
pub use block::{SharedBlock, shared};
pub(crate) use capacity_mixture::CapacityMixture;
pub(crate) use centred_attention::CentredAttention;
pub(crate) use delta_net::DeltaNet;
pub(crate) use mamba::{Mamba, MambaShape};
pub use mixture::Mixture;
pub(crate) use mixture::{MixtureNames, count_key};
pub use mlp::Mlp;
pub use norm::Norm;
pub(crate) use rope::RopeKeys;
pub use router_log::ExpertsConfig;
pub(crate) use router_log::{Balance, RouterLog};
pub(crate) use scope::{Cache, Host, LocalExperts, Mode, Reroute, Scope, add};
pub(crate) use short_convolution::ShortConvolution;
pub(crate) use triple_mlp::TripleMlp;
