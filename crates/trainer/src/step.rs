//! One optimizer step: a pass for each batch, then the update. A lone rank waits for the device once, at the end.

use std::path::Path;

use anyhow::{Context, Result};
use flashover_backend::{AdamW, AdamWSettings, Tensor};
use flashover_core::Job;
use flashover_distributed::Group;
use flashover_model::{Model, StepOutput};

use crate::feed::{StepInput, passes};
use crate::loss::{Loss, Measures, Weighed, sum, sum_over};
use crate::memory::Admitted;

/// What one step does, beside reading its batches.
pub(crate) struct StepOptions<'a> {
    /// The job's seed and the step's number.
    pub(crate) seed: [u64; 2],
    pub(crate) learning_rate: f64,
    pub(crate) loss: Loss<'a>,
    pub(crate) admitted: Admitted,
    pub(crate) count_expert_load: bool,
    pub(crate) dump_gradients: Option<&'a Path>,
}

/// Of all ranks together.
pub(crate) struct StepResult {
    /// Its loss is what was differentiated, with the weighted balance loss if there is one.
    pub(crate) measures: Measures,
    /// The balance loss by itself and without its coefficient, if there is one; with a capacity, both of the routers' losses
    /// with their factors.
    pub(crate) aux_loss: Option<f64>,
    /// Before clipping. If it is not finite, the weights did not change.
    pub(crate) gradient_norm: f64,
    /// `[sparse layers, experts]`, if counted.
    pub(crate) expert_load: Vec<Vec<u64>>,
}

pub(crate) fn optimizer_for(job: &Job, model: &Model) -> Result<AdamW> {
    let mut settings = AdamWSettings::default();
    settings.beta1 = job.adam_beta1;
    settings.beta2 = job.adam_beta2;
    settings.epsilon = job.adam_epsilon;
    settings.weight_decay = job.weight_decay;
    settings.max_grad_norm = Some(job.max_grad_norm).filter(|&norm| norm > 0.0);
    settings.seed = job.seed;
    settings.eight_bit = job.has_eight_bit_moments();
    model.optimizer(settings)
}

pub(crate) fn take(optimizer: &mut AdamW, input: &StepInput, options: &StepOptions) -> Result<StepResult> {
    let model = options.loss.model;
    let (world, balance_weight) = (model.mesh().world(), 1.0 / input.micro_batches as f64);
    let mut step = flashover_model::StepOptions::default();
    step.balance_weight = balance_weight as f32;
    step.embedding_noise = options.loss.setup.job.neftune_noise_alpha as f32;
    step.criterion = options.loss.criterion()?;
    Admitted { recomputed_layers: step.recomputed_layers, batches_in_a_round: step.batches_in_a_round } =
        options.admitted;
    step.count_expert_load = options.count_expert_load;

    let batches = passes(&input.batches, world)?;
    let weighed = options.loss.weigh(input, step.batches_in_a_round)?;
    // An objective's weights hold only for the model that it has scored, which drops nothing.
    step.seed = Some(options.seed).filter(|_| matches!(weighed, Weighed::Evenly(_)));
    let weights = weighed.weights(&input.batches).into_iter().chain(std::iter::repeat(Vec::new()));
    let StepOutput { passes: outputs, gradient_squares, .. } =
        model.train_step(&Vec::from_iter(batches.into_iter().zip(weights)), &step)?;
    if let Some(path) = options.dump_gradients {
        dump_gradients(model, path)?;
    }
    let gradient_norm = model.update(optimizer, options.learning_rate, &gradient_squares)?;

    let (config, router_loss) = (model.config(), outputs.iter().map(|pass| pass.router_loss).sum::<f64>());
    let balance_loss = sum(outputs.iter().filter_map(|pass| pass.balance_loss.as_ref()))?;
    let weighted = f64::from(config.balance_coefficient().unwrap_or(0.0)) * balance_loss + router_loss;
    let [added, aux_loss] = sum_over(world, [weighted, balance_loss + router_loss].map(|it| balance_weight * it))?;
    let mut measures = weighed.measure(world, &outputs, input.targets)?;
    measures.loss += added;
    let aux_loss = (config.balance_coefficient().is_some() || config.has_capacity()).then_some(aux_loss);
    let expert_load = total_load(world, outputs.iter().filter_map(|pass| pass.expert_load.as_ref()))?;
    Ok(StepResult { measures, aux_loss, gradient_norm: sum([&gradient_norm])?, expert_load })
}

fn total_load<'a>(world: &Group, passes: impl Iterator<Item = &'a Tensor>) -> Result<Vec<Vec<u64>>> {
    let passes: Vec<_> = passes.collect();
    let Some([layers, experts]) = passes.first().map(|counts| counts.dims()) else { return Ok(Vec::new()) };
    let own = passes.iter().map(|counts| counts.to_vec::<i32>()).collect::<Result<Vec<_>>>()?;
    let mut total = vec![vec![0; experts]; layers];
    for counts in world.gather(&own)?.into_iter().flatten() {
        total.iter_mut().flatten().zip(counts).for_each(|(total, count)| *total += count as u64);
    }
    Ok(total)
}

fn dump_gradients(model: &Model, path: &Path) -> Result<()> {
    let trained = Vec::from_iter(model.updated_parameters().filter(|parameter| parameter.is_trainable()));
    model.write_tensors(path, &trained, |at| trained[at].summed_gradient()?.context("a frozen parameter"))
}
