//! Process groups, collectives and sharding for Flashover. All but [`moe`] is internal.
//!
//! A launcher's variables give a process its [`Place`], from which it joins the world as a [`Group`]: on NCCL for GPUs,
//! and on MPI for CPUs. A [`Sharding`] says which rank holds what, and a [`Mesh`] has the groups that go with it.
//! A group of one needs no library, and all its collectives are trivial.

mod collective;
mod group;
mod meeting;
pub mod moe;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod place;
mod sharding;
mod transport;
mod watchdog;

pub use collective::Collective;
pub use group::{Group, Pending};
pub use place::Place;
pub use sharding::{Mesh, Sharding};
pub use watchdog::Watch;
