//! The experts' weights at each position of a text.

use anyhow::{Result, ensure};
use flashover_clusters::{Context, Embedding, squared_distance};
use flashover_files::refuse;
use serde::{Deserialize, Serialize};

/// How distances become weights: a softmax of `-distance² / temperature` over the `top_k` nearest experts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Routing {
    /// `None` keeps all.
    pub top_k: Option<usize>,
    /// The paper's 0.1 by default.
    pub temperature: f64,
}

impl Default for Routing {
    fn default() -> Self {
        Self { top_k: None, temperature: 0.1 }
    }
}

impl Routing {
    /// Refuses values that have no meaning.
    pub fn check(&self) -> Result<()> {
        if self.top_k == Some(0) || !(self.temperature > 0.0 && self.temperature.is_finite()) {
            refuse!("c-BTM's top_k and temperature must be above 0");
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Router {
    pub(super) embedding: Embedding,
    /// One for each expert.
    pub(super) centres: Vec<Vec<f32>>,
}

impl Router {
    pub(super) fn check(&self, experts: usize) -> Result<()> {
        let fits = self.centres.iter().all(|centre| centre.len() == self.embedding.dimensions());
        ensure!(fits && self.centres.len() == experts && experts > 0, "it has no centre for each of {experts} experts");
        self.embedding.check()
    }

    /// For the token that follows `context`. They add up to one.
    pub(super) fn weights(&self, context: &Context, Routing { top_k, temperature }: Routing) -> Vec<f64> {
        let point = context.point();
        let distances: Vec<f64> = self.centres.iter().map(|centre| squared_distance(centre, &point).into()).collect();
        let mut order: Vec<usize> = (0..distances.len()).collect();
        order.sort_by(|&a, &b| distances[a].total_cmp(&distances[b]));
        let mut weights = vec![0.0; distances.len()];
        for &expert in order.iter().take(top_k.unwrap_or(usize::MAX)) {
            weights[expert] = ((distances[order[0]] - distances[expert]) / temperature).exp();
        }
        let sum: f64 = weights.iter().sum();
        weights.into_iter().map(|weight| weight / sum).collect()
    }
}
