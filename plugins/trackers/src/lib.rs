//! Flashover plugin: Weights & Biases, Aim and ClearML, each through its makers' own Python client.
//!
//! This crate is internal: linking it registers the plugins.

mod aim;
mod clearml;
mod client;
mod relay;
mod wandb;

/// An environment variable, unless it is empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}
