//! Counts, from the config alone, what a token costs. Estimates of time and of traffic rest on it.

use crate::blocks::Reach;
use crate::config::Config;
use crate::options::LoadOptions;
use crate::spec::Kind;

/// Multiply-adds and columns for each token, on all ranks together.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Work {
    /// Of the layers' matrix products in a forward pass.
    pub products: f64,
    /// Of those in the backward pass. Frozen weights have half as many, and those below all that trains have none.
    pub backward_products: f64,
    /// Of the head, forward and backward, for each target.
    pub head: f64,
    /// Of attention's scores and sums in a forward pass.
    pub attention: f64,
    /// Of the scans and convolutions in a forward pass.
    pub recurrent: f64,
    /// The columns that ranks which share a batch exchange in a forward pass.
    pub mixed_columns: usize,
}

impl Work {
    /// For a model that is loaded with `options`, where a token's sequence has `length` tokens on average.
    pub fn of(config: &Config, options: &LoadOptions, length: f64) -> Self {
        let (mut work, mut is_above_trained) = (Self::default(), false);
        let chosen_share = config.experts.map_or(1.0, |experts| experts.top_k as f64 / experts.count as f64);
        let specs = config.parameters();
        // The factors of experts take about as long as their weights' own gradients would.
        let adapts_experts = specs.iter().any(|spec| spec.is_expert() && spec.is_factor());
        for spec in specs {
            let (trains, count) = (spec.is_trainable(options.trainable_layers.as_ref()), spec.count() as f64);
            is_above_trained |= trains;
            match spec.kind {
                Kind::Tokens if config.tied || spec.name == "head" => work.head = count * (2.0 + f64::from(trains)),
                Kind::Attention | Kind::Projection | Kind::Router | Kind::Experts if !spec.is_chosen_part() => {
                    let products = count * if spec.is_expert() { chosen_share } else { 1.0 };
                    work.products += products;
                    work.backward_products += products
                        * (f64::from(is_above_trained) + f64::from(trains || (adapts_experts && spec.is_expert())));
                }
                _ => {}
            }
        }
        for mixing in config.blueprint.blocks().filter_map(|block| block.mixing()) {
            work.mixed_columns += mixing.columns;
            match mixing.reach {
                Reach::Recurrent(each) => work.recurrent += each as f64,
                Reach::Attention(each, window) => {
                    let window = window.map_or(length, |window| length.min(window as f64));
                    work.attention += each as f64 * window * (1.0 - window / (2.0 * length));
                }
            }
        }
        work
    }
}
