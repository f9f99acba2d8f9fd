//! EXP3 as fms-acceleration applies it: every arm is rewarded at every update.

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Bandit {
    /// The logarithms of the weights, less the largest, so that no length of run overflows them.
    log_weights: Vec<f64>,
}

impl Bandit {
    /// The `weights` are positive.
    pub(crate) fn new(weights: impl Iterator<Item = f64>) -> Self {
        Self { log_weights: weights.map(f64::ln).collect() }
    }

    pub(crate) fn arms(&self) -> usize {
        self.log_weights.len()
    }

    /// `(1 - gamma) * weight / sum + gamma / arms`.
    pub(crate) fn chances(&self, gamma: f64) -> Vec<f64> {
        let sum: f64 = self.log_weights.iter().map(|log| log.exp()).sum();
        self.log_weights.iter().map(|log| (1.0 - gamma) * log.exp() / sum + gamma / self.arms() as f64).collect()
    }

    /// Multiplies each weight by `exp(eta * reward / (chance * arms))`.
    pub(crate) fn reward(&mut self, rewards: &[f64], gamma: f64, eta: f64) {
        let (chances, arms) = (self.chances(gamma), self.arms() as f64);
        for ((log, reward), chance) in self.log_weights.iter_mut().zip(rewards).zip(chances) {
            *log += eta * reward / (chance * arms);
        }
        let largest = self.log_weights.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        self.log_weights.iter_mut().for_each(|log| *log -= largest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_follows_the_formula_and_a_long_run_stays_finite() {
        let mut bandit = Bandit::new([0.25, 0.75].into_iter());
        bandit.reward(&[2.0, 1.0], 0.2, 0.3);
        // The chances were 0.3 and 0.7.
        let (first, second) = (0.25 * 1f64.exp(), 0.75 * (0.3f64 / 1.4).exp());
        assert!((bandit.chances(0.2)[0] - (0.8 * first / (first + second) + 0.1)).abs() < 1e-12);
        (0..100_000).for_each(|_| bandit.reward(&[50.0, 0.0], 0.2, 0.3));
        assert_eq!(bandit.chances(0.2), [0.9, 0.1]);
    }
}
