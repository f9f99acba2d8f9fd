//! Draws examples by the bandit's chances, and rewards it.

use anyhow::{Result, ensure};
use flashover_core::{Feedback, Job, Metrics, Mixer, SamplingStrategy, Steps};
use flashover_data::{Example, RandomSampling, Sampling, SequentialSampling};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bandit::Bandit;
use crate::categories::Category;
use crate::settings::Settings;

const STATE_VERSION: u32 = 1;

pub(crate) struct OnlineMixer {
    settings: Settings,
    /// The update interval if none is set.
    eval_steps: Option<Steps>,
    categories: Vec<Category>,
    seed: u64,
    shuffles: bool,
    /// Each category's order in the pass over it that is under way, with that pass's number.
    orders: Vec<Option<(usize, Vec<usize>)>>,
    /// Which categories this step has drawn from.
    in_step: Vec<bool>,
    state: State,
}

#[derive(Serialize, Deserialize)]
struct State {
    version: u32,
    bandit: Bandit,
    /// How many examples each category has given.
    drawn: Vec<usize>,
    /// The category of the current run of `sampling_interval` examples.
    current: usize,
    rewards: Vec<f64>,
}

impl OnlineMixer {
    pub(crate) fn new(settings: Settings, job: &Job, categories: Vec<Category>, seed: u64) -> Self {
        let (count, weights) = (categories.len(), categories.iter().map(|it| it.training.weight.unwrap_or(1.0)));
        let bandit = Bandit::new(weights);
        let state =
            State { version: STATE_VERSION, bandit, drawn: vec![0; count], current: 0, rewards: vec![0.0; count] };
        let shuffles = job.train_sampling_strategy == SamplingStrategy::Random;
        let (orders, in_step) = (vec![None; count], vec![false; count]);
        Self { settings, eval_steps: job.eval_steps, categories, seed, shuffles, orders, in_step, state }
    }

    /// Draw `number` of the run depends on nothing but the seed and the chances.
    fn choose(&self, number: usize) -> usize {
        let bits = Xoshiro256PlusPlus::seed_from_u64(self.seed.rotate_left(40) ^ number as u64).next_u64();
        let mut left = (bits >> 11) as f64 / (1u64 << 53) as f64;
        let passed = self.state.bandit.chances(self.settings.gamma).into_iter().position(|chance| {
            left -= chance;
            left < 0.0
        });
        passed.unwrap_or(self.categories.len() - 1)
    }

    fn next_of(&mut self, category: usize) -> Result<Example> {
        let (pool, drawn) = (&self.categories[category].training, self.state.drawn[category]);
        let (pass, seed) = (drawn / pool.count(), self.seed.wrapping_add(category as u64));
        let order = self.orders[category].take().filter(|(of_pass, _)| *of_pass == pass).unwrap_or_else(|| {
            let sampling: &dyn Sampling = if self.shuffles { &RandomSampling { seed } } else { &SequentialSampling };
            (pass, sampling.order(pool.count(), pass as u64))
        });
        (self.state.drawn[category], self.in_step[category]) = (drawn + 1, true);
        pool.get(self.orders[category].insert(order).1[drawn % pool.count()])
    }
}

impl Mixer for OnlineMixer {
    fn draw(&mut self, count: usize) -> Result<Vec<Example>> {
        self.in_step.fill(false);
        let first: usize = self.state.drawn.iter().sum();
        let draw = |number: usize| {
            if number.is_multiple_of(self.settings.sampling_interval) {
                self.state.current = self.choose(number);
            }
            self.next_of(self.state.current)
        };
        (first..first + count).map(draw).collect()
    }

    fn learn(&mut self, feedback: &dyn Feedback) -> Result<()> {
        let Settings { reward_type: reward, gamma, eta, update_interval, .. } = self.settings;
        let interval = update_interval.or(self.eval_steps.map(|steps| steps.of(feedback.total_steps()))).unwrap_or(1);
        let is_due = feedback.step().is_multiple_of(interval);
        for ((category, in_step), earned) in self.categories.iter().zip(&self.in_step).zip(&mut self.state.rewards) {
            match category.validation.as_ref().filter(|_| reward.reads_validation_data()) {
                Some(validation) if is_due => *earned = reward.on(validation, feedback)?,
                None if *in_step => *earned = reward.of_step(feedback),
                _ => {}
            }
            ensure!(earned.is_finite(), "the reward of `{}` is not finite", category.training.name);
        }
        if is_due {
            self.state.bandit.reward(&self.state.rewards, gamma, eta);
        }
        Ok(())
    }

    fn metrics(&self) -> Metrics {
        let (mut metrics, State { bandit, drawn, rewards, .. }) = (Metrics::new(), &self.state);
        for (number, chance) in bandit.chances(self.settings.gamma).into_iter().enumerate() {
            let name = &self.categories[number].training.name;
            metrics.insert(format!("odm_{name}_weight"), chance.into());
            metrics.insert(format!("odm_{name}_reward"), rewards[number].into());
            metrics.insert(format!("odm_{name}_examples"), drawn[number].into());
        }
        metrics
    }

    fn state(&self) -> Result<Value> {
        Ok(serde_json::to_value(&self.state)?)
    }

    fn restore(&mut self, state: Value) -> Result<()> {
        let (state, count): (State, _) = (serde_json::from_value(state)?, self.categories.len());
        ensure!(state.version == STATE_VERSION, "its state has version {}; upgrade Flashover", state.version);
        let fits = [state.bandit.arms(), state.drawn.len(), state.rewards.len()] == [count; 3] && state.current < count;
        ensure!(fits, "its state is not that of {count} categories");
        self.state = state;
        Ok(())
    }
}
